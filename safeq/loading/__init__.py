"""`load`: transformers' `from_pretrained`, with the right things quantized."""

import functools
import os
from collections.abc import Callable
from typing import Any

from accelerate.utils import patch_environment
from transformers import BitsAndBytesConfig

from safeq.loading.published import PublishedConfig
from safeq.loading.quantizer import Int8Quantizer, Quantizer
from safeq.loading.readers import Stop
from safeq.loading.settings import default_class, prepare_arguments
from safeq.options import take_options
from safeq.patching import patch

__all__ = ["Int8Quantizer", "PublishedConfig", "Quantizer", "load"]

for _public in (Int8Quantizer, PublishedConfig, Quantizer):
    _public.__module__ = __name__  # what pickles name


def load(
    name: str | os.PathLike[str],
    *,
    model_class: Any = None,
    quantization_config: BitsAndBytesConfig | dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Load a transformers model quantized, experts included, and patch it.

    Without a `quantization_config` it takes the checkpoint's own, or else NF4 with double
    quantization. MXFP4 and int4 weights stay as they are published, and FP8 ones are quantized as
    16-bit ones would be. Without a `model_class` it builds the causal language model, or the
    checkpoint's own class where there is none or that would drop the encoder. The options of
    `patch` go to `patch`, and other `kwargs` to `from_pretrained`. A setting that cannot be
    honoured raises `ValueError`, and a missing weight `CheckpointError`, before any weight is read.
    """
    options = take_options(kwargs)  # only those that are given, since `safeq run` sets defaults
    arguments = prepare_arguments(name, model_class, quantization_config, kwargs, complete=True)
    model_class = model_class or default_class(arguments["config"])
    return read(functools.partial(model_class.from_pretrained, name), arguments, **options)


def read(from_pretrained: Callable[..., Any], arguments: dict[str, Any], **options: Any) -> Any:
    """Read the weights, with the `arguments` that `prepare_arguments` gave, and patch the model."""
    try:
        # transformers' threads would read all dense experts before the first is quantized.
        with patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"):
            result = from_pretrained(**arguments)
    except Stop as stop:
        raise stop.error from None
    model = result[0] if isinstance(result, tuple) else result  # with `output_loading_info`
    patch(model, **options)
    return result
