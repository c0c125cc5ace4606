"""Keeping a config's `llm_int8_skip_modules` true to the layers that stay dense."""

import copy
import re
from typing import Any

from torch import nn
from transformers.quantizers.quantizers_utils import should_convert_module

from safeq.weights.live import LAYER_TYPES, has_fp16_weights, keeps_floats

_WRAPPED = (".base_layer", ".original_module")  # what peft adds to a layer's name


def record_dense_layers(model: nn.Module) -> None:
    """Put dense layers on the config's skip list, so that a saved model loads and runs in stock."""
    for module in model.modules():
        config: Any = vars(module).get("config")
        settings: Any = getattr(config, "quantization_config", None)
        if "hf_quantizer" not in vars(module) or not hasattr(settings, "llm_int8_skip_modules"):
            continue
        layers = {
            name: layer
            for name, layer in module.named_modules()
            if isinstance(layer, nn.Linear) and not _is_adapters(name, module)
        }
        kept = [n for n, m in layers.items() if isinstance(m, LAYER_TYPES) and _stays_dense(m)]
        if not kept:
            continue
        plain = [name for name, layer in layers.items() if not isinstance(layer, LAYER_TYPES)]
        packed = [saved_name(name) for name in layers.keys() - {*kept, *plain}]
        skipped = settings.llm_int8_skip_modules
        if skipped is None:  # a list replaces transformers' own choice, so it must repeat it
            skipped, kept = [], plain + kept
        added = [skipping_only(saved_name(name), packed) for name in kept]
        config.quantization_config = settings = copy.copy(settings)  # it may be the user's object
        settings.llm_int8_skip_modules = list(dict.fromkeys([*skipped, *added]))


def skipping_only(name: str, others: list[str]) -> str:
    """An entry for the skip list, where "classifier" would match "pre_classifier" too."""
    alone = all(should_convert_module(other, [name]) for other in others)
    return name if alone else f"{re.escape(name)}$"


def saved_name(name: str) -> str:
    """A layer's name in the model before peft wrapped it."""
    for part in _WRAPPED:
        name = name.replace(part, "")
    return name


def _is_adapters(name: str, model: nn.Module) -> bool:
    """Whether the layer is one that peft added, which it keeps in a dict by adapter name."""
    if ".modules_to_save." in name:
        return True
    container = name.rpartition(".")[0]
    owner, _, role = container.rpartition(".")
    return role in getattr(type(model.get_submodule(owner)), "adapter_layer_names", ())


def _stays_dense(layer: Any) -> bool:
    return keeps_floats(layer) and not has_fp16_weights(layer)
