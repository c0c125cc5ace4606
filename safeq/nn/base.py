"""The swap-in classes for bitsandbytes' layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import bitsandbytes as bnb
import torch
from torch.nn import functional as F

from safeq import ops
from safeq.adapter import Adapter, join, with_biases
from safeq.nn.terms import Merged
from safeq.weights import (
    GuardedLayer,
    QuantizedWeight,
    compute_dtype,
    current_weight,
    keeps_floats,
    last_weight,
    traced,
)

_adapters_saved_too = ContextVar("adapters_saved_too", default=False)
_validate_outside_graph = torch.compiler.disable(
    current_weight,
    reason="a layer's quantization state has changed: call safeq.patch(model) to validate it",
)


@contextmanager
def saving_with_adapters() -> Iterator[None]:
    """Let merged layers be saved: the same state dict holds their adapters."""
    token = _adapters_saved_too.set(True)
    try:
        yield
    finally:
        _adapters_saved_too.reset(token)


def parameter(module: torch.nn.Module, name: str) -> Any:
    """`getattr(module, name)`, without the microsecond that `Module.__getattr__` takes."""
    parameters = module._parameters
    # FSDP1 and DataParallel turn parameters into plain attributes.
    return parameters[name] if name in parameters else getattr(module, name)


class QuantizedLinear(GuardedLayer, torch.nn.Linear):
    """What safeq's 4-bit and int8 layers share.

    Merged adapters stay beside the packed weight, since rounding them into it would lose them.
    """

    merged_terms: tuple[Merged, ...] = ()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.traced() if torch.compiler.is_compiling() else current_weight(self)
        return self._stepwise(x, None) if weight is None else self.adapted(x, weight, ())

    def adapted(
        self, x: torch.Tensor, weight: QuantizedWeight, adapters: Sequence[Adapter]
    ) -> torch.Tensor:
        """The output with `adapters` added, or with the merged ones if there are any."""
        if self.merged_terms:
            if any(step.gain is not None for step in self.merged_terms):
                return self._stepwise(x, weight)
            adapters = [step.term() for step in self._merged_on(x.device)]
        try:  # as `parameter` does, without the call
            bias = self._parameters["bias"]
        except KeyError:
            bias = self.bias
        adapter = join(adapters) if len(adapters) > 1 else adapters[0] if adapters else None
        return ops.linear(x, weight, bias, adapter, compute_dtype(self, x))

    def traced(self) -> QuantizedWeight | None:
        """`current_weight`, in a form that torch.compile can follow."""
        if keeps_floats(self):
            return None
        last = last_weight(self)
        weight = None if last is None else traced(self, last.format)
        return _validate_outside_graph(self) if weight is None else weight

    def _merged_on(self, device: torch.device) -> Sequence[Merged]:
        # DataParallel replicas and offloaded layers run where the copies are not.
        return [
            step if step.A.device == device else step.map(lambda tensor: tensor.to(device))
            for step in self.merged_terms
        ]

    def _stepwise(self, x: torch.Tensor, weight: QuantizedWeight | None) -> torch.Tensor:
        """What one operation cannot express: a float weight, or merged DoRA."""
        if weight is None:
            # The parameter's own `to` makes a new leaf, which would keep the gradient.
            y = F.linear(x, torch.Tensor.to(self.weight, x.dtype))
        else:
            y = ops.linear(x, weight, None, None, compute_dtype(self, x))
        merged = self._merged_on(x.device)
        for step in merged:
            y = y + F.linear(F.linear(x.to(step.A.dtype), step.A), step.B) * step.scaling
            y = y if step.gain is None else y * step.gain
        bias = with_biases(self.bias, [step.term() for step in merged])
        return (y if bias is None else y + bias).to(x.dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self.merged_terms:
            self.merged_terms = tuple(step.map(fn) for step in self.merged_terms)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.merged_terms and not _adapters_saved_too.get():
            raise RuntimeError(
                f"Saving {prefix}weight would drop the merged adapter "
                f"{self.merged_terms[0].name!r}: quantized weights cannot hold it. Call "
                "safeq.merge(model) for a dense model that includes it, or unmerge it first."
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if self.merged_terms and prefix + "weight" in state_dict:
            raise RuntimeError(
                f"Cannot load {prefix}weight while the adapter {self.merged_terms[0].name!r} is "
                "merged into the quantized layer. Call unmerge_adapter() first."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)


# peft and accelerate recognize these classes by name.


class Linear4bit(QuantizedLinear, bnb.nn.Linear4bit):
    """bitsandbytes' `Linear4bit` on safeq's kernels."""


class LinearNF4(Linear4bit, bnb.nn.LinearNF4):
    """bitsandbytes' `LinearNF4` on safeq's kernels."""


class LinearFP4(Linear4bit, bnb.nn.LinearFP4):
    """bitsandbytes' `LinearFP4` on safeq's kernels."""


class Linear8bitLt(QuantizedLinear, bnb.nn.Linear8bitLt):
    """bitsandbytes' `Linear8bitLt` on safeq's kernels. Activations are not quantized."""
