"""The swap-in classes for peft's LoRA layers."""

from typing import Any

import torch
from peft.tuners.lora import bnb as stock
from peft.tuners.lora.dora import DoraLinearLayer
from peft.tuners.lora.variants import DoraLinearVariant
from torch import nn

from safeq import ops
from safeq.backends.adapter import Adapter
from safeq.nn import swap
from safeq.nn.hooks import intercepted
from safeq.nn.linear import QuantizedLinear, parameter, shortcut
from safeq.nn.merged import MergingLayer
from safeq.nn.multi_lora import batch_of
from safeq.private.accelerate import HOOK
from safeq.weights import compute_dtype, current_weight

STOCK_LAYERS = (stock.Linear4bit, stock.Linear8bitLt)


class LoraLinear(MergingLayer):
    """What safeq's 4-bit and int8 LoRA layers share."""

    lora_variant: dict[str, Any]
    scaling: dict[str, Any]
    _active_adapter: str | list[str]
    _disable_adapters: bool

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        adapters: list[Adapter] | str = "the call has arguments for peft"
        owners, compiling = None, torch.compiler.is_compiling()
        base: Any = self._modules["base_layer"]
        if not (args or kwargs):
            if not compiling and (y := shortcut(self, base, x)) is not None:
                return y
            adapters = self.fused_adapters()
        elif not args and len(kwargs) == 1 and kwargs.get("adapter_names") is not None:
            adapters, owners = batch_of(self, x, kwargs["adapter_names"]) or (adapters, None)
        if type(adapters) is list:
            weight = base.traced() if compiling else current_weight(base)
            if weight is not None:
                if HOOK in base.__dict__:  # the move that the skipped hook would make
                    x = x.to(weight.data.device)
                if owners is None or not adapters:
                    return base.adapted(x, weight, adapters, None if compiling or kwargs else self)
                y = base.adapted(x, weight, ())
                return ops.add_multi_lora(y, x, adapters, owners, compute_dtype(base, x))
        return super().forward(x, *args, **kwargs)

    def fused_adapters(self, names: list[str] | None = None) -> list[Adapter] | str:
        """The adapters in effect, or the named ones, or why they need peft's forward.

        `read_for_adapters` and `multi_lora.py` list what this reads for a LoRA adapter.
        """
        children: Any = self._modules
        base = children["base_layer"]
        if not isinstance(base, QuantizedLinear):
            return "its base layer is wrapped"
        if self.merged_adapters and self._disable_adapters:
            return "peft unmerges it on the next call"
        active = self._active_adapter if names is None else names
        downs = children["lora_A"]._modules
        if self.merged_adapters or self._disable_adapters:
            active = []
        adapters: list[Adapter] = []
        skipped: list[nn.Module] = [base]  # the modules that peft would call
        for name in (active,) if type(active) is str else active:
            if name not in downs:
                continue
            variant = self.lora_variant.get(name)
            if variant is not None and type(variant) is not DoraLinearVariant:
                return f"the adapter is a {type(variant).__name__}"
            down, up = downs[name], children["lora_B"]._modules[name]
            drop = children["lora_dropout"]._modules[name]
            if type(down) is not nn.Linear or type(up) is not nn.Linear:
                return "lora_A or lora_B is wrapped"
            if type(drop) is nn.Identity:
                dropout = 0.0
            elif type(drop) is nn.Dropout and drop.p < 1:
                dropout = drop.p if drop.training else 0.0
            else:
                return "the adapter has a dropout of its own kind"
            if base.merged_terms or (adapters and (dropout or adapters[0].dropout)):
                return "the adapters cannot share one dropout mask"
            skipped += down, up, drop
            lower: Any = down._parameters
            upper: Any = up._parameters
            try:  # as `parameter` does, without the calls
                A, B, bias = lower["weight"], upper["weight"], upper["bias"]
            except KeyError:
                A, B, bias = down.weight, up.weight, up.bias
            magnitude = None
            if variant is not None:
                holder = children["lora_magnitude_vector"]._modules[name]
                if type(holder) is not DoraLinearLayer or bias is not None:
                    return "DoRA's magnitude is wrapped, or its lora_B has a bias"
                # Here peft follows the layer's mode. In training it scales the base product alone.
                if not self.training:
                    dropout = 0.0
                elif adapters and type(drop) is not nn.Identity:
                    return "a DoRA with a dropout follows another adapter"
                skipped.append(holder)
                magnitude = parameter(holder, "weight")
            adapters.append(Adapter(A, B, self.scaling[name], dropout, bias, None, magnitude))
        if intercepted(*skipped):
            return (
                f"{'its base layer' if intercepted(base) else 'the adapter'} is hooked or offloaded"
            )
        return adapters

    def read_for_adapters(self) -> tuple[list[nn.Module], list[Any]]:
        """The modules, and the dictionaries and lists, on which `fused_adapters()` depends."""
        children: Any = self._modules
        holders = [children[part] for part in ("lora_A", "lora_B", "lora_dropout")]
        active = self._active_adapter
        names = [active] if isinstance(active, str) else active
        parts = [holder[name] for holder in holders for name in names if name in holder]
        tables = [table for holder in holders for table in (vars(holder), holder._modules)]
        own = [children, self.scaling, self.lora_variant, self.merged_adapters, names]
        return parts, own + tables


class Linear4bit(LoraLinear, stock.Linear4bit):
    """peft's LoRA `Linear4bit`, with the adapter fused into the base product."""


class Linear8bitLt(LoraLinear, stock.Linear8bitLt):
    """peft's LoRA `Linear8bitLt`, with the adapter fused into the base product."""


swap.register(Linear4bit, Linear8bitLt)
