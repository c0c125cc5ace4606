"""The swap-in classes for peft's LoRA layers, and all that safeq knows of peft's attributes."""

from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.tuners.lora import bnb as stock
from peft.tuners.lora.variants import DoraLinearVariant
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, check_adapters_to_merge
from peft.utils import ModulesToSaveWrapper
from torch import nn
from torch.distributed.tensor import DTensor

from safeq.adapter import Adapter
from safeq.nn.base import QuantizedLinear
from safeq.nn.dense import float32_weight
from safeq.nn.hooks import intercepted, loaded
from safeq.nn.terms import Merged
from safeq.weights import current_weight

MERGEABLE = (stock.Linear4bit, stock.Linear8bitLt, lora.Linear)


class LoraLinear(nn.Module):
    """What safeq's 4-bit and int8 LoRA layers share.

    Nothing about the adapters is cached: peft edits them in place, without notice.
    """

    lora_A: nn.ModuleDict
    lora_variant: dict[str, Any]
    scaling: dict[str, Any]
    merged_adapters: list[str]
    _active_adapter: str | list[str]
    _disable_adapters: bool

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not (args or kwargs):
            adapters = self.fused_terms()
            if type(adapters) is list:
                base: Any = self._modules["base_layer"]
                weight = base.traced() if torch.compiler.is_compiling() else current_weight(base)
                if weight is not None:
                    if "_hf_hook" in base.__dict__:  # the move that the skipped hook would make
                        x = x.to(weight.data.device)
                    return base.adapted(x, weight, adapters)
        return super().forward(x, *args, **kwargs)

    def fused_terms(self) -> list[Adapter] | str:
        """The adapters in effect, or the reason why they need peft's forward."""
        children: Any = self._modules
        base = children["base_layer"]
        if not isinstance(base, QuantizedLinear):
            return "its base layer is wrapped"
        if self.merged_adapters and self._disable_adapters:
            return "peft unmerges it on the next call"
        active, downs = self._active_adapter, children["lora_A"]._modules
        if self.merged_adapters or self._disable_adapters:
            active = []
        adapters: list[Adapter] = []
        skipped = [base]  # the modules that peft would call
        for name in (active,) if type(active) is str else active:
            if name not in downs:
                continue
            if name in self.lora_variant:
                return f"the adapter is a {type(self.lora_variant[name]).__name__}"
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
            adapters.append(Adapter(A, B, self.scaling[name], dropout, bias))
        if intercepted(*skipped):
            return (
                f"{'its base layer' if intercepted(base) else 'the adapter'} is hooked or offloaded"
            )
        return adapters

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Make the adapters part of the base layer, leaving its packed bytes alone."""
        base = base_of(self)
        if not isinstance(base, QuantizedLinear):
            raise TypeError(f"Cannot merge into a {type(base).__name__}: call safeq.merge(model).")
        names = check_adapters_to_merge(self, adapter_names)  # type: ignore[arg-type]
        steps = merge_steps(self, names, safe_merge)
        base.merged_terms += steps
        self.merged_adapters.extend(step.name for step in steps)

    def unmerge(self) -> None:
        """Undo `merge` exactly. An adapter that was deleted meanwhile stays, as in peft."""
        if not self.merged_adapters:
            return super().unmerge()  # type: ignore[misc]  # peft's warning
        base = base_of(self)
        kept = list(getattr(base, "merged_terms", ()))
        for step in reversed(kept.copy()):
            if step.name in self.merged_adapters:
                self.merged_adapters.remove(step.name)
                if step.name in self.lora_A:
                    kept = [other for other in kept if other is not step]
        base.merged_terms = tuple(kept)
        if self.merged_adapters:  # peft rounded these into the bytes before `patch`
            super().unmerge()  # type: ignore[misc]

    def unmerging_keeps_outputs(self) -> bool:
        """Whether the base layer's merged terms are exactly the adapters that would be active."""
        names = sorted(step.name for step in getattr(base_of(self), "merged_terms", ()))
        return names == sorted(self.merged_adapters) == sorted(active_adapters(self))


class Linear4bit(LoraLinear, stock.Linear4bit):
    """peft's LoRA `Linear4bit`, with the adapter fused into the base product."""


class Linear8bitLt(LoraLinear, stock.Linear8bitLt):
    """peft's LoRA `Linear8bitLt`, with the adapter fused into the base product."""


def is_adapter_layer(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer)


def base_of(layer: Any) -> Any:
    """The innermost layer under an adapter layer; any other module is its own base."""
    return layer.get_base_layer() if is_adapter_layer(layer) else layer


def active_adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def is_merged(model: nn.Module, name: str) -> bool:
    return any(name in m.merged_adapters for m in model.modules() if isinstance(m, LoraLinear))


def pending_merges(layer: Any, names: list[str] | None, safe: bool) -> tuple[Merged, ...]:
    """What a full merge adds to the packed weight of a bare layer or of an adapter layer."""
    steps = getattr(base_of(layer), "merged_terms", ())
    if not is_adapter_layer(layer):
        return steps
    if not isinstance(layer, MERGEABLE) or is_adapter_layer(layer.base_layer):
        kind = type(layer)
        raise TypeError(f"safeq.merge takes LoRA layers, not {kind.__module__}.{kind.__name__}.")
    wanted = layer.active_adapters if names is None else names
    return steps + merge_steps(layer, [n for n in wanted if n not in layer.merged_adapters], safe)


def merge_steps(layer: Any, names: list[str], safe: bool) -> tuple[Merged, ...]:
    """Copies of the named adapters as they are now. Changes nothing."""
    with torch.inference_mode(False), torch.no_grad():  # a later backward may save the copies
        steps = tuple(_merge_step(layer, name) for name in names if name in layer.lora_A)
    for step in steps if safe else ():
        if not all(t.isfinite().all() for t in step if isinstance(t, torch.Tensor)):
            raise ValueError(f"Cannot merge the adapter {step.name!r}: it holds NaN or infinity.")
    return steps


def _merge_step(layer: Any, name: str) -> Merged:
    down, up, variant = layer.lora_A[name], layer.lora_B[name], layer.lora_variant.get(name)
    A, B, bias = _copy(down, "weight"), _copy(up, "weight"), _copy(up, "bias")
    step = Merged(name, A, B, float(layer.scaling[name]), bias, None)
    if variant is None:
        return step
    if not isinstance(variant, DoraLinearVariant):
        raise ValueError(f"The adapter {name!r}, a {type(variant).__name__}, cannot be merged.")
    direction = float32_weight(base_of(layer))
    step.add_to(direction)
    magnitude = _copy(layer.lora_magnitude_vector[name], "weight")
    return step._replace(gain=magnitude.to(direction) / direction.norm(dim=1))


def _copy(module: nn.Module, name: str) -> Any:
    """A whole copy of a parameter, even an offloaded or sharded one."""
    with loaded(module):
        tensor = getattr(module, name)
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    return None if tensor is None else tensor.detach().clone()


def check_mergeable(model: nn.Module, names: list[str] | None) -> None:
    """Raise now for what would stop `unload` halfway."""
    if isinstance(names, str):
        raise TypeError(f"adapter_names must be a list of names, not the string {names!r}.")
    for module in model.modules():
        if isinstance(module, PeftModel) and not isinstance(module.base_model, BaseTuner):
            raise TypeError("A prompt-learning adapter has no weights that could be merged.")
        if isinstance(module, BaseTuner) and not set(names or ()) <= set(module.peft_config):
            raise ValueError(f"Cannot merge {names}: the adapters are {list(module.peft_config)}.")
        if names and isinstance(module, ModulesToSaveWrapper):
            module.check_set_adapter(names)


def unload(model: Any, progressbar: bool, safe: bool, names: list[str] | None) -> nn.Module:
    """`model` without peft's wrappers; peft merges the layers that are not quantized."""
    if isinstance(model, PeftModel):
        model = model.base_model
    if not isinstance(model, BaseTuner):
        if "peft_config" not in vars(model):
            for name, child in model.named_children():
                setattr(model, name, unload(child, progressbar, safe, names))
            return model
        # transformers' `load_adapter` leaves no tuner behind, so lend the model one.
        model._hf_peft_config_loaded = False
        inner, model = model, lora.LoraModel.__new__(lora.LoraModel)
        nn.Module.__init__(model)
        model.model, model.peft_config = inner, inner.peft_config
    return model._unload_and_optionally_merge(
        progressbar=progressbar, safe_merge=safe, adapter_names=names
    )
