"""The swap-in for peft's `ParamWrapper`, which adapts one stack of experts."""

from typing import Any

import torch
from peft.tuners.lora import layer as stock
from torch import Tensor, nn

from safeq.backends.adapter import Adapter
from safeq.experts.interface import KeepsForward
from safeq.experts.stack import Stack
from safeq.nn.hooks import set_class
from safeq.nn.merged import MergingLayer
from safeq.nn.swap import base_of, base_prefix, stock_class
from safeq.weights.bnb.layers import dequantized_dtype


class _Placeholder(nn.Parameter):
    """As a key it is the packed parameter. That is how TRL finds the adapter to send to vLLM."""

    packed: Tensor

    def __hash__(self) -> int:
        return hash(self.packed)

    def __eq__(self, other: object) -> Any:
        return other is self.packed or super().__eq__(other)


# peft recognizes this class by its name.
class ParamWrapper(KeepsForward, MergingLayer, stock.ParamWrapper):
    """Hands its adapters down to the experts as factors, where peft would build a dense stack."""

    def stack(self) -> Stack:
        experts: Any = self.get_base_layer()
        return experts._stacks[self.parameter_name]

    def get_param(self) -> Tensor:
        """A placeholder with the dense shape and no memory, from which peft sizes its factors.

        Its values are NaN, so that nothing can mistake them for the weights.
        """
        stack = self.stack()
        dtype, device = stack.owner.compute_dtype or dequantized_dtype(stack), stack.weight.device
        values = torch.full((), torch.nan, dtype=dtype, device=device).expand(stack.shape)
        placeholder = _Placeholder(values, requires_grad=False)
        placeholder.packed = stack.weight
        return placeholder

    merge_target = stack

    def target_key(self) -> str:
        return base_prefix(self) + self.parameter_name

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.pop("adapter_names", None) is not None:
            raise ValueError(
                "As in peft, adapters on experts do not support mixed adapter batches."
            )
        if self.merged_adapters and self.disable_adapters:
            self.unmerge()
        adapter = self.stack().joined(self.adapters_in_effect())
        if adapter is not None:
            kwargs["adapters"] = {**kwargs.get("adapters", {}), self.parameter_name: adapter}
        return self.base_layer(x, *args, **kwargs)

    def adapters_in_effect(self) -> list[Adapter]:
        """As in peft: none while any is merged, since the stack then adds those."""
        names = () if self.merged_adapters or self.disable_adapters else self.active_adapters
        down: Any = self.lora_A
        up: Any = self.lora_B
        return [Adapter(down[n].weight, up[n].weight, self.scaling[n]) for n in names if n in down]


def swap_wrapper(wrapper: Any, base: Any) -> bool:
    """Swap peft's wrapper if it adapts a 4-bit stack. Those of dense parameters stay peft's."""
    pefts = stock_class(wrapper) is stock.ParamWrapper
    stacks = vars(base_of(base)).get("_stacks", ()) if pefts else ()
    if swaps := bool(stacks) and wrapper.parameter_name in stacks:
        set_class(wrapper, ParamWrapper)
    return swaps
