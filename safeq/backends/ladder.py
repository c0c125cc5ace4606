"""Choosing a kernel: CUDA, Triton, the CPU's, then torch, each checked before it is trusted."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from safeq.backends import cpu, cuda, probe, reference, triton
from safeq.backends.hardware import capturing
from safeq.backends.specs import Backend, Launch, Spec
from safeq.errors import BackendError

NAMES = ("cuda", "triton", "cpu", "torch")
BACKENDS: dict[str, Backend] = {"cuda": cuda, "triton": triton, "cpu": cpu}
Choice = TypeVar("Choice")

# Process-wide rather than per thread: backward passes and DataParallel run on other threads.
_forced: str | None = os.environ.get("SAFEQ_BACKEND") or None
_chosen: dict[Hashable, Any] = {}  # a kernel for each spec, and what `remembered` keeps
_verdicts: dict[Hashable, str | None] = {}  # per variant: None if sound, else what went wrong
_failures: list[str] = []
_logs: list[list[tuple[str, str]]] = []
_lock = threading.RLock()


class Kernel:
    """A launcher that hands over to the next backend if it fails."""

    __slots__ = ("backend", "launch", "spec", "variant")

    def __init__(self, spec: Spec, backend: str, launch: Launch, variant: Hashable = None) -> None:
        self.spec, self.backend, self.launch, self.variant = spec, backend, launch, variant

    def __call__(self, *arguments: Any) -> Any:
        try:
            result = self.launch(*arguments)
        except Exception as error:
            if self.backend == "torch" or not _is_kernel_fault(error, self.spec.device):
                raise
            _set_aside(self.backend, self.spec, self.variant, _describe(error))
            return kernel_for(self.spec)(*arguments)
        for log in _logs:
            log.append((self.spec.kernel, self.backend))
        return result


def kernel_for(spec: Spec) -> Kernel:
    return _chosen.get(spec) or _choose(spec)


def remembered(choose: Callable[..., Choice]) -> Callable[..., Choice]:
    """Caches a function of a device and more that picks kernels, for as long as its picks hold."""

    def cached(*arguments: Any) -> Choice:
        choice = _chosen.get((choose, arguments))
        if choice is None:
            with _lock:
                choice = choose(*arguments)
                if not capturing(arguments[0]):  # where torch may only be standing in
                    _chosen[choose, arguments] = choice
        return choice

    return cached


def candidates(spec: Spec) -> Iterator[tuple[str, Hashable | str]]:
    """The backends above torch that have this kernel, each with its variant or why it has none."""
    if _forced is not None:
        _require(_forced, spec.device)
    for name in NAMES[NAMES.index(_forced or "cuda") : -1]:
        backend = BACKENDS[name]
        if spec.kernel in backend.KERNELS:
            variant = backend.unavailable(spec.device, name == _forced) or backend.choose(spec)
            yield name, _verdicts.get(_key(name, spec, variant)) or variant
            if name == _forced:
                return


def _first_taker(spec: Spec) -> tuple[str, Hashable]:
    """The backend to try next, and its variant."""
    for name, variant in candidates(spec):
        if not isinstance(variant, str):
            return name, variant
        if name == _forced and variant in _verdicts.values():
            raise BackendError(f"the {name} backend was forced, but {variant}")
    return "torch", None


def _choose(spec: Spec) -> Kernel:
    with _lock:
        name, variant = _first_taker(spec)
        if name == "torch" or _key(name, spec, variant) in _verdicts:
            launch = reference.bind(spec) if name == "torch" else _bind(name, spec, variant)
            kernel = _chosen[spec] = Kernel(spec, name, launch, variant)
            return kernel
        if not capturing(spec.device):
            _verify(name, spec, variant)
            return _choose(spec)
        if _forced is not None:
            raise BackendError(
                f"run this call once before capturing it, to check the {name} kernel"
            )
        # Not remembered: torch stands in only because the check would synchronize.
        return Kernel(spec, "torch", reference.bind(spec))


def _bind(name: str, spec: Spec, variant: Hashable) -> Launch:
    launch = BACKENDS[name].bind(spec, variant)
    if spec.device.type != "cuda" or torch.cuda.device_count() == 1:
        return launch

    def on_its_device(*arguments: Any) -> Any:
        with torch.cuda.device(spec.device.index):
            return launch(*arguments)

    return on_its_device


def _key(name: str, spec: Spec, variant: Hashable) -> Hashable:
    code = variant if isinstance(variant, str) else BACKENDS[name].code_of(variant)
    return name, probe.miniature(spec), code


def _verify(name: str, spec: Spec, variant: Hashable) -> None:
    small = probe.miniature(spec)
    try:
        problem = probe.disagreement(small, _bind(name, small, variant))
    except Exception as error:
        if not _is_kernel_fault(error, spec.device):
            raise
        problem = _describe(error)
    if problem is None:
        _verdicts[_key(name, spec, variant)] = None
    else:
        _set_aside(name, spec, variant, problem)


def _set_aside(name: str, spec: Spec, variant: Hashable, problem: str) -> None:
    sentence = f"the {name} {spec.kernel} kernel was set aside on {spec.device}: {problem}"
    with _lock:
        _verdicts[_key(name, spec, variant)] = sentence
        _chosen.clear()
        # One cause, such as a missing compiler, fells many variants; say so once a kernel.
        first = not any(failure.split(": ")[0] == sentence.split(": ")[0] for failure in _failures)
        if sentence not in _failures:
            _failures.append(sentence)
    if first and name != _forced:
        warnings.warn(
            f"safeq: {sentence}. The next backend takes over.", RuntimeWarning, stacklevel=2
        )


def _describe(error: Exception) -> str:
    last_line = (str(error).strip().splitlines() or [""])[-1]
    return f"{type(error).__name__}: {last_line[:300]}"


def _is_kernel_fault(error: Exception, device: torch.device) -> bool:
    """Running out of memory, or launching into a capture that has failed, is not."""
    exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(
        error
    )
    return not exhausted and not capturing(device)


def _require(name: str, device: torch.device | None = None) -> None:
    if name not in NAMES:
        raise ValueError(
            f"unknown backend {name!r}: use_backend and SAFEQ_BACKEND take {', '.join(NAMES)}"
        )
    if device is not None and (reason := availability(device)[name]):
        raise BackendError(f"the {name} backend was forced, but cannot run on {device}: {reason}")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run on "cuda", "triton", "cpu" or "torch" in the block, in every thread.

    One that cannot run raises `BackendError`. "cuda" leaves the adapter's gradients to Triton, and
    "cpu" leaves them to torch.
    """
    global _forced
    _require(name)
    with _lock:
        previous, _forced = _forced, name
        _chosen.clear()
    try:
        yield
    finally:
        with _lock:
            _forced = previous
            _chosen.clear()


@contextlib.contextmanager
def record() -> Iterator[list[tuple[str, str]]]:
    """Collect (kernel, backend) for every kernel launched inside the block."""
    log: list[tuple[str, str]] = []
    _logs.append(log)
    try:
        yield log
    finally:
        _logs[:] = [other for other in _logs if other is not log]


def availability(device: torch.device) -> dict[str, str | None]:
    """For each backend: why it cannot run on `device`, or None if it can."""
    return {
        name: backend.unavailable(device, name == _forced) for name, backend in BACKENDS.items()
    } | {"torch": None}


def set_aside() -> list[str]:
    """One sentence for each way in which a kernel failed or disagreed with the reference."""
    return list(_failures)


def epoch() -> int:
    """Changes whenever the choice of kernels may have: a forced backend, a kernel set aside."""
    return hash((_forced, len(_failures)))
