"""What `safeq run` hands down to every process of the program, in environment variables."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

_STARTUP = str(Path(__file__).with_name("startup"))
_OPTIONS, _MARKER = "SAFEQ_RUN_OPTIONS", "SAFEQ_RUN_MARKER"


def for_program(options: dict[str, Any]) -> dict[str, str]:
    """The program's environment. Inside another `safeq run`, it adds to that one's options."""
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(path for path in paths if path != _STARTUP)]),
        _OPTIONS: json.dumps(patch_options() | options),
        _MARKER: os.environ.get(_MARKER) or _new_marker(),
    }


def patch_options() -> dict[str, Any]:
    """The flags that were given, as `patch`'s keyword arguments."""
    return json.loads(os.environ.get(_OPTIONS, "{}"))


def mark_used() -> None:
    """Tell the first process that a quantized model has been loaded."""
    path, _, target = os.environ.get(_MARKER, "").partition(" ")
    with suppress(OSError):  # that process has ended
        if os.readlink(path) == target:  # on another machine, the path is someone else's file
            Path(path).write_text("used")


def _new_marker() -> str:
    """A file without a name, which goes with this process however that ends.

    Launchers close their children's descriptors, so these reach it through Linux's /proc.
    """
    if not os.path.isdir(folder := f"/proc/{os.getpid()}/fd"):
        return ""
    descriptor, name = tempfile.mkstemp(prefix="safeq-run-")
    os.unlink(name)
    os.set_inheritable(descriptor, True)
    path = f"{folder}/{descriptor}"
    return f"{path} {os.readlink(path)}"
