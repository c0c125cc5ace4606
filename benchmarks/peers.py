"""The optional peers. Nothing here imports peft, which Unsloth must precede."""

import functools
import importlib
import importlib.util
import os
import tempfile
from types import ModuleType


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@functools.cache
def import_unsloth() -> ModuleType:
    """Import Unsloth at its fastest. It patches peft and bitsandbytes for the whole process."""
    os.environ["UNSLOTH_DECODE_CUDA_GRAPHS"] = "1"
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.environ["UNSLOTH_COMPILE_LOCATION"] = tempfile.mkdtemp(prefix="unsloth_compiled_")
    return importlib.import_module("unsloth")


def unsloth_kernels() -> ModuleType:
    import_unsloth()
    return importlib.import_module("unsloth.kernels")
