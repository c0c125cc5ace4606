"""The swap-in for peft's `ParamWrapper`, which adapts one stack of experts."""

from typing import Any

import torch
from peft.tuners.lora import layer as stock
from torch import Tensor, nn

from safeq.adapter import Adapter
from safeq.experts.module import Experts, KeepsForward
from safeq.experts.stack import Stack
from safeq.nn.hooks import set_class


class ParamWrapper(KeepsForward, stock.ParamWrapper):  # peft recognizes the class by its name
    """Hands its adapters down to the experts as factors, where peft would build a dense stack."""

    def stack(self) -> Stack:
        experts: Any = self.get_base_layer()
        return experts._stacks[self.parameter_name]

    def get_param(self) -> Tensor:
        """A stand-in with the dense shape and no memory, from which peft sizes its factors.

        Its values are NaN, so that nothing can mistake them for the weights.
        """
        stack = self.stack()
        dtype, device = stack.quant_state.dtype, stack.weight.device
        return torch.full((), torch.nan, dtype=dtype, device=device).expand(stack.shape)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        adapter = self.adapter(self.names_in_effect())
        if adapter is not None:
            kwargs["adapters"] = {**kwargs.get("adapters", {}), self.parameter_name: adapter}
        return self.base_layer(x, *args, **kwargs)

    def names_in_effect(self) -> list[str]:
        return [] if self.disable_adapters else self.active_adapters

    def factors(self, names: list[str]) -> list[Adapter]:
        """Those of the named adapters that adapt this stack."""
        return [
            Adapter(self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name])
            for name in names
            if name in self.lora_A
        ]

    def adapter(self, names: list[str]) -> Adapter | None:
        """One adapter that equals the sum of the named ones."""
        parts = self.factors(names)
        if len(parts) < 2:
            return parts[0] if parts else None
        # The expert is the slowest index of A's rows, and the fastest of B's columns.
        A = torch.cat([part.A.unflatten(0, (self.num_experts, -1)) for part in parts], dim=1)
        B = torch.cat([part.B * part.scaling for part in parts], dim=1)
        return Adapter(A.flatten(0, 1), B, 1.0)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        raise NotImplementedError("peft's merge would add to the packed bytes.")


def swap_wrapper(wrapper: Any, base: nn.Module) -> None:
    """Swap peft's wrapper if it adapts a 4-bit stack. Those of dense parameters stay peft's."""
    if type(wrapper) is not stock.ParamWrapper:
        return
    while isinstance(base, stock.ParamWrapper):
        base = base.base_layer
    if isinstance(base, Experts) and wrapper.parameter_name in base._stacks:
        set_class(wrapper, ParamWrapper)


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # This runs inside peft's constructor, before that sizes its factors by the packed shape.
    if name == "base_layer" and child is not None:
        swap_wrapper(parent, child)


nn.modules.module.register_module_module_registration_hook(_adopt)
