"""`load`: transformers' `from_pretrained`, with the right things quantized."""

import functools
import os
from collections.abc import Callable
from typing import Any

from accelerate.utils import patch_environment
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from safeq.loading.quantizer import Int8Quantizer, Quantizer
from safeq.loading.readers import Stop
from safeq.loading.settings import prepare_arguments
from safeq.patching import patch
from safeq.private import NO_LOAD, require

__all__ = ["Int8Quantizer", "Quantizer", "load"]

Quantizer.__module__ = Int8Quantizer.__module__ = __name__  # what pickles name


def load(
    name: str | os.PathLike[str],
    *,
    model_class: Any = AutoModelForCausalLM,
    quantization_config: BitsAndBytesConfig | dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Load a transformers model quantized, experts included, and patch it.

    Without a `quantization_config` it takes the checkpoint's own, or else NF4 with double
    quantization. `kwargs` go to `model_class.from_pretrained`. A setting that cannot be honoured
    raises `ValueError` before any weight is read.
    """
    require(NO_LOAD)
    arguments = prepare_arguments(name, model_class, quantization_config, kwargs)
    return read(functools.partial(model_class.from_pretrained, name), arguments)


def read(from_pretrained: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Read the weights, with the `arguments` that `prepare_arguments` gave, and patch the model."""
    try:
        # transformers' threads would read all dense experts before the first is quantized.
        with patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"):
            result = from_pretrained(**arguments)
    except Stop as stop:
        raise stop.error from None
    patch(result[0] if isinstance(result, tuple) else result)  # with `output_loading_info`
    return result
