"""A quantized layer while adapters are merged into it. The merging itself is in `safeq.merging`.

Whoever reads its parameters gets the adapters, rounded stochastically into the packed bytes. The
layer itself computes with the original weight and copies of the adapters, so its outputs are exact.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from safeq.backends.adapter import Adapter, with_biases
from safeq.errors import QuantStateError
from safeq.nn.swap import base_of, install
from safeq.weights import (
    Format,
    GuardedLayer,
    QuantizedWeight,
    current_weight,
    replace_weight,
    traced,
)
from safeq.weights.bnb.write import carry
from safeq.weights.rounding import fingerprint


class Merged(NamedTuple):
    """A merged adapter: the weight W stands for `dora_scale * (W + scaling * B @ A)`."""

    name: str
    A: torch.Tensor
    B: torch.Tensor
    scaling: float
    bias: torch.Tensor | None  # B's, not yet scaled
    dora_scale: torch.Tensor | None  # DoRA's factor for each output
    # What peft's other methods add, which is no product: A and B then have rank 0. Only a merge
    # reads it, so such a term never stays in a layer.
    change: torch.Tensor | None = None

    def as_adapter(self) -> Adapter:
        return Adapter(self.A, self.B, self.scaling, bias=self.bias)

    def map(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "Merged":
        parts: list[Any] = [fn(part) if isinstance(part, torch.Tensor) else part for part in self]
        return Merged(*parts)


def merged_bias(bias: torch.Tensor | None, terms: Sequence[Merged]) -> torch.Tensor | None:
    """The layer's bias plus the adapters'. As in peft, a DoRA scales those before it."""
    added = None
    for term in terms:
        added = with_biases(added, [term.as_adapter()])
        if added is not None and term.dora_scale is not None:
            added = added * term.dora_scale.to(added)
    if bias is None or added is None:
        return added if bias is None else bias
    return bias + added.to(bias.device)


def own_terms(layer: Any, terms: tuple[Merged, ...]) -> list[int]:
    """Where among its base layer's `terms` the adapters that `layer` has merged are.

    The others were left by an adapter layer that has been unloaded, and may have the same names.
    """
    last = {term.name: index for index, term in enumerate(terms)}
    return [last[name] for name in layer.merged_adapters if name in last]


class Original(NamedTuple):
    """What a merge has replaced."""

    weight: QuantizedWeight | None  # None if the layer keeps floats
    fingerprint: int | None  # of the weight that took its place
    floats: dict[str, tuple[Tensor, Tensor]]  # each changed float parameter, before and after


def _not_supplied(*args: Any, **kwargs: Any) -> None:
    """`safeq.swapping` replaces this. Without it, peft's merge would round the adapter away."""
    raise RuntimeError("safeq's layers merge only once safeq.patch(model) has been called.")


class MergeTarget(GuardedLayer):
    """The part of a patched layer that holds merged adapters."""

    merged_terms: tuple[Merged, ...] = ()
    overwritten: tuple[str, ...] = ()  # adapters that were merged when the weight was replaced
    _original: Original | None = None
    # The bytes last compared with the fingerprint, and the layer's scales then. A compiled layer
    # can compare neither values nor addresses, but does notice another tensor in the scales' place.
    _checked: Callable[[], Tensor | None] | None = None
    _checked_scales: Tensor | None = None

    set_terms = _not_supplied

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
                self.overwritten = tuple(term.name for term in self.merged_terms)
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

    def hold(
        self,
        terms: tuple[Merged, ...],
        weights: tuple[QuantizedWeight | None, QuantizedWeight | None],
        floats: tuple[dict[str, Tensor], dict[str, Tensor]],
    ) -> None:
        """Take `terms` as the merged adapters. Each pair has the values without and with them."""
        (weight, visible), (before, after) = weights, floats
        earlier = self._original.floats if self._original else {}
        restored = {name: before[name] for name in before if name in earlier}
        self._forget_merge()
        if visible is not None:
            replace_weight(self, visible)
        for name, value in (restored | after).items():
            parameter = getattr(self, name)
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = value.clone()
        if terms:
            shown = current_weight(self)
            changed = {name: (before[name], after[name]) for name in after}
            self._original = Original(weight, fingerprint(shown) if shown else None, changed)
            self._mark_checked(shown)
            self.merged_terms = terms

    def merge_state(self) -> dict[str, Any]:
        return {
            name: vars(self)[name] for name in ("merged_terms", "_original") if name in vars(self)
        }

    def restore_merge(self, state: dict[str, Any]) -> None:
        """Go back to a `merge_state`. With an empty one, the parameters are all that there is."""
        self._forget_merge()
        vars(self).update(state)
        self._check_now()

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
            self.merged_terms = tuple(term.map(fn) for term in self.merged_terms)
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
        install()  # this process may never call `patch`
        super().__setstate__(state)
        terms = tuple(Merged(*term) for term in self.merged_terms)
        if "_original" in state:
            parts, *rest = state["_original"]
            weight = parts and QuantizedWeight(Format(**parts[0]), *parts[1:])
            self._original, self.merged_terms = Original(weight, *rest), terms
            self._check_now()
        elif terms and not (self.weight.is_meta or has_offloaded_params(self)):
            self.set_terms(terms)  # pickled by 0.2.0, which left the bytes without the adapters


@torch.compiler.disable(reason="a merged layer's weight was replaced: call the model once eagerly")
def _check_outside_graph(layer: MergeTarget) -> QuantizedWeight | None:
    return layer.unmerged_weight(current_weight(layer))


def map_weight(weight: QuantizedWeight, fn: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    tables = None if weight.tables is None else fn(weight.tables)
    return replace(weight, data=fn(weight.data), scales=fn(weight.scales), tables=tables)


class MergingLayer(nn.Module):
    """A LoRA layer around a `MergeTarget`. List it before peft's class."""

    lora_A: nn.ModuleDict
    merged_adapters: list[str]
    merge = unmerge = _not_supplied

    def merge_target(self) -> Any:
        """The layer that holds the merged adapters."""
        return base_of(self)

    def target_key(self) -> str:
        """Its weight's key in this layer's state dict."""
        return "base_layer.weight"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        terms, key = getattr(self.merge_target(), "merged_terms", ()), prefix + self.target_key()
        if own_terms(self, terms) and key in state_dict:
            refuse_load(self, key)
        super()._load_from_state_dict(state_dict, prefix, *args)


def refuse_load(layer: Any, key: str) -> NoReturn:
    raise RuntimeError(
        f"Cannot load {key} while {layer.merged_adapters} is merged into it. Call "
        "unmerge_adapter() first."
    )
