"""What `safeq run` changes in a library, each as soon as the program has imported it.

That library is still being imported, so the rest of safeq waits until a model loads.
"""

import functools
from collections.abc import Callable
from typing import Any

from safeq.cli.run import patch_options


def load_transformers_models(modeling_utils: Any) -> None:
    """Auto classes, pipelines, peft and trainers all end in this one method."""

    def load(stock: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
        from safeq.cli.run.pretrained import from_pretrained

        return from_pretrained(stock, cls, *args, **kwargs)

    _wrap(modeling_utils.PreTrainedModel, "from_pretrained", load)


def keep_trls_models_quantized(utils: Any) -> None:
    """Given a model's name and no `quantization_config`, TRL asks for MXFP4 to be dequantized."""
    stock = getattr(utils, "create_model_from_path", None)
    if stock is None:
        return

    @functools.wraps(stock)
    def create(model_id: str, *args: Any, **kwargs: Any) -> Any:
        from safeq.cli.run.pretrained import trains_as_published

        if trains_as_published(model_id, kwargs):
            kwargs.setdefault("quantization_config", None)
        return stock(model_id, *args, **kwargs)

    utils.create_model_from_path = create


def patch_diffusers_models(modeling_utils: Any) -> None:
    _wrap(modeling_utils.ModelMixin, "from_pretrained", _load_and_patch)


def patch_single_files(single_file_model: Any) -> None:
    _wrap(single_file_model.FromOriginalModelMixin, "from_single_file", _load_and_patch)


def patch_with_flags(patching: Any) -> None:
    """The flags become the defaults of `patch`, or the program's own call would undo them."""
    plain, flags = patching.patch, patch_options()

    @functools.wraps(plain)
    def patch(model: Any, **options: Any) -> Any:
        from safeq.cli.run import reports

        report = plain(model, **flags | options)
        if report.routes:
            # With `memory` the first step only measures, and no activations are saved yet.
            reports.print_later(model, report, steps=2 if "memory" in flags else 1)
        return report

    patching.patch = patch


def _load_and_patch(stock: Callable[..., Any], _: type, /, *args: Any, **kwargs: Any) -> Any:
    from safeq.cli.run.pretrained import patch_if_quantized

    return patch_if_quantized(stock(*args, **kwargs))


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    """Send a class method's calls to `around(the stock method, cls, ...)`."""
    stock = vars(owner)[name].__func__

    @functools.wraps(stock)
    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(stock, cls), cls, *args, **kwargs)

    setattr(owner, name, classmethod(method))
