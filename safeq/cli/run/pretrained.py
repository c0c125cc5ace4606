"""transformers' `from_pretrained` under `safeq run`: as `safeq.load` if it is quantized.

The program cannot be changed to follow a refusal's advice. So where `load` refuses what
transformers accepts, it gets transformers' result, patched, and a warning.

The rest of safeq is imported late, so that a program with dense models never imports bitsandbytes.
"""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

from accelerate.utils import DeepSpeedPlugin
from transformers import PreTrainedConfig
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils.hub import DownloadKwargs

from safeq.configs import (
    FP8,
    INT4,
    MXFP4,
    asks_for_dense,
    is_bitsandbytes,
    method_of,
    saved_quantization,
)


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
    if not _is_for_safeq(saved, given):
        return stock(**kwargs)
    if _uses_zero3():
        return patch_if_quantized(stock(**kwargs))  # which only says that it steps aside

    from safeq.loading import read

    try:
        return read(stock, _arguments(cls, name, kwargs, quantized=is_bitsandbytes(saved)))
    except ValueError as error:
        # Stock would take damaged state as it is, and 4-bit experts for ones to initialize anew.
        if type(error) is not ValueError or (saved and kwargs.get("ignore_mismatched_sizes")):
            raise
        _warn(f"transformers loads {name} by itself, and any experts stay dense.", error)
    return patch_if_quantized(stock(**kwargs))


def trains_as_published(name: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `from_pretrained` keeps the checkpoint's values, unless it is told otherwise."""
    return method_of(_saved(name, kwargs)) in (MXFP4, INT4) and not _uses_zero3()


def _is_for_safeq(saved: Any, given: Any) -> bool:
    """`safeq.load`'s own calls name another method."""
    if method_of(saved) in (MXFP4, INT4):
        return not asks_for_dense(given)
    # Like a 16-bit checkpoint, one in FP8 is quantized only if the program asks for that.
    return is_bitsandbytes(given if method_of(saved) == FP8 else saved or given)


def patch_if_quantized(result: Any) -> Any:
    """`result` is a model, or with `output_loading_info` a tuple that starts with one."""
    model = result[0] if isinstance(result, tuple) else result
    if not any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)):
        return result
    if _uses_zero3():
        warnings.warn(
            "safeq run: safeq does not support DeepSpeed ZeRO-3, so the model runs on stock "
            "bitsandbytes, and any experts stay dense. To run on safeq, use DDP or FSDP.",
            stacklevel=2,
        )
    else:
        from safeq.patching import patch

        patch(model)
    return result


def _uses_zero3() -> bool:
    """Whether a trainer's arguments, or `accelerate launch`, have asked for DeepSpeed ZeRO-3."""
    launched = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    return is_deepspeed_zero3_enabled() or (launched and DeepSpeedPlugin().hf_ds_config.is_zero3())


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
        return saved_quantization(config)
    if name is None or kwargs.get("gguf_file"):
        return None
    try:
        fields, _ = PreTrainedConfig.get_config_dict(config or _base(name, kwargs), **_hub(kwargs))
    except (OSError, ValueError):  # transformers is about to say so in its own words
        return None
    return saved_quantization(fields)


def _base(name: Any, kwargs: dict[str, Any]) -> Any:
    """An adapter's name stands for its base model, with that adapter on it."""
    return maybe_load_adapters(name, _hub(kwargs), **kwargs.get("adapter_kwargs") or {})[1]


def _hub(kwargs: dict[str, Any]) -> Any:
    return {key: kwargs[key] for key in DownloadKwargs.__annotations__ if key in kwargs}
