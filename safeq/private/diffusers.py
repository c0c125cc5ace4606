"""diffusers' private names. It may not be installed, so each is looked for on the model."""

from collections.abc import Collection
from typing import Any

from torch import nn

LOADED_DTYPE = "_pre_quantization_dtype"  # in a config; without it, the parameters tell
# A class that reads its layers' weights.
ACE_STEP_QUANTIZER = "_AceStepResidualFSQ"

IN_PLACE = ()


def has_hook(module: nn.Module) -> bool:
    """Without this name, a hooked layer counts as one with a forward of its own."""
    return "_diffusers_hook" in vars(module)


def drop_from_config(model: Any, keys: Collection[str]) -> None:
    """The config is frozen, and its public methods only add to it."""
    state = vars(model)
    if (config := state.get("_internal_dict")) is not None:
        state["_internal_dict"] = type(config)({k: v for k, v in config.items() if k not in keys})
    config = getattr(model, "config", None)
    from_diffusers = any(cls.__module__.startswith("diffusers.") for cls in type(model).mro())
    if from_diffusers and any(key in (config or ()) for key in keys):
        raise RuntimeError(
            "The saved config would still ask for quantization, since the installed diffusers no "
            "longer has _internal_dict. Upgrade safeq, or go back to an earlier diffusers."
        )
