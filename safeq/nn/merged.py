"""A quantized layer while adapters are merged into it.

Whoever reads its parameters gets the adapters, rounded without bias into the packed bytes. The
layer itself computes with the original weight and copies of the adapters, so its outputs are exact.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor

from safeq.errors import QuantStateError
from safeq.nn.sums import Sum
from safeq.nn.terms import Merged, merged_bias
from safeq.weights import (
    Format,
    GuardedLayer,
    QuantizedWeight,
    current_weight,
    is_sharded,
    replace_weight,
    traced,
)
from safeq.weights.moving import carry
from safeq.weights.narrowing import narrow
from safeq.weights.rounding import fingerprint


class Original(NamedTuple):
    """What a merge has replaced."""

    weight: QuantizedWeight | None  # None if the layer keeps floats
    fingerprint: int | None  # of the weight that took its place
    floats: dict[str, tuple[Tensor, Tensor]]  # each changed float parameter, before and after


class MergeTarget(GuardedLayer):
    """The part of a patched layer that holds merged adapters."""

    merged_terms: tuple[Merged, ...] = ()
    overwritten: tuple[str, ...] = ()  # adapters that were merged when the weight was replaced
    _original: Original | None = None
    # The bytes last compared with the fingerprint, and the layer's scales then. A compiled layer
    # can compare neither values nor addresses, but does notice another tensor in the scales' place.
    _checked: Callable[[], Tensor | None] | None = None
    _checked_scales: Tensor | None = None

    def unmerged_weight(self, visible: QuantizedWeight | None) -> QuantizedWeight | None:
        """The weight that `merged_terms` add to. If someone has replaced `visible`, theirs wins."""
        original = self._original
        if original is None:
            return visible
        if torch.compiler.is_compiling():
            if visible is not None and visible.scales is not self._checked_scales:
                return _check_outside_graph(self)
        elif not self._is_checked(visible):
            if original.fingerprint != (fingerprint(visible) if visible else None):
                self.overwritten = tuple(step.name for step in self.merged_terms)
                self._forget_merge()
                return visible
            self._mark_checked(visible)
        weight = original.weight
        if weight is None or visible is None or weight.data.device == visible.data.device:
            return weight
        # A replica, or an offloaded layer.
        return map_weight(weight, lambda tensor: tensor.to(visible.data.device))

    def unmerged_float(self, name: str) -> Any:
        """A float parameter without the merged adapters, but with any training since."""
        now = getattr(self, name)
        if now is None or self._original is None or name not in self._original.floats:
            return now
        before, after = self._original.floats[name]
        return now - after.to(now.device) + before.to(now.device)

    def current_terms(self) -> tuple[Merged, ...]:
        """`merged_terms`, after a check that the weight is still the one they were merged into."""
        if self.merged_terms:
            self.unmerged_weight(current_weight(self))
        return self.merged_terms

    def set_terms(self, steps: tuple[Merged, ...]) -> None:
        """Make `steps` the merged adapters. If it raises, nothing has changed."""
        if is_sharded(self) or has_offloaded_params(self):
            raise RuntimeError(
                "Cannot merge or unmerge in place while FSDP has sharded the layer or accelerate "
                "has offloaded it: whoever reads its weight would not see the change. Leave the "
                "adapter unmerged, which is as fast, or call safeq.merge on a whole model."
            )
        with torch.inference_mode(False), torch.no_grad():
            weight = self.unmerged_weight(current_weight(self))
            names = ["weight", "bias"] if weight is None else ["bias"]
            before = {name: self.unmerged_float(name) for name in names}
            before = {name: value.data for name, value in before.items() if value is not None}
            after = _with_steps(before, steps)
            visible = weight
            if weight is not None and steps:
                visible = self.sum_of(weight, steps).quantized()

            restored = {name: before[name] for name in before if self._has_changed(name)}
            self._forget_merge()
            if visible is not None:
                replace_weight(self, visible)
            for name, value in (restored | after).items():
                parameter = getattr(self, name)
                with torch.inference_mode(parameter.is_inference()):
                    parameter.data = value.clone()
            if steps:
                shown = current_weight(self)
                floats = {name: (before[name], after[name]) for name in after}
                self._original = Original(weight, fingerprint(shown) if shown else None, floats)
                self._mark_checked(shown)
                self.merged_terms = steps

    def sum_of(self, weight: QuantizedWeight | Tensor, steps: tuple[Merged, ...]) -> Sum:
        """`steps` on a weight that is laid out as this layer's."""
        return Sum(weight, steps)

    def merge_state(self) -> dict[str, Any]:
        return {
            name: vars(self)[name] for name in ("merged_terms", "_original") if name in vars(self)
        }

    def restore_merge(self, state: dict[str, Any]) -> None:
        """Go back to a `merge_state`. With an empty one, the parameters are all that there is."""
        self._forget_merge()
        vars(self).update(state)
        self._check_now()

    def _has_changed(self, name: str) -> bool:
        return self._original is not None and name in self._original.floats

    def _is_checked(self, visible: QuantizedWeight | None) -> bool:
        return visible is not None and self._checked is not None and self._checked() is visible.data

    def _mark_checked(self, visible: QuantizedWeight | None) -> None:
        seen = visible and traced(self, visible.format)
        self._checked = weakref.ref(visible.data) if visible else None
        self._checked_scales = seen.scales if seen else None

    def _check_now(self) -> None:
        """So that a compiled layer need not leave its graph for it."""
        if self.merged_terms and not self.weight.is_meta:
            with suppress(QuantStateError):  # the next call reports it
                self.current_terms()

    def _forget_merge(self) -> None:
        for name in "merged_terms", "_original", "_checked", "_checked_scales":
            vars(self).pop(name, None)

    def register_parameter(self, name: str, param: Any) -> None:
        super().register_parameter(name, param)
        if name == "weight":
            self._check_now()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self._original is not None:
            weight, total, floats = self._original
            floats = {name: (fn(before), fn(after)) for name, (before, after) in floats.items()}
            weight = weight and map_weight(weight, lambda tensor: carry(tensor, fn))
            self._original = Original(weight, total, floats)
            self.merged_terms = tuple(step.map(fn) for step in self.merged_terms)
            self._check_now()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if prefix + "weight" in state_dict:
            self._forget_merge()

    def __getstate__(self) -> dict[str, Any]:
        """As plain data, so that a pickle names none of these classes."""
        state = super().__getstate__()
        state.pop("_checked", None)
        state.pop("_checked_scales", None)
        if self._original is not None:
            weight, *rest = self._original
            parts = weight and (weight.format._asdict(), weight.data, weight.scales, weight.tables)
            state["_original"] = parts, *rest
            state["merged_terms"] = tuple(map(tuple, self.merged_terms))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        steps = tuple(Merged(*step) for step in self.merged_terms)
        if "_original" in state:
            parts, *rest = state["_original"]
            weight = parts and QuantizedWeight(Format(**parts[0]), *parts[1:])
            self._original, self.merged_terms = Original(weight, *rest), steps
            self._check_now()
        elif steps and not (self.weight.is_meta or has_offloaded_params(self)):
            self.set_terms(steps)  # pickled by 0.2.0, which left the bytes without the adapters


@torch.compiler.disable(reason="a merged layer's weight was replaced: call the model once eagerly")
def _check_outside_graph(layer: MergeTarget) -> QuantizedWeight | None:
    return layer.unmerged_weight(current_weight(layer))


def map_weight(weight: QuantizedWeight, fn: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    tables = None if weight.tables is None else fn(weight.tables)
    return replace(weight, data=fn(weight.data), scales=fn(weight.scales), tables=tables)


def _with_steps(floats: dict[str, Tensor], steps: Sequence[Merged]) -> dict[str, Tensor]:
    """Those of a layer's float parameters that `steps` change, with the change."""
    changed: dict[str, Any] = {}
    if steps and "weight" in floats:
        changed["weight"] = Sum(floats["weight"], tuple(steps)).dense(floats["weight"].dtype)
    if "bias" in floats and any(step.bias is not None for step in steps):
        changed["bias"] = merged_bias(floats["bias"], steps)
    changed = {name: narrow(v, floats[name].dtype).to(floats[name]) for name, v in changed.items()}
    if not all(value.isfinite().all() for value in changed.values()):
        raise ValueError("NaNs detected in the merged weights: the sum is not finite.")
    return changed
