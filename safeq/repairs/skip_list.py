"""Keeping a config's `llm_int8_skip_modules` true to the layers that stay dense."""

import copy
import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from safeq.diagnosis.adapters import saved_name
from safeq.private.transformers import kept_in_float32
from safeq.weights import LAYER_TYPES, keeps_floats
from safeq.weights.bnb.layers import has_fp16_weights


def record_dense_layers(model: nn.Module, always: bool = False) -> None:
    """Put dense layers on the config's skip list, so that a saved model loads and runs in stock.

    Unless `always`, that is done only if a layer of bitsandbytes' class is among them.
    """
    for module in model.modules():
        config: Any = vars(module).get("config")
        settings: Any = getattr(config, "quantization_config", None)
        if "hf_quantizer" not in vars(module) or not hasattr(settings, "llm_int8_skip_modules"):
            continue
        layers = {
            saved_name(name): layer
            for name, layer in module.named_modules()
            if _is_convertible(layer) and not _is_adapters(name, module)
        }
        ours = {name: layer for name, layer in layers.items() if isinstance(layer, LAYER_TYPES)}
        packed = [name for name, layer in ours.items() if not _stays_dense(layer)]
        if not always and len(packed) == len(ours):
            continue
        dense, listed = sorted(layers.keys() - {*packed}), settings.llm_int8_skip_modules
        if listed is None and always and _skips_only(usual_skips(module), dense, packed):
            continue
        config.quantization_config = settings = copy.copy(settings)  # it may be the user's object
        settings.llm_int8_skip_modules = skips_for(dense, packed, listed)


def skips_for(dense: list[str], packed: list[str], listed: list[str] | None = None) -> list[str]:
    """A skip list for these layers, with the entries of an earlier one that are still true.

    A list replaces transformers' own choice, so it names the head too.
    """
    kept = [entry for entry in listed or () if _skips_only([entry], [], packed)]
    return kept + [skipping_only(n, packed) for n in dense if should_convert_module(n, kept)]


def usual_skips(model: Any) -> list[str]:
    """What transformers leaves dense if the config has no list."""
    return HfQuantizer.get_modules_to_not_convert(model, None, kept_in_float32(model))


def _skips_only(skips: list[str], dense: list[str], packed: list[str]) -> bool:
    return all(should_convert_module(n, skips) for n in packed) and not any(
        should_convert_module(n, skips) for n in dense
    )


def _is_convertible(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or isinstance(layer, (Conv1D, *LAYER_TYPES))


def skipping_only(name: str, others: list[str]) -> str:
    """An entry for the skip list, where "classifier" would match "pre_classifier" too."""
    alone = all(should_convert_module(other, [name]) for other in others)
    return name if alone else f"{re.escape(name)}$"


def _is_adapters(name: str, model: nn.Module) -> bool:
    """Whether the layer is one that peft added, which it keeps in a dict by adapter name."""
    if ".modules_to_save." in name:
        return True
    container = name.rpartition(".")[0]
    owner, _, role = container.rpartition(".")
    return role in getattr(type(model.get_submodule(owner)), "adapter_layer_names", ())


def _stays_dense(layer: Any) -> bool:
    return keeps_floats(layer) and not has_fp16_weights(layer)
