"""LoRA on a patched model's dense layers, such as the head: merges that can be undone exactly.

peft adds the adapter to the weight and later subtracts it, and each of the two rounds.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import check_adapters_to_merge, onload_layer
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from safeq.nn import merge_steps
from safeq.nn.dense import unmerged
from safeq.nn.merge_steps import base_of
from safeq.nn.merging_layer import refuse_load
from safeq.nn.mixins import Mixin
from safeq.nn.other_methods import merged_copy
from safeq.nn.rollback import signals_deferred
from safeq.nn.sums import Sum
from safeq.nn.terms import merged_bias
from safeq.weights import is_sharded
from safeq.weights.live import LAYER_TYPES
from safeq.weights.narrowing import HALVES, narrow

# For each parameter that a merge has changed, its values before and after. They are on the CPU.
Backup = dict[str, tuple[Tensor, Tensor]]

_CLASSES = (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d, lora.ParamWrapper)


class DenseLora(Mixin):
    """peft's forward runs as before. Like peft, it merges into the parameters' own memory."""

    merged_adapters: list[str]
    merge_backup: Backup | None = None

    @staticmethod
    def applies_to(stock: type) -> bool:
        return stock in _CLASSES

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Make the adapters part of the base layer. It always checks as `safe_merge` does."""
        if not self._holds_its_floats() or (self.merged_adapters and not self.merge_backup):
            return super().merge(safe_merge, adapter_names)  # type: ignore[misc]
        names = check_adapters_to_merge(self, adapter_names)  # type: ignore[arg-type]
        if not (names := merge_steps.pending(self, names)):
            return
        merge_steps.require_bias(self, names)
        base, backup = base_of(self), dict(self.merge_backup or {})
        with torch.inference_mode(False), torch.no_grad():
            values = merged_values(self, names, lambda name: getattr(base, name).dtype)
            merge_steps.require_finite(names[0], values.values())
            for name, value in values.items():
                backup[name] = self.unmerged_value(name).to("cpu", copy=True), value.cpu()
        with signals_deferred():
            for name, value in values.items():
                _write(getattr(base, name), value)
            self.merge_backup = backup
            self.merged_adapters.extend(names)

    def unmerge(self) -> None:
        """Undo `merge` exactly. An adapter that was deleted meanwhile stays, as in peft."""
        held = merge_steps.adapters_of(self)
        with signals_deferred():
            if self.merge_backup and held.issuperset(self.merged_adapters):
                self.switch_to(None)
                self.merged_adapters.clear()
            else:
                vars(self).pop("merge_backup", None)
                super().unmerge()  # type: ignore[misc]

    def unmerged_value(self, name: str) -> Tensor:
        """A parameter of the base layer without the merged adapters, but with any edit since."""
        now = getattr(base_of(self), name).data
        if not self.merge_backup or name not in self.merge_backup:
            return now
        before, after = self.merge_backup[name]
        return _moved(now, after, before)

    def switch_to(self, target: Backup | None) -> None:
        """Give the parameters the values that went with an earlier `merge_backup`."""
        current, wanted = self.merge_backup or {}, target or {}
        with self._loaded():
            for name in current | wanted:
                old = current[name][1] if name in current else wanted[name][0]
                new = wanted[name][1] if name in wanted else current[name][0]
                parameter = getattr(base_of(self), name)
                _write(parameter, _moved(parameter.data, old, new))
        vars(self).pop("merge_backup", None)
        if target:
            self.merge_backup = target

    def _loaded(self) -> AbstractContextManager[None]:
        away = any(parameter.is_meta for parameter in base_of(self).parameters())
        return onload_layer(self) if away else nullcontext()

    def _holds_its_floats(self) -> bool:
        base = base_of(self)
        # peft merges into `MultiheadAttention.out_proj` on every call, and replaces its weight.
        if is_sharded(base) or isinstance(base, (*LAYER_TYPES, NonDynamicallyQuantizableLinear)):
            return False
        weight = base._parameters.get(vars(self).get("parameter_name", "weight"))
        plain = type(weight) is nn.Parameter and not weight.is_meta
        return plain and weight.dtype in (torch.float32, *HALVES)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name in self.merge_backup or ():
            if (key := prefix + merge_steps.base_prefix(self) + name) in state_dict:
                refuse_load(self, key)
        super()._load_from_state_dict(state_dict, prefix, *args)


def merged_values(
    layer: Any,
    names: list[str],
    dtype_of: Callable[[str], torch.dtype],
    device: torch.device | None = None,
) -> dict[str, Tensor]:
    """New tensors for the parameters of a dense layer that its LoRA adapters `names` change.

    Each is rounded once, without bias, to the dtype that `dtype_of` gives for its name.
    """
    base = base_of(layer)
    if isinstance(layer, lora.ParamWrapper):
        name, values = layer.parameter_name, layer.get_param().data.to(device)
        total = Sum(values, merge_steps.copy_adapters(layer, names))
        if values.dim() == 3:
            total = Sum(values, total.steps, len(values), getattr(base, "is_transposed", False))
        return {name: total.dense(dtype_of(name))}
    if not merge_steps.can_copy(layer, names):
        merged = merged_copy(layer, names).named_parameters(recurse=False)
        changed = {n: p.data for n, p in merged if not torch.equal(p, getattr(base, n).float())}
        return {name: narrow(value, dtype_of(name)) for name, value in changed.items()}
    # peft would round after each adapter, and leave a DoRA's factor off earlier biases.
    total, bias = unmerged(base, device)
    bare = replace(total, base=layer.unmerged_value("weight")) if layer.merged else total
    total = total.plus(*merge_steps.copy_adapters(layer, names, bare))
    values = {"weight": total.dense(dtype_of("weight"))}
    if any(step.bias is not None for step in total.steps):
        values["bias"] = narrow(merged_bias(bias, total.steps), dtype_of("bias"))  # type: ignore[arg-type]
    return values


def _moved(now: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """`new`, plus whatever has made `old` into `now`."""
    old, new = old.to(now), new.to(now)
    return new if torch.equal(now, old) else now - old + new


def _write(parameter: Tensor, value: Tensor) -> None:
    with torch.inference_mode(parameter.is_inference()):
        parameter.data.copy_(value)
