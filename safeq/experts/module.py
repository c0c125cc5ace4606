"""The swap-in for a layer of experts."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from safeq import ops
from safeq.backends.adapter import Adapter
from safeq.backends.launch import Groups
from safeq.experts import interface
from safeq.experts.interface import KeepsForward, Shape
from safeq.experts.stack import Stack
from safeq.nn.hooks import set_class
from safeq.nn.swap import install
from safeq.private.torch import SHARDED
from safeq.weights import is_sharded, quantize_dense, revalidate
from safeq.weights.bnb.checks import fault, naming
from safeq.weights.bnb.stacks import STATE_SUFFIXES, as_layer_keys, as_stack_keys, read_stack
from safeq.weights.bnb.write import packed_parameter
from safeq.weights.format import Kind, is_flipped


class Experts(KeepsForward):
    """A layer of 4-bit experts. Mixed into the model's class, which keeps its gate and biases."""

    stock_class: type[nn.Module]
    compute_dtype: torch.dtype | None  # None means that of the input
    _stacks: dict[str, Stack]

    # transformers sets these on each instance. Liger's class has none of them.
    has_gate = True
    has_bias = is_transposed = has_post_expert_norm = False

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> Tensor:
        """Each token's weighted sum over its experts. `adapters` is keyed by the stacks' names."""
        model: Any = self
        adapters = adapters or {}
        up, down = self.stacks()
        index = top_k_index.reshape(-1, top_k_index.shape[-1])
        groups = ops.route(index, up.shape[0])
        rows = self._matmul(hidden_states.flatten(0, -2), up, groups, adapters)
        rows = model._apply_gate(rows) if self.has_gate else model.act_fn(rows)
        rows = self._matmul(rows, down, groups, adapters)
        if self.has_post_expert_norm:
            rows = model._apply_post_expert_norm(rows, index.flatten().clamp(0, up.shape[0] - 1))
        y = ops.combine(rows, top_k_weights.reshape(index.shape))
        return y.to(hidden_states.dtype).view(hidden_states.shape)

    def _matmul(
        self, x: Tensor, stack: Stack, groups: Groups, adapters: Mapping[str, Adapter]
    ) -> Tensor:
        weight, adapter = stack.operands(adapters.get(stack.name))
        bias = self.bias_of(stack)
        return ops.grouped_linear(
            x, weight, groups, bias, adapter, self.compute_dtype, transposed=stack.transposed
        )

    def bias_of(self, stack: Stack) -> Tensor | None:
        return getattr(self, f"{stack.name}_bias") if self.has_bias else None

    def stacks(self) -> list[Stack]:
        """The stack that widens, then the one that narrows."""
        stacks = list(self._stacks.values())
        if is_sharded(self) and not is_sharded(stacks[0]):  # FSDP marks only submodules
            for stack in stacks:
                vars(stack)[SHARDED] = True
        return stacks

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        hidden = {}
        for stack in self.stacks():
            if stack.name in self._parameters:
                stack._apply(fn)
                hidden[stack.name] = self._parameters[stack.name]
        self._parameters.update(dict.fromkeys(hidden))  # torch skips parameters that are None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(hidden)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for stack in self.stacks():
            tensors: dict[str, Tensor] = {}
            stack._save_to_state_dict(tensors, "", keep_vars)
            destination.update(as_stack_keys(tensors, prefix + stack.name, stack.shape))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        local_metadata, strict, missing_keys, *rest = args
        incoming = {stack: _incoming(stack, state_dict, prefix) for stack in self.stacks()}
        keys = [prefix + stack.name for stack in incoming]
        taken = {key + suffix for key in keys for suffix in ("", *STATE_SUFFIXES)}
        others = {key: value for key, value in state_dict.items() if key not in taken}
        missing: list[str] = []
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing, *rest)
        missing_keys += [key for key in missing if key not in state_dict]
        for key, (stack, tensors) in zip(keys, incoming.items(), strict=True):
            stack._load_from_state_dict(tensors, f"{key}.", local_metadata, strict, [], *rest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Experts.blank, (self.stock_class,), self.__getstate__()

    @staticmethod
    def blank(stock_class: type) -> "Experts":
        """An instance without state. A pickle names this, since the class is made at run time."""
        return object.__new__(_mixed_into(stock_class))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        install()
        for stack in self._stacks.values():
            stack.finish_copy(self)

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        replica._stacks = {s.name: s._replicate_for_data_parallel() for s in self.stacks()}
        for stack in replica._stacks.values():
            stack.bind(replica)
        return replica


def _incoming(stack: Stack, state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """What a state dict holds for `stack`, as a linear layer would load it."""
    key = prefix + stack.name
    tensors, value = as_layer_keys(state_dict, key), state_dict.get(key)
    if len(tensors) > 1 and not isinstance(value, DTensor):
        # The layer would not tell rows from columns.
        form = read_stack(state_dict, key, stack.shape).format
        if is_flipped(form.kind) != stack.flipped:
            expected = "MXFP4, as the layer has" if stack.flipped else "the layer's format"
            with naming(key):
                raise fault("invalid-state", "quant_type", expected, form.describe())
    elif getattr(value, "shape", None) == stack.shape:
        tensors[f"{key}.weight"] = state_dict[key].flatten(0, 1)
    return tensors


def _swiglu(self: Experts, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


@cache
def _mixed_into(stock_class: type) -> type[Experts]:
    namespace = {
        "stock_class": stock_class,
        "__module__": Experts.__module__,
        "_apply_gate": getattr(stock_class, "_apply_gate", _swiglu),  # Liger's class has none
    }
    return type(stock_class.__name__, (Experts, stock_class), namespace)


def swap_in(module: Any, shapes: Mapping[str, Shape], compute_dtype: torch.dtype | None) -> Experts:
    """Move a layer of experts, whose stacks are packed parameters by now, onto safeq's kernels."""
    install()
    stock_class: type = type(module)
    set_class(module, _mixed_into(stock_class))
    module.compute_dtype = compute_dtype
    module._stacks = {n: Stack(module, n, shapes[n]) for n in interface.stack_names(module)}
    for stack in module.stacks():
        revalidate(stack)
    return module


def quantize(
    module: nn.Module,
    quant_type: Kind = "nf4",
    double: bool = True,
    compute_dtype: torch.dtype | None = None,
) -> Experts:
    """Quantize one dense layer of experts in place, and move it onto safeq's kernels."""
    shapes: dict[str, Any] = {name: tuple(p.shape) for name, p in module.named_parameters()}
    supported = interface.is_supported(module)
    reason = interface.unsupported(module, shapes) if supported else "it is not a layer of experts"
    if reason is not None:
        raise ValueError(f"Cannot quantize {type(module).__name__}: {reason}.")
    for name in interface.stack_names(module):
        weight = quantize_dense(module.get_parameter(name).data, shapes[name], quant_type, double)
        setattr(module, name, packed_parameter(weight))
    return swap_in(module, shapes, compute_dtype)


def stacks(model: nn.Module) -> Iterator[tuple[str, Stack]]:
    """The model's 4-bit stacks, with the names of their parameters."""
    for name, module in model.named_modules():
        for stack in module.stacks() if isinstance(module, Experts) else ():
            yield f"{name}.{stack.name}".removeprefix("."), stack
