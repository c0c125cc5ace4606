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
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, peers

START_SECONDS, ANSWER_SECONDS = 300.0, 120.0
MOST_STARTS = 5


class Failure(Exception):
    """Why a contender has no result: it raised, died or ran out of time."""


class Worker:
    """Runs the methods of `service(contender, *arguments)`, a class named as "module:Class".

    It starts importing at once. With `log`, all that it prints goes to that file.
    """

    def __init__(
        self,
        contender: str,
        service: str,
        *arguments: Any,
        environment: Mapping[str, str] | None = None,
        log: Path | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.contender = contender
        self.death: str | None = None
        self._pipe, theirs = multiprocessing.Pipe()
        paths = os.pathsep.join(map(os.path.abspath, [str(Path(__file__).parents[1]), *sys.path]))
        backend = contenders.FORCED_BACKEND.get(contender, "")
        with theirs, open(log or os.devnull, "w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT if log else None,
                env={**os.environ, "PYTHONPATH": paths, "SAFEQ_BACKEND": backend}
                | dict(environment or {}),
                cwd=cwd,
                start_new_session=True,
            )
        self._pipe.send((contender, service, arguments))
        self._sent = time.monotonic()

    def send(self, method: str, *arguments: Any) -> None:
        self._sent = time.monotonic()
        with contextlib.suppress(OSError):  # `receive` reports a dead process
            self._pipe.send((method, arguments))

    def receive(self, timeout: float = ANSWER_SECONDS) -> Any:
        """The result of the method last sent, at most `timeout` seconds after it was sent."""
        if self.death is not None:
            raise Failure(f"not run, after: {self.death}")
        status, value = "broken", f"no answer in {timeout:.0f} s"
        try:
            if self._pipe.poll(max(self._sent + timeout - time.monotonic(), 0)):
                status, value = self._pipe.recv()
        except (EOFError, OSError):
            value = f"its process ended with status {self._process.wait()}"
        if status == "done":
            return value
        if status == "broken":
            self.close()
            self.death = value
        raise Failure(value)

    def call(self, method: str, *arguments: Any, timeout: float = ANSWER_SECONDS) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout)

    def close(self) -> None:
        """End the process, and any compilers that it started."""
        if self.death is None:
            self.death = "its process was closed"
            self._pipe.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class RestartingWorker:
    """Replaces a worker that a case has broken, a few times, so that the other cases run."""

    def __init__(self, start: Callable[[], Worker]) -> None:
        self._start = start
        self._worker, self._starts, self._ready = start(), 1, False

    def wait_until_ready(self) -> None:
        if self._ready and self._worker.death and self._starts < MOST_STARTS:
            self._worker, self._starts, self._ready = self._start(), self._starts + 1, False
        if not self._ready:
            self._worker.call("__str__", timeout=START_SECONDS)  # answered once it has imported
            self._ready = True

    def call(self, method: str, *arguments: Any) -> Any:
        self.wait_until_ready()
        return self._worker.call(method, *arguments)

    def close(self) -> None:
        self._starts = MOST_STARTS
        self._worker.close()


def _serve(pipe: Connection) -> None:
    contender, service, arguments = pipe.recv()
    if not contenders.is_ours(contender):
        warnings.simplefilter("ignore")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns in every int8 call
    try:
        if contender == contenders.UNSLOTH:
            peers.import_unsloth()  # before peft and transformers, which it patches
        module, _, name = service.partition(":")
        instance = getattr(importlib.import_module(module), name)(contender, *arguments)
    except Exception as error:
        pipe.recv()
        pipe.send(("broken", _describe(error)))
        return
    gc.freeze()  # later collections need not walk the libraries' objects
    while True:
        method, arguments = pipe.recv()
        start = time.monotonic()
        try:
            pipe.send(("done", getattr(instance, method)(*arguments)))
        except Exception as error:
            pipe.send(("failed" if _gpu_still_works() else "broken", _describe(error)))
        print(f"{method}{arguments}: {time.monotonic() - start:.1f} s", flush=True)


def _describe(error: Exception) -> str:
    """One line for the record. The whole traceback goes to the log."""
    traceback.print_exception(error, file=sys.stdout)
    sys.stdout.flush()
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
