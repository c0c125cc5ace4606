"""`safeq run`: an unchanged program, whose bitsandbytes models load onto safeq.

`launch` becomes the program, so that its exit code, signals and terminal are its own. It puts
`startup/` on the PYTHONPATH. In every Python process from there on, `startup/sitecustomize.py`
waits for a library's import, and then calls `hooks`.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

_STARTUP = str(Path(__file__).with_name("startup"))
_OPTIONS = "SAFEQ_RUN_OPTIONS"


def launch(name: str, arguments: list[str], *, module: bool, options: dict[str, Any]) -> int:
    """Run a script, a module or a command, with `options` for `patch`. Only Windows returns."""
    command = [*([*_python(), "-m", name] if module else _command(name)), *arguments]
    variables = _environment(options)
    if sys.platform == "win32":  # its exec starts another process, and exits at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the console sends it to both
        return subprocess.call(command, env=variables)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, variables)
    except OSError as error:
        raise OSError(f"cannot start {command[0]}: {error.strerror}.") from None


def patch_options() -> dict[str, Any]:
    """The flags that were given, as `patch`'s keyword arguments."""
    return json.loads(os.environ.get(_OPTIONS, "{}"))


def _environment(options: dict[str, Any]) -> dict[str, str]:
    """The program's environment. Inside another `safeq run`, it adds to that one's options."""
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(path for path in paths if path != _STARTUP)]),
        _OPTIONS: json.dumps(patch_options() | options),
    }


def _command(name: str) -> list[str]:
    """A Python script here comes first, as for `python`, and then a command, as for a shell."""
    if name == "-" or os.path.isfile(os.path.join(name, "__main__.py")):
        return [*_python(), name]
    if not (name.endswith(".py") and os.path.isfile(name)):
        folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
        if found := shutil.which(name, path=os.pathsep.join(folders)):
            return [found]
    if os.path.isfile(name):
        return [*_python(), name]
    raise FileNotFoundError(
        f"{name!r} is neither a script nor a command on PATH. For a module, use -m."
    )


def _python() -> list[str]:
    """torchrun starts `python -u -m safeq run`, so that the program's logs appear at once."""
    return [sys.executable, *(["-u"] if getattr(sys.stdout, "write_through", False) else [])]
