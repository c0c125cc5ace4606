"""`load`: transformers' `from_pretrained`, with the right things quantized."""

import os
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
    try:
        # transformers' threads would read all dense experts before the first is quantized.
        with patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"):
            result = model_class.from_pretrained(name, **arguments)
    except Stop as stop:
        raise stop.error from None
    patch(result[0] if isinstance(result, tuple) else result)  # with `output_loading_info`
    return result
