"""Whose code safeq knows well enough to run it in another way than it was written for."""

import re

# Models are made of these.
MODEL_LIBRARIES = frozenset(
    {"torch", "transformers", "peft", "bitsandbytes", "accelerate", "liger_kernel", "safeq"}
)
_HUB_KERNEL = re.compile(r"[\\/]build[\\/]torch[\w-]+[\\/]")


def defining_module(function: object) -> str:
    """The name of the module that holds its code, or "". A decorator copies `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_hub_kernel(file: str | None) -> bool:
    """The `kernels` package imports them under made-up names, so only the path tells."""
    return bool(_HUB_KERNEL.search(file or ""))
