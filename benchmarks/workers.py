"""A contender in a process of its own, where it can neither patch nor crash the others."""

import contextlib
import gc
import importlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders

ANSWER_SECONDS = 300.0
MOST_STARTS = 5
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class Failure(Exception):
    """Why a contender has no result: it raised, died or ran out of time."""


class Worker:
    """Runs the methods of `service(contender, device)`, a class named as "module:Class".

    It starts importing at once. A process that a case has broken is replaced, a few times.
    """

    def __init__(self, contender: str, service: str, device: torch.device) -> None:
        self._identity = contender, service, device
        self._starts, self._death = 0, ""
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        paths = os.pathsep.join(map(os.path.abspath, [str(Path(__file__).parents[1]), *sys.path]))
        backend = contenders.forced_backend(self._identity[0])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": paths, "SAFEQ_BACKEND": backend},
                start_new_session=True,
            )
        self._pipe.send(self._identity)
        self._starts += 1

    def call(self, method: str, *arguments: Any, timeout: float = ANSWER_SECONDS) -> Any:
        if self._pipe.closed:
            if self._starts == MOST_STARTS:
                raise Failure(f"not run, after: {self._death}")
            self._start()
        status, value = "broken", f"no answer in {timeout:.0f} s"
        try:
            self._pipe.send((method, arguments))
            if self._pipe.poll(timeout):
                status, value = self._pipe.recv()
        except (EOFError, OSError):
            value = f"its process ended with status {self._process.wait()}"
        if status == "done":
            return value
        if status == "broken":
            self.close()
            self._death = value
        raise Failure(value)

    def wait_for_imports(self) -> None:
        with contextlib.suppress(Failure):  # the first case meets it again, and records it
            self.call("__str__")

    def close(self) -> None:
        """End the process, and any compilers that it started."""
        if not self._pipe.closed:
            self._pipe.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _serve(pipe: Connection) -> None:
    contender, service, device = pipe.recv()
    if not contenders.is_ours(contender):
        warnings.simplefilter("ignore")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns in every int8 call
    instance = None
    while True:
        if instance is None:
            try:
                if contender.startswith(contenders.UNSLOTH):
                    contenders.unsloth()
                module, _, name = service.partition(":")
                instance = getattr(importlib.import_module(module), name)(contender, device)
            except Exception as error:
                pipe.recv()
                pipe.send(("failed", _describe(error)))
                continue
            gc.freeze()  # later collections need not walk the libraries' objects
        method, arguments = pipe.recv()
        try:
            pipe.send(("done", getattr(instance, method)(*arguments)))
        except Exception as error:
            pipe.send(("failed" if _gpu_still_works() else "broken", _describe(error)))


def _describe(error: Exception) -> str:
    """One line for the record. The whole traceback goes to stderr."""
    traceback.print_exception(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]} ({place})"


def _gpu_still_works() -> bool:
    """A kernel's fault ruins the CUDA context, and a failed capture the random generator."""
    try:
        if torch.cuda.is_initialized():
            torch.rand(1, device="cuda").item()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    with contextlib.suppress(EOFError):  # the parent is gone
        _serve(Connection(int(sys.argv[1])))
