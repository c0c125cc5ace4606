"""The swap-in classes for bitsandbytes' layers."""

from collections.abc import Sequence
from typing import Any

import bitsandbytes as bnb
import torch
from torch.nn import functional as F

from safeq import ops
from safeq.backends.adapter import Adapter, join
from safeq.nn import swap
from safeq.nn.dora import are_few, dora_output, scaled_output
from safeq.nn.hooks import siblings
from safeq.nn.merged import Merged, MergeTarget, merged_bias
from safeq.nn.records import Operands, is_due, recall, remember
from safeq.options import Matmul
from safeq.private.accelerate import HOOK
from safeq.weights import (
    QuantizedWeight,
    compute_dtype,
    current_weight,
    keeps_floats,
    last_weight,
    traced,
)

_validate_outside_graph = torch.compiler.disable(
    current_weight,
    reason="a layer's quantization state has changed: call safeq.patch(model) to validate it",
)


def parameter(module: torch.nn.Module, name: str) -> Any:
    """`getattr(module, name)`, without the microsecond that `Module.__getattr__` takes."""
    parameters = module._parameters
    # FSDP1 and DataParallel turn parameters into plain attributes.
    return parameters[name] if name in parameters else getattr(module, name)


def shortcut(layer: torch.nn.Module, base: torch.nn.Module, x: torch.Tensor) -> torch.Tensor | None:
    """The layer's output, if it shares a launch or its operands are on record."""
    if (ask := siblings.get()) and (y := ask(layer, x)) is not None:
        return y
    if (operands := recall((layer,), base)) is None:
        return None
    layers, dtype, matmul, move_to = operands
    return ops.shared_linear(x if move_to is None else x.to(move_to), layers, dtype, matmul)[0]


class QuantizedLinear(MergeTarget, torch.nn.Linear):
    """What safeq's 4-bit and int8 layers share."""

    matmul: Matmul | None = None  # which of its products may run in int8

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        compiling = torch.compiler.is_compiling()
        if not compiling and (y := shortcut(self, self, x)) is not None:
            return y
        weight = self.traced() if compiling else current_weight(self)
        if weight is None:
            self.unmerged_weight(None)  # forgets a merge into a weight that has been replaced
            return self._dense(x)
        return self.adapted(x, weight, (), None if compiling else self)

    def adapted(
        self, x: torch.Tensor, weight: QuantizedWeight, adapters: Sequence[Adapter],
        layer: torch.nn.Module | None = None,
    ) -> torch.Tensor:  # fmt: skip
        """The output with `adapters` added, or with the merged ones if there are any.

        If that is the output of a `layer`, its later calls may take the same operands.
        """
        try:  # as `parameter` does, without the call
            bias = self._parameters["bias"]
        except KeyError:
            bias = self.bias
        if self.merged_terms:
            original = self.unmerged_weight(weight)
            if original is None:
                return self._dense(x)
            weight, bias, steps = original, self.unmerged_float("bias"), self._merged_on(x.device)
            adapters, scales = (
                [step.as_adapter() for step in steps],
                [step.dora_scale for step in steps],
            )
            if any(scale is not None for scale in scales):
                options = compute_dtype(self, x), self.matmul, x.dtype, are_few(x)
                return scaled_output(x, weight, bias, adapters, scales, *options)
        for each in adapters:
            if each.magnitude is not None:
                return dora_output(x, weight, bias, adapters, compute_dtype(self, x), self.matmul)
        adapter = join(adapters) if len(adapters) > 1 else adapters[0] if adapters else None
        layers, dtype = ((weight, bias, adapter),), compute_dtype(self, x)
        if layer is not None and len(adapters) < 2 and not self.merged_terms and is_due(self):
            move_to = weight.data.device if layer is not self and HOOK in self.__dict__ else None
            remember((layer,), (self,), Operands(layers, dtype, self.matmul, move_to))
        return ops.shared_linear(x, layers, dtype, self.matmul)[0]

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

    def _dense(self, x: torch.Tensor) -> torch.Tensor:
        """The output of a float weight, with the merged adapters."""
        # The parameter's own `to` makes a new leaf, which would keep the gradient.
        y = F.linear(x, torch.Tensor.to(self.unmerged_float("weight"), x.dtype))
        merged = self._merged_on(x.device)
        for step in merged:
            y = y + F.linear(F.linear(x.to(step.A.dtype), step.A), step.B) * step.scaling
            y = y if step.dora_scale is None else y * step.dora_scale
        bias = merged_bias(self.unmerged_float("bias"), merged)
        return (y if bias is None else y + bias).to(x.dtype)


# peft and accelerate recognize these classes by name.


class Linear4bit(QuantizedLinear, bnb.nn.Linear4bit):
    """bitsandbytes' `Linear4bit` on safeq's kernels."""


class LinearNF4(Linear4bit, bnb.nn.LinearNF4):
    """bitsandbytes' `LinearNF4` on safeq's kernels."""


class LinearFP4(Linear4bit, bnb.nn.LinearFP4):
    """bitsandbytes' `LinearFP4` on safeq's kernels."""


class Linear8bitLt(QuantizedLinear, bnb.nn.Linear8bitLt):
    """bitsandbytes' `Linear8bitLt` on safeq's kernels. Activations are not quantized."""


swap.register(Linear4bit, LinearNF4, LinearFP4, Linear8bitLt)
