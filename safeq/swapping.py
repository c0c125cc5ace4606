"""Putting safeq's classes on a model, now and whenever peft later wraps a patched layer.

The tuners' classes are here, and not in `safeq.nn`, since they merge and diagnose.
"""

import functools
import inspect
from typing import Any

import peft
import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn

from safeq.experts.lora import swap_wrapper
from safeq.merging import in_place
from safeq.merging.in_place import layers_of, without_merges
from safeq.merging.model import merge_model
from safeq.nn.dense import dequantize_copies
from safeq.nn.hooks import set_class
from safeq.nn.merged import MergeTarget, MergingLayer
from safeq.nn.swap import (
    STOCK,
    SWAP_IN,
    Mixin,
    base_of,
    install,
    mix_in,
    refuse_merge,
    register,
    stock_class,
)
from safeq.repairs import watching
from safeq.weights import LAYER_TYPES, holds_floats


def swap(module: nn.Module) -> None:
    """Only exact classes are swapped: a subclass may compute something else."""
    if type(module) in SWAP_IN:
        install()
        set_class(module, SWAP_IN[type(module)])
    elif (base := module._modules.get("base_layer")) is not None:
        _guard_merge(module, base)
    mix_in(module)


def restore(module: nn.Module) -> None:
    if isinstance(module, MergeTarget):
        vars(module).pop("overwritten", None)
    if type(module) in STOCK:
        set_class(module, STOCK[type(module)])
    elif isinstance(module, Mixin):
        set_class(module, stock_class(module))
    if vars(module).get("merge") is refuse_merge:
        del module.merge


def adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """The registration hook: `parent` is about to get `child`."""
    if torch.compiler.is_compiling() or child is None:
        return
    dequantize_copies(parent, name, child)
    if type(parent) in STOCK and name == "base_layer":
        swap(child)
    elif type(parent) in SWAP_IN or isinstance(parent, BaseTuner):
        if any(type(module) in STOCK or "_stacks" in vars(module) for module in child.modules()):
            swap(parent)
    elif isinstance(child, BaseTuner) and (type(child) in STOCK or isinstance(child, Mixin)):
        mix_in(parent)
    elif name == "base_layer" and type(child) in STOCK:
        _guard_merge(parent, child)
    if name == "base_layer":  # within peft's constructor, which then sizes the factors by the stack
        swap_wrapper(parent, child)


def _guard_merge(layer: Any, base: nn.Module) -> None:
    pefts = isinstance(layer, BaseTunerLayer) and type(layer).merge.__module__.startswith("peft.")
    if isinstance(layer, TrainableTokensLayer) and type(base) in STOCK | SWAP_IN:
        pefts = pefts and not holds_floats(base)  # a tied head that has stayed dense
    if pefts and (type(base) in STOCK or type(base) in SWAP_IN):
        vars(layer)["merge"] = refuse_merge


class LoraModel(peft.LoraModel):
    """peft's tuner on a patched model."""

    def inject_adapter(
        self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
    ) -> None:
        config: Any = self.peft_config[adapter_name]
        targets = config.target_modules  # peft spells "all-linear" out
        super().inject_adapter(model, adapter_name, *args, **kwargs)
        for layer in layers_of(model):  # no hook sees those around dense layers
            mix_in(layer)
        watching.adapter_added(self, adapter_name, targets)

    def merge_and_unload(
        self,
        progressbar: bool = False,
        safe_merge: bool = False,
        adapter_names: list[str] | None = None,
    ) -> nn.Module:
        """The same dense model as `safeq.merge`, which always checks as `safe_merge` does."""
        return merge_model(self, names=adapter_names, progressbar=progressbar)

    def merge_adapter(
        self, adapter_names: list[str] | None = None, safe_merge: bool = False
    ) -> None:
        in_place.merge(self, adapter_names, safe_merge)

    def unmerge_adapter(self) -> None:
        in_place.unmerge(self, layers_of(self.model))

    def delete_adapter(self, adapter_name: str) -> None:
        layers = [m for m in self.modules() if isinstance(m, LoraLayer)]
        if any(adapter_name in layer.merged_adapters for layer in layers):
            raise ValueError(
                f"Cannot delete the adapter {adapter_name!r} while it is merged. Unmerge it first, "
                "or call safeq.merge(model) for a dense model that includes it."
            )
        super().delete_adapter(adapter_name)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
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
        if any(layer.merge is refuse_merge for layer in layers_of(self)):
            refuse_merge()
        super().merge_adapter(*args, **kwargs)  # type: ignore[misc]

    def merge_and_unload(
        self,
        progressbar: bool = False,
        safe_merge: bool = False,
        adapter_names: list[str] | None = None,
    ) -> nn.Module:
        """The same dense model as `safeq.merge`, if any adapter is on a quantized layer."""
        if any(isinstance(base_of(layer), LAYER_TYPES) for layer in layers_of(self)):
            return merge_model(self, names=adapter_names, progressbar=progressbar)
        return super().merge_and_unload(progressbar, safe_merge, adapter_names)  # type: ignore[misc]


class SavesUnmerged(Mixin):
    """For `PeftModel` and its subclasses, whose adapter may be saved while it is merged.

    Beside the adapter, peft saves a targeted embedding and head, and biases that were trained. If
    those held the merged adapter, loading the file would apply it twice.
    """

    @staticmethod
    def applies_to(stock: type) -> bool:
        return issubclass(stock, PeftModel)

    @functools.wraps(PeftModel.save_pretrained)
    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("state_dict") is not None:
            kwargs["state_dict"] = without_merges(self, kwargs["state_dict"])
        super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        # Any other reader wants the merged weights, and peft has no hook that tells the two apart.
        frame: Any = inspect.currentframe()
        for_adapter = frame.f_back.f_code is get_peft_model_state_dict.__code__
        del frame  # or it would refer to itself, and keep the tensors until the next collection
        return without_merges(self, state) if for_adapter else state


register(LoraModel)
LoraModel.__module__ = "safeq.nn"  # what pickles name
MergingLayer.merge, MergingLayer.unmerge = in_place.merge_layer, in_place.unmerge_layer  # type: ignore[assignment]
MergeTarget.set_terms = in_place.set_terms  # type: ignore[assignment]
