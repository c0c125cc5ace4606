"""What a model's config says: how it is quantized, and whether its sizes are plausible.

It imports no library, since `safeq run` asks it about every model that a program loads.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from safeq.errors import CheckpointError

MXFP4, INT4, FP8 = "mxfp4", "compressed-tensors", "fp8"  # the methods that models are published in
MOST_LABELS = 100_000  # transformers makes up a name for each
MOST_LAYERS = 1_000
# Some models share one layer's weights. Up to here, a real shortfall is reported tensor by tensor.
_MOST_UNSAVED_LAYERS = 128
_COUNTS_LAYERS = re.compile(r"(\w+_)?(?<!window_)layers|(n|num)_(layer|blocks)|(\w+_)?depths?")
_TEXT_PARTS = ("text_config", "decoder", "generator")  # where `get_text_config` looks


def saved_quantization(config: Any) -> Any:
    """The quantization config in a `PreTrainedConfig` or in config.json's content, or else {}."""
    found = (part.get("quantization_config") for part in _parts(config))
    if isinstance(config, dict):
        found = (value for value in found if isinstance(value, dict))
    return next(filter(None, found), {})


def remove_quantization(config: Any) -> None:
    for part in _parts(config):
        part.pop("quantization_config", None)


def is_bitsandbytes(quantization: Any) -> bool:
    """Of a quantization config or its dict. The earliest checkpoints name no method."""
    fields = _fields(quantization)
    flagged = fields.get("load_in_4bit") or fields.get("load_in_8bit")
    return bool(flagged) or fields.get("quant_method") == "bitsandbytes"


def method_of(quantization: Any) -> str:
    """The method that a quantization config or its dict names, or else ""."""
    method = _fields(quantization).get("quant_method") or ""
    return str(getattr(method, "value", method))


def asks_for_dense(quantization: Any) -> bool:
    """Whether it has transformers dequantize the checkpoint while loading it."""
    fields = _fields(quantization)
    return bool(fields.get("dequantize")) or fields.get("run_compressed") is False


def _fields(quantization: Any) -> dict[str, Any]:
    return quantization if isinstance(quantization, dict) else getattr(quantization, "__dict__", {})


def _parts(config: Any) -> list[dict[str, Any]]:
    """A composite model may keep its quantization config with its language model."""
    if isinstance(config, dict):
        return [config, *(config[key] for key in _TEXT_PARTS if isinstance(config.get(key), dict))]
    return [vars(config), vars(config.get_text_config(decoder=True))]


def refuse_oversized(
    config: Mapping[str, Any], where: object, keys: Iterable[str] | None = None
) -> None:
    """Refuse a model that would take minutes to build, even without values.

    `config` is the content of config.json, before transformers parses it. `keys` are those of the
    saved tensors, if they are known. They then set the limit on layers.
    """
    most, reason = MOST_LAYERS, f"the limit is {MOST_LAYERS:,}"
    if keys is not None:
        numbers = (re.search(r"(?:^|\.)(\d{1,9})\.", key) for key in keys)
        saved = len({match[1] for match in numbers if match})
        most, reason = max(saved, _MOST_UNSAVED_LAYERS), f"the weights hold {saved} layers"
    for name, size in _sizes(config):
        if name == "num_labels" and size > MOST_LABELS:
            problem = f"the limit is {MOST_LABELS:,}, unless id2label lists them instead"
        elif _COUNTS_LAYERS.fullmatch(name) and size > most:
            problem = reason
        else:
            continue
        raise CheckpointError(
            f"{name} in the config of {where} is {size:,}, but {problem}. "
            "Restore the config.json that was saved with the weights."
        )


def _sizes(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _sizes(value) if name != "label2id" else ()
        elif isinstance(value, int):
            yield str(name), value
        elif name == "depths" and isinstance(value, list):  # the layers of each stage
            yield from ((name, size) for size in value if isinstance(size, int))
