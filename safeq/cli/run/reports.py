"""Printing each model's report once, when the program has finished setting the model up.

That is after an optimizer's step, or else at exit. A hook on the model would know sooner, but it
would take layers off their fused path, keep graphs from replaying, and end up in copies.
"""

import atexit
import functools
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from safeq.report import Finding, Report
from safeq.weights import layers_and_stacks


@dataclass(eq=False)
class _Entry:
    name: str
    layers: weakref.WeakSet[Any]  # they tell a model again under peft's wrapper
    report: Report
    earlier_repairs: list[Finding]
    steps_left: int

    def text(self) -> str:
        findings = [*self.earlier_repairs, *self.report.findings]
        report = Report(findings, self.report.routes, [lambda: self.report.notes])
        return f"safeq run: {self.name}\n{report}\n\n{self.report.tip}".rstrip()


_waiting: list[_Entry] = []
_reported: weakref.WeakSet[Any] = weakref.WeakSet()
_printed: set[str] = set()  # a sweep loads the same model again and again


def print_later(model: nn.Module, report: Report, steps: int) -> None:
    """After `steps` of an optimizer. A later report of the same layers replaces this one."""
    layers = weakref.WeakSet(layer for _, layer in layers_and_stacks(model))
    if not _is_main_rank() or layers <= _reported:
        return
    _install()
    repairs = []
    for entry in [entry for entry in _waiting if entry.layers and entry.layers <= layers]:
        _waiting.remove(entry)
        repairs += entry.earlier_repairs
        repairs += [finding for finding in entry.report.findings if finding.severity == "repaired"]
    name = getattr(model, "name_or_path", None) or type(model).__name__
    _waiting.append(_Entry(str(name), layers, report, repairs, steps))


def _print(entry: _Entry) -> None:
    _waiting.remove(entry)
    _reported.update(entry.layers)
    if _is_main_rank() and (text := entry.text()) not in _printed:
        _printed.add(text)
        print(f"\n{text}", file=sys.stderr, flush=True)  # below a progress bar


def _after_step(*_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for entry in list(_waiting):
        entry.steps_left -= 1
        if not entry.steps_left:
            _print(entry)


def _print_at_exit(process: int) -> None:
    if os.getpid() == process:  # and not a fork of it
        for entry in list(_waiting):
            _print(entry)


@functools.cache
def _install() -> None:
    register_optimizer_step_post_hook(_after_step)
    atexit.register(_print_at_exit, os.getpid())
    inject = BaseTuner.inject_adapter

    @functools.wraps(inject)
    def inject_adapter(*args: Any, **kwargs: Any) -> Any:
        result = inject(*args, **kwargs)
        # The model may be freed before the exit, and its report then shows what it saw last.
        for entry in _waiting:
            _ = entry.report.routes
        return result

    BaseTuner.inject_adapter = inject_adapter  # type: ignore[method-assign]


def _is_main_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"
