"""transformers' `from_pretrained` under `safeq run`: as `safeq.load` if it is bitsandbytes'.

The program cannot be changed to follow a refusal's advice. So where `load` refuses what
transformers accepts, it gets transformers' result, patched, and a warning.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils.hub import DownloadKwargs

from safeq.private import NO_LOAD, require
from safeq.running.hooks import patch_if_quantized, uses_zero3

_TEXT_PARTS = ("decoder", "generator", "text_config")  # where `get_text_config` looks


def from_pretrained(
    stock: Callable[..., Any],
    cls: Any,
    /,
    pretrained_model_name_or_path: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`stock` is transformers' own method of `cls`."""
    name = pretrained_model_name_or_path
    stock = functools.partial(stock, name, *args)
    given, saved = kwargs.get("quantization_config"), _saved(name, kwargs)
    if not _is_bitsandbytes(saved or given):
        return stock(**kwargs)
    if uses_zero3():
        return patch_if_quantized(stock(**kwargs))  # which only says that it steps aside

    from safeq.loading import read

    require(NO_LOAD)
    try:
        return read(stock, _arguments(cls, name, kwargs, quantized=bool(saved)))
    except ValueError as error:
        # Stock would take damaged state as it is, and 4-bit experts for ones to initialize anew.
        if type(error) is not ValueError or (saved and kwargs.get("ignore_mismatched_sizes")):
            raise
        _warn(f"transformers loads {name} by itself, and any experts stay dense.", error)
    return patch_if_quantized(stock(**kwargs))


def _arguments(cls: Any, name: Any, kwargs: dict[str, Any], quantized: bool) -> dict[str, Any]:
    from safeq.loading.settings import prepare_arguments

    rest = dict(kwargs)
    given = rest.pop("quantization_config", None)
    source = name if rest.get("config") else _base(name, rest)
    prepare = functools.partial(
        prepare_arguments, source, cls, kwargs=rest, adapters=True, complete=True
    )
    try:
        return prepare(given)
    except ValueError as error:
        if not (given and quantized):
            raise
        arguments = prepare(None)
        _warn("as in transformers, the checkpoint's own quantization is used.", error)
        return arguments


def _warn(outcome: str, refusal: ValueError) -> None:
    warnings.warn(f"safeq run: {outcome} safeq.load would refuse: {refusal}", stacklevel=2)


def _saved(name: Any, kwargs: dict[str, Any]) -> Any:
    """The checkpoint's quantization config, which may be that of its text model."""
    config = kwargs.get("config")
    if isinstance(config, PreTrainedConfig):
        parts = [vars(config), vars(config.get_text_config(decoder=True))]
    elif name is None or kwargs.get("gguf_file"):
        return None
    else:
        try:
            source = config or _base(name, kwargs)
            fields, _ = PreTrainedConfig.get_config_dict(source, **_hub(kwargs))
        except (OSError, ValueError):  # transformers is about to say so in its own words
            return None
        parts = [fields, *(fields[key] for key in _TEXT_PARTS if isinstance(fields.get(key), dict))]
    return next(filter(None, (part.get("quantization_config") for part in parts)), None)


def _base(name: Any, kwargs: dict[str, Any]) -> Any:
    """An adapter's name stands for its base model, with that adapter on it."""
    return maybe_load_adapters(name, _hub(kwargs), **kwargs.get("adapter_kwargs") or {})[1]


def _hub(kwargs: dict[str, Any]) -> Any:
    return {key: kwargs[key] for key in DownloadKwargs.__annotations__ if key in kwargs}


def _is_bitsandbytes(config: Any) -> bool:
    """`safeq.load`'s own calls name another method, and so pass through."""
    fields = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    if "quant_method" in fields:
        return fields["quant_method"] == "bitsandbytes"
    return bool(fields.get("load_in_4bit") or fields.get("load_in_8bit"))  # as first saved
