"""The swap-ins for peft's tuners: the methods that concern all layers at once."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTuner, onload_layer
from torch import nn

from safeq.nn import adoption, merge_steps
from safeq.nn.merge_steps import base_of, is_adapter_layer, naming_layer
from safeq.nn.merging_layer import MergingLayer
from safeq.nn.mixins import Mixin, mix_in
from safeq.nn.rollback import signals_deferred, undone_on_error
from safeq.weights.live import LAYER_TYPES


class LoraModel(peft.LoraModel):
    """peft's tuner on a patched model."""

    def inject_adapter(
        self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
    ) -> None:
        from safeq.diagnosis import watching  # that package builds on this one

        config: Any = self.peft_config[adapter_name]
        targets = config.target_modules  # peft spells "all-linear" out
        super().inject_adapter(model, adapter_name, *args, **kwargs)
        for layer in _layers_of(model):  # no hook sees those around dense layers
            mix_in(layer)
        watching.adapter_added(self, adapter_name, targets)

    def merge_and_unload(
        self,
        progressbar: bool = False,
        safe_merge: bool = False,
        adapter_names: list[str] | None = None,
    ) -> nn.Module:
        """The same dense model as `safeq.merge`, which always checks as `safe_merge` does."""
        return _merge_model(self, adapter_names, progressbar)

    def merge_adapter(
        self, adapter_names: list[str] | None = None, safe_merge: bool = False
    ) -> None:
        """Merge into every layer, or raise and merge into none."""
        if isinstance(adapter_names, str):
            raise TypeError(f"adapter_names must be a list of names, not {adapter_names!r}.")
        layers = _layers_of(self.model)
        _check_layers(self.model, layers, adapter_names)
        with ExitStack() as ending, _all_or_none(self, layers):
            for layer, path in layers.items():
                with naming_layer(path), onload_layer(layer):
                    layer.merge(safe_merge=safe_merge, adapter_names=adapter_names)
            ending.enter_context(signals_deferred())  # until both rollbacks are given up

    def unmerge_adapter(self) -> None:
        """Unmerge every layer, or raise and unmerge none."""
        unmerge(self, _layers_of(self.model))

    def delete_adapter(self, adapter_name: str) -> None:
        layers = [m for m in self.modules() if isinstance(m, LoraLayer)]
        if any(adapter_name in layer.merged_adapters for layer in layers):
            raise ValueError(
                f"Cannot delete the adapter {adapter_name!r} while it is merged. Unmerge it first, "
                "or call safeq.merge(model) for a dense model that includes it."
            )
        super().delete_adapter(adapter_name)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        from safeq.diagnosis import watching

        super()._load_from_state_dict(state_dict, prefix, *args)
        *_, unexpected_keys, _errors = args
        watching.adapter_loading(self, state_dict, prefix, unexpected_keys)


class OtherTuner(Mixin):
    """For the tuners of OFT, VeRA, RoAd and peft's other methods."""

    @staticmethod
    def applies_to(stock: type) -> bool:
        return issubclass(stock, BaseTuner)

    def merge_adapter(self, *args: Any, **kwargs: Any) -> None:
        """peft's, unless a quantized layer would refuse halfway."""
        if any(layer.merge is adoption.refuse_merge for layer in _layers_of(self)):
            adoption.refuse_merge()
        super().merge_adapter(*args, **kwargs)  # type: ignore[misc]

    def merge_and_unload(
        self,
        progressbar: bool = False,
        safe_merge: bool = False,
        adapter_names: list[str] | None = None,
    ) -> nn.Module:
        """The same dense model as `safeq.merge`, if any adapter is on a quantized layer."""
        if any(isinstance(base_of(layer), LAYER_TYPES) for layer in _layers_of(self)):
            return _merge_model(self, adapter_names, progressbar)
        return super().merge_and_unload(progressbar, safe_merge, adapter_names)  # type: ignore[misc]


def unmerge(model: nn.Module, layers: Collection[Any]) -> None:
    """Unmerge these layers of `model`, or raise and unmerge none. Ctrl-C waits for the end."""
    with signals_deferred(), _all_or_none(model, layers):
        for layer in layers:
            with onload_layer(layer):
                layer.unmerge()


def _merge_model(tuner: nn.Module, names: list[str] | None, progressbar: bool) -> nn.Module:
    from safeq.merging.model import merge_model  # that package builds on this one

    return merge_model(tuner, names=names, progressbar=progressbar)


def _layers_of(model: nn.Module) -> dict[Any, str]:
    """The adapter layers and their names. The quantized ones come first, since they may refuse."""
    layers = [(m, name) for name, m in model.named_modules() if is_adapter_layer(m)]
    return dict(sorted(layers, key=lambda entry: not isinstance(entry[0], MergingLayer)))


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


def _check_layers(model: nn.Module, layers: dict[Any, str], names: list[str] | None) -> None:
    uses: Counter[int] = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for layer, path in layers.items():
        pending = merge_steps.pending(layer, names)
        shared = uses[id(getattr(base_of(layer), "weight", None))] > places[layer]
        with naming_layer(path):
            if pending and shared and isinstance(layer, LoraLayer):
                raise RuntimeError(
                    "Its weight is tied to another layer's, which merging in place would change "
                    "too. Call safeq.merge(model), which unties them."
                )
            merge_steps.require_bias(layer, pending)
            for name in pending:
                own = (p for key, p in layer.named_parameters() if name in key.split(".")[1:2])
                merge_steps.require_finite(name, (p for p in own if not p.is_meta))


adoption.register(LoraModel)
