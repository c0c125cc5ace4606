"""Becoming the program, so that its exit code, signals and terminal are its own."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from typing import Any

from safeq.running import environment


def launch(name: str, arguments: list[str], *, module: bool, options: dict[str, Any]) -> int:
    """Run a script, a module or a command, with `options` for `patch`. Only Windows returns."""
    command = [*([*_python(), "-m", name] if module else _command(name)), *arguments]
    variables = environment.for_program(options)
    if sys.platform == "win32":  # its exec starts another process, and exits at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the console sends it to both
        return subprocess.call(command, env=variables)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, variables)
    except OSError as error:
        raise OSError(f"cannot start {command[0]}: {error.strerror}.") from None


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
