"""transformers' Hub kernels: as in stock, unless one would go around safeq or cannot be fetched."""

import warnings
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import KernelConfig

from safeq.errors import describe, let_interrupts_through

# These multiply by the `.weight` of Mamba's projections, so an adapter there would never train.
# Without them the mixer calls its layers, between the kernels for the convolution and the scan.
_WHOLE_MIXERS = {"mamba_inner_fn", "mamba_split_conv1d_scan_combined"}
_DEVICE_TYPES = ("cuda", "rocm", "xpu", "cpu")


def kernels_around(model: nn.Module, name: str) -> set[str]:
    """The names of the kernels that can replace the `forward` of a module, or of its parents."""
    steps = name.split(".")
    modules: Any = (model.get_submodule(".".join(steps[:end])) for end in range(len(steps) + 1))
    return {module.kernel_layer_name for module in modules if hasattr(module, "kernel_layer_name")}


def exclude_kernels(model: Any, experts: Collection[str]) -> None:
    """Keep kernels off quantized `experts`, whose packed bytes they would take for weights.

    transformers chooses again on each `train()` and `eval()`, and reads this config each time.
    """
    config = KernelConfig()
    config.store_registered_layer_names(model)
    names = _WHOLE_MIXERS & {*config.registered_layer_names.values()}
    if names := names.union(*(kernels_around(model, name) for name in experts)):
        # A kernel that has no repository for any mode leaves the module's own `forward`.
        config.kernel_mapping = {name: {kind: {} for kind in _DEVICE_TYPES} for name in names}
        model.kernel_config = config


def make_kernels_optional(model: Any) -> None:
    """`from_pretrained` ends by fetching the kernels, and offline would discard the model."""

    def set_use_kernels(*args: Any, **kwargs: Any) -> None:
        del model.set_use_kernels
        try:
            model.set_use_kernels(*args, **kwargs)
        except Exception as error:  # the Hub's errors share no base class with its transport's
            let_interrupts_through(error)
            model.reset_kernels()
            warnings.warn(
                "safeq: the model runs without transformers' Hub kernels, which did not load. "
                f"Pass use_kernels=False to skip them. The cause: {describe(error)}",
                stacklevel=2,
            )

    model.set_use_kernels = set_use_kernels
