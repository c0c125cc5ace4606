"""`merge_adapter` and `unmerge_adapter`: merges that leave the adapter layers, and undo exactly."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import check_adapters_to_merge, onload_layer
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from safeq.merging import checks, sites
from safeq.merging.dense import merged_values
from safeq.merging.math import Sum
from safeq.merging.sites import naming_layer
from safeq.nn.lora import LoraLinear
from safeq.nn.merged import Merged, MergeTarget, MergingLayer, merged_bias, own_terms, refuse_load
from safeq.nn.swap import Mixin, adapters_of, base_of, base_prefix, is_adapter_layer
from safeq.weights import LAYER_TYPES, current_weight, is_finite, is_sharded
from safeq.weights.rounding import HALVES, narrow
from safeq.weights.snapshot import signals_deferred, undone_on_error

# For each parameter that a merge has changed, its values before and after. They are on the CPU.
Backup = dict[str, tuple[Tensor, Tensor]]
_CLASSES = (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d, lora.ParamWrapper)


def merge(tuner: Any, names: list[str] | None, safe_merge: bool) -> None:
    """Merge into every layer, or raise and merge into none."""
    layers = layers_of(tuner.model)
    checks.check_in_place(tuner.model, layers, names)
    with ExitStack() as ending, _all_or_none(tuner, layers):
        for layer, path in layers.items():
            with naming_layer(path), onload_layer(layer):
                layer.merge(safe_merge=safe_merge, adapter_names=names)
        ending.enter_context(signals_deferred())  # until both rollbacks are given up


def unmerge(model: nn.Module, layers: Collection[Any]) -> None:
    """Unmerge these layers of `model`, or raise and unmerge none. Ctrl-C waits for the end."""
    with signals_deferred(), _all_or_none(model, layers):
        for layer in layers:
            with onload_layer(layer):
                layer.unmerge()


def layers_of(model: nn.Module) -> dict[Any, str]:
    """The adapter layers and their names. The quantized ones come first, since they may refuse."""
    layers = [(m, name) for name, m in model.named_modules() if is_adapter_layer(m)]
    return dict(sorted(layers, key=lambda entry: not isinstance(entry[0], MergingLayer)))


def merged_layers(model: nn.Module) -> list[Any]:
    """The adapter layers that `unpatch` unmerges. Raises if that would change any output."""
    modules: dict[str, Any] = dict(model.named_modules())
    holders = {name: m for name, m in modules.items() if vars(m).get("merged_terms")}
    if not (holders or any(vars(module).get("merge_backup") for module in modules.values())):
        return []  # what peft has merged stays so
    layers = {
        name: layer
        for name, layer in modules.items()
        if is_adapter_layer(layer) and layer.merged
        if not isinstance(layer, LoraLinear) or f"{name}.base_layer".lstrip(".") in holders
    }
    owned = {base_of(layer): layer.merged_adapters for layer in layers.values()}
    changing = [
        name
        for name, layer in layers.items()
        if set(layer.merged_adapters) != adapters_of(layer) & set(layer.active_adapters)
    ]
    changing += [  # an adapter layer that has been unloaded or deleted left these
        name
        for name, base in holders.items()
        if [term.name for term in base.merged_terms] != owned.get(base)
    ]
    if changing:
        raise RuntimeError(
            f"Unpatching would change the outputs of {changing[0] or 'the layer'}: its merged "
            "adapters are not its active ones. Call safeq.merge(model) for a dense model, or "
            "unmerge_adapter() first."
        )
    return list(layers.values())


def without_merges(model: Any, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """`state`, in which all that peft may save has its values from before the merge."""
    layers = {n: m for n, m in model.named_modules() if is_adapter_layer(m) and m.merged}
    if not layers:
        return state
    embeddings = []
    with suppress(AttributeError, NotImplementedError):  # not every model has them
        embeddings.append(model.get_input_embeddings())
        embeddings.append(model.get_output_embeddings())
    saves_biases = any(getattr(c, "bias", "none") != "none" for c in model.peft_config.values())
    unmerged: dict[str, Any] = {}
    for path, layer in layers.items():
        whole, biased = layer in embeddings, getattr(base_of(layer), "bias", None) is not None
        if whole or (saves_biases and biased):
            twin = copy.deepcopy(layer)
            twin.unmerge()
            tensors = base_of(twin).state_dict(prefix=f"{path}.{base_prefix(layer)}")
            unmerged |= {key: t for key, t in tensors.items() if whole or key.endswith(".bias")}
    return {key: unmerged.get(key, tensor) for key, tensor in state.items()}


@contextmanager
def _all_or_none(model: nn.Module, layers: Collection[Any]) -> Iterator[None]:
    """Dense layers are written in place, which the rollback alone cannot undo."""
    dense = {
        layer: ([*layer.merged_adapters], getattr(layer, "merge_backup", None))
        for layer in layers
        if not isinstance(layer, MergingLayer)
    }
    with undone_on_error(model):
        try:
            yield
        except BaseException:
            with signals_deferred():
                for layer, (merged, backup) in dense.items():
                    _put_back(layer, merged, backup)
            raise


def _put_back(layer: Any, merged: list[str], backup: Any) -> None:
    if getattr(layer, "merge_backup", None) is not backup:
        layer.switch_to(backup)
    elif layer.merged_adapters != merged:
        with onload_layer(layer):
            if layer.merged:
                layer.unmerge()
            layer.merge(adapter_names=merged)


def merge_layer(
    layer: Any, safe_merge: bool = False, adapter_names: list[str] | None = None
) -> None:
    """`merge` of a layer on a quantized weight. It always checks as `safe_merge` does."""
    if not (names := sites.pending(layer, check_adapters_to_merge(layer, adapter_names))):
        return
    checks.check_target(base := layer.merge_target())
    checks.require_bias(layer, names)
    terms = base.current_terms() + sites.copy_adapters(layer, names)
    with signals_deferred():
        set_terms(base, terms)
        layer.merged_adapters.extend(names)


@signals_deferred()
def unmerge_layer(layer: Any) -> None:
    """Undo `merge_layer` exactly. An adapter that was deleted meanwhile stays, as in peft."""
    base = layer.merge_target()
    pefts: Any = super(MergingLayer, layer)
    if not (layer.merged_adapters and isinstance(base, MergeTarget)):
        return pefts.unmerge()
    terms = base.current_terms()
    own = {index: terms[index].name for index in own_terms(layer, terms)}
    others = [name for name in layer.merged_adapters if name not in own.values()]
    if lost := [name for name in others if name in base.overwritten]:
        raise RuntimeError(
            f"Cannot unmerge {lost}: the layer's weight was replaced while they were merged, "
            "so the original is unknown. Load the base model and the adapter again."
        )
    if own:
        undone = {index for index, name in own.items() if name in layer.lora_A}
        set_terms(base, tuple(term for index, term in enumerate(terms) if index not in undone))
    layer.merged_adapters[:] = others
    if others:  # peft rounded these into the bytes before `patch`
        pefts.unmerge()


def set_terms(base: MergeTarget, terms: tuple[Merged, ...]) -> None:
    """Make `terms` the adapters that are merged into `base`. If it raises, nothing has changed."""
    if is_sharded(base) or has_offloaded_params(base):
        raise RuntimeError(
            "Cannot merge or unmerge in place while FSDP has sharded the layer or accelerate "
            "has offloaded it: whoever reads its weight would not see the change. Leave the "
            "adapter unmerged, which is as fast, or call safeq.merge on a whole model."
        )
    with torch.inference_mode(False), torch.no_grad():
        weight = base.unmerged_weight(current_weight(base))
        names = ["weight", "bias"] if weight is None else ["bias"]
        before = {name: base.unmerged_float(name) for name in names}
        before = {name: value.data for name, value in before.items() if value is not None}
        after = _with_terms(before, terms)
        visible = weight and sites.describe(weight, base).plus(*terms).quantized()
        base.hold(terms, (weight, visible), (before, after))


def _with_terms(floats: dict[str, Tensor], terms: Sequence[Merged]) -> dict[str, Tensor]:
    """Those of a layer's float parameters that `terms` change, with the change."""
    changed: dict[str, Any] = {}
    if terms and "weight" in floats:
        changed["weight"] = Sum(floats["weight"], tuple(terms)).dense(floats["weight"].dtype)
    if "bias" in floats and any(term.bias is not None for term in terms):
        changed["bias"] = merged_bias(floats["bias"], terms)
    changed = {name: narrow(v, floats[name].dtype).to(floats[name]) for name, v in changed.items()}
    if not all(is_finite(value) for value in changed.values()):
        raise ValueError("NaNs detected in the merged weights: the sum is not finite.")
    return changed


class DenseLora(Mixin):
    """LoRA on a patched model's dense layers, such as the head. peft's forward runs as before.

    peft adds the adapter to the weight and later subtracts it, and each of the two rounds. This
    writes to the parameters' own memory too, but keeps what they held.
    """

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
        if not (names := sites.pending(self, names)):
            return
        checks.require_bias(self, names)
        base, backup = base_of(self), dict(self.merge_backup or {})
        with torch.inference_mode(False), torch.no_grad():
            values = merged_values(self, names, lambda name: getattr(base, name).dtype)
            sites.require_finite(names[0], values.values())
            for name, value in values.items():
                backup[name] = self.unmerged_value(name).to("cpu", copy=True), value.cpu()
        with signals_deferred():
            for name, value in values.items():
                _write(getattr(base, name), value)
            self.merge_backup = backup
            self.merged_adapters.extend(names)

    def unmerge(self) -> None:
        """Undo `merge` exactly. An adapter that was deleted meanwhile stays, as in peft."""
        held = adapters_of(self)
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
            if (key := prefix + base_prefix(self) + name) in state_dict:
                refuse_load(self, key)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _moved(now: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """`new`, plus whatever has made `old` into `now`."""
    old, new = old.to(now), new.to(now)
    return new if torch.equal(now, old) else now - old + new


def _write(parameter: Tensor, value: Tensor) -> None:
    with torch.inference_mode(parameter.is_inference()):
        parameter.data.copy_(value)
