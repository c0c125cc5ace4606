"""A contender in a process of its own, where it can neither patch nor crash the others."""

import gc
import importlib
import logging
import multiprocessing
import os
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks import contenders, peers

START_SECONDS, ANSWER_SECONDS = 300, 120
MOST_STARTS = 5


class Failure(Exception):
    """Why a contender has no result."""


class Worker:
    """Runs the methods of `service(contender, device)`, a class named as "module:Class"."""

    def __init__(
        self, contender: str, device: torch.device, service: str = "benchmarks.bench:Bench"
    ) -> None:
        self._arguments = contender, device, service
        self._starts = 0
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
        self._process.start()
        theirs.close()
        self._starts += 1
        self._ready = False
        self._given_up = ""

    def call(self, method: str, *arguments: Any) -> Any:
        self.wait_until_ready()
        return self._reply((method, arguments))

    def wait_until_ready(self) -> None:
        if self._given_up:
            raise Failure(self._given_up)
        if self._pipe.closed:
            self._start()
        if not self._ready:
            self._reply()
            self._ready = True

    def _reply(self, request: tuple[str, tuple[Any, ...]] | None = None) -> Any:
        try:
            if request is not None:
                self._pipe.send(request)
            answered = self._pipe.poll(ANSWER_SECONDS if self._ready else START_SECONDS)
            status, value = self._pipe.recv() if answered else ("broken", "no answer in time")
        except (EOFError, OSError):
            self._process.join()
            status, value = "broken", f"its process died with exit code {self._process.exitcode}"
        if status == "done":
            return value
        if status == "broken":
            self.close()
            if not self._ready or self._starts == MOST_STARTS:
                self._given_up = f"given up: {value}"
        raise Failure(value)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, contender: str, device: torch.device, service: str) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # banners
    os.environ.pop("SAFEQ_BACKEND", None)
    if contender in contenders.FORCED_BACKEND:
        os.environ["SAFEQ_BACKEND"] = contenders.FORCED_BACKEND[contender]
    if not contenders.is_ours(contender):
        warnings.simplefilter("ignore")  # bitsandbytes warns in every int8 call
        logging.disable(logging.WARNING)
    try:
        if contender == contenders.UNSLOTH:
            peers.import_unsloth()
        module, _, name = service.partition(":")
        instance = getattr(importlib.import_module(module), name)(contender, device)
    except Exception as error:
        pipe.send(("broken", _describe(error)))
        return
    gc.freeze()  # later collections need not walk the libraries' objects
    pipe.send(("done", None))
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(("done", getattr(instance, method)(*arguments)))
        except Exception as error:
            pipe.send(("failed" if _still_works(device) else "broken", _describe(error)))


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]} ({place})"


def _still_works(device: torch.device) -> bool:
    """A kernel's fault ruins the CUDA context, and a failed capture the random generator."""
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True
