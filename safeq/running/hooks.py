"""What `safeq run` changes in a library, each as soon as the program has imported it.

That library is still being imported, so the rest of safeq waits until a model loads.
"""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

from safeq.running import environment


def load_transformers_models(modeling_utils: Any) -> None:
    """Auto classes, pipelines, peft and trainers all end in this one method."""

    def load(stock: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
        from safeq.running.pretrained import from_pretrained

        return from_pretrained(stock, cls, *args, **kwargs)

    _wrap(modeling_utils.PreTrainedModel, "from_pretrained", load)


def patch_diffusers_models(modeling_utils: Any) -> None:
    _wrap(modeling_utils.ModelMixin, "from_pretrained", _load_and_patch)


def patch_single_files(single_file_model: Any) -> None:
    _wrap(single_file_model.FromOriginalModelMixin, "from_single_file", _load_and_patch)


def patch_with_flags(patching: Any) -> None:
    """The flags become the defaults of `patch`, or the program's own call would undo them."""
    plain, flags = patching.patch, environment.patch_options()

    @functools.wraps(plain)
    def patch(model: Any, **options: Any) -> Any:
        from safeq.running import reports

        report = plain(model, **flags | options)
        if report.routes:
            environment.mark_used()
            reports.print_later(model, report)
        return report

    patching.patch = patch


def patch_if_quantized(result: Any) -> Any:
    """`result` is a model, or with `output_loading_info` a tuple that starts with one."""
    model = result[0] if isinstance(result, tuple) else result
    if not any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)):
        return result
    if uses_zero3():
        environment.mark_used()
        warnings.warn(
            "safeq run: safeq does not support DeepSpeed ZeRO-3, so the model runs on stock "
            "bitsandbytes, and any experts stay dense. To run on safeq, use DDP or FSDP.",
            stacklevel=2,
        )
    else:
        from safeq.patching import patch

        patch(model)
    return result


def uses_zero3() -> bool:
    """Whether a trainer's arguments, or `accelerate launch`, have asked for DeepSpeed ZeRO-3."""
    from accelerate.utils import DeepSpeedPlugin
    from transformers.integrations import is_deepspeed_zero3_enabled

    launched = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    return is_deepspeed_zero3_enabled() or (launched and DeepSpeedPlugin().hf_ds_config.is_zero3())


def _load_and_patch(stock: Callable[..., Any], _: type, /, *args: Any, **kwargs: Any) -> Any:
    return patch_if_quantized(stock(*args, **kwargs))


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    """Send a class method's calls to `around(the stock method, cls, ...)`."""
    stock = vars(owner)[name].__func__

    @functools.wraps(stock)
    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(stock, cls), cls, *args, **kwargs)

    setattr(owner, name, classmethod(method))
