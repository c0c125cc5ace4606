"""Float weights that stay dense inside a bitsandbytes layer.

transformers leaves them there when its skip list misses a tied or a newly initialized head.
Quantizing one would ruin the embedding that shares it, or freeze the head at random values.
"""

import copy
from collections import defaultdict
from typing import Any

import bitsandbytes as bnb
import torch
from torch import nn

from safeq.weights.live import LAYER_TYPES, has_fp16_weights, is_writable, keeps_floats

_STATE = ("quant_state", "bnb_quantized", "module", "CB", "SCB")  # on bitsandbytes' parameters
_WRAPPED = (".base_layer", ".original_module")  # what peft adds to a layer's name


def sharers(model: nn.Module) -> dict[nn.Module, dict[str, nn.Module]]:
    """For each module whose `weight` other modules hold too: those modules, by name."""
    holders = defaultdict(list)
    for name, module in model.named_modules():
        for role, parameter in module._parameters.items():
            if parameter is not None:
                holders[_memory(parameter)].append((role, name, module))
    return {
        module: others
        for group in holders.values()
        for role, _, module in group
        if role == "weight" and (others := {n: m for _, n, m in group if m is not module})
    }


def _memory(parameter: torch.Tensor) -> Any:
    address = parameter.data_ptr()  # 0 on the meta device, and for shards
    return (parameter.device, address) if address else id(parameter)


def keep_dense(layer: Any, decoded: torch.Tensor | None = None) -> None:
    """Make the weight an ordinary parameter, which no move to a device quantizes.

    It keeps its identity and its floats, unless `decoded` ones are given for quantized data.
    """
    if has_fp16_weights(layer) or not is_writable(layer):
        return
    settings = vars(layer.weight)
    if decoded is not None:
        layer._parameters["weight"] = nn.Parameter(decoded, requires_grad=False)
    elif isinstance(layer.weight, bnb.nn.Params4bit | bnb.nn.Int8Params):
        layer.weight.__class__ = nn.Parameter
        for name in _STATE:
            settings.pop(name, None)
    if isinstance(layer, bnb.nn.Linear8bitLt):
        layer.state.reset_grads()
        return
    layer.quant_state = None
    # peft reads these two when it wraps a 4-bit layer.
    layer.weight.quant_type = settings.get("quant_type", "nf4")
    layer.weight.compress_statistics = settings.get("compress_statistics", False)


def record_dense_layers(model: nn.Module) -> None:
    """Put dense layers on the config's skip list, so that a saved model loads and runs in stock."""
    for module in model.modules():
        config = vars(module).get("config")
        settings = getattr(config, "quantization_config", None)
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
        skipped = settings.llm_int8_skip_modules
        if skipped is None:  # a list replaces transformers' own choice, so it must repeat it
            skipped = [n for n, m in layers.items() if not isinstance(m, LAYER_TYPES)]
        config.quantization_config = settings = copy.copy(settings)  # it may be the user's object
        settings.llm_int8_skip_modules = list(dict.fromkeys(map(saved_name, [*skipped, *kept])))


def saved_name(name: str) -> str:
    """A layer's name in the model before peft wrapped it."""
    for part in _WRAPPED:
        name = name.replace(part, "")
    return name


def _is_adapters(name: str, model: nn.Module) -> bool:
    """Whether the layer is one that peft added, which it keeps in a dict by adapter name."""
    container = name.rpartition(".")[0]
    owner, _, role = container.rpartition(".")
    return role in getattr(type(model.get_submodule(owner)), "adapter_layer_names", ())


def _stays_dense(layer: Any) -> bool:
    return keeps_floats(layer) and not has_fp16_weights(layer)
