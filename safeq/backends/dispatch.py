"""Choosing a kernel: the first backend that takes it, tested before it is trusted."""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from safeq.backends import bitsandbytes_ops, cpu, cuda, self_test, triton
from safeq.backends.device import DeviceProfile, capturing, needs_selecting, profile_of, selected
from safeq.backends.dropout import MaskKind
from safeq.backends.specs import Launcher, Spec, bind_torch
from safeq.errors import BackendError, describe, let_interrupts_through

# In the order in which they are tried, with their names in a sentence.
TITLES = {
    "cuda": "CUDA",
    "triton": "Triton",
    "cpu": "CPU",
    "bitsandbytes": "bitsandbytes",
    "torch": "torch",
}
NAMES = tuple(TITLES)
LIBRARIES = NAMES[-2:]
# Where the errors of compilers and launchers are defined.
_KERNEL_PACKAGES = {"safeq", "torch", "triton", "bitsandbytes", "numpy", *sys.stdlib_module_names}
_NOT_FAULTS = torch.OutOfMemoryError, MemoryError, RecursionError, TimeoutError, Warning
Built = TypeVar("Built")


class Backend(Protocol):
    KERNELS: tuple[str, ...]
    SHARED_KERNELS: tuple[str, ...]  # those of them that take segments

    def unavailable(self, profile: DeviceProfile, forced: bool) -> str | None:
        """Why nothing of this backend runs on the device."""

    def choose(self, spec: Any) -> Hashable | str:
        """The variant (tile sizes and the like) that suits the spec, or why there is none."""

    def code_of(self, variant: Any) -> Hashable:
        """Equal for variants that run the same compiled code, which is then tested only once."""

    def bind(self, spec: Any, variant: Any) -> Launcher:
        """A launcher for the spec. A variant is right for any number of rows and features."""


@dataclass(frozen=True, slots=True)
class Kernel:
    backend: str
    run: Launcher  # hands over to the next backend if it fails

    def describe(self) -> str:
        title = TITLES[self.backend]
        return title if self.backend in LIBRARIES else f"safeq's {title} kernel"


Kernels = Callable[[Spec], Kernel]  # `Dispatcher.kernel`, or its `preview`


class Dispatcher:
    """All that safeq remembers about kernels.

    It is one for the process rather than for a thread, since backward passes and DataParallel run
    on other threads.
    """

    def __init__(self, profile: Callable[[torch.device], DeviceProfile] = profile_of) -> None:
        self.profile = profile
        self.backends: dict[str, Backend] = {
            "cuda": cuda,
            "triton": triton,
            "cpu": cpu,
            "bitsandbytes": bitsandbytes_ops,
        }
        self.plans: dict[Hashable, Any] = {}  # by request, for as long as their kernels hold
        self.autotuned: dict[Any, Any] = {}  # never timed again, or recomputations might differ
        self._requests: list[list[str]] = []  # a name for each open `use_backend` block
        self._default = os.environ.get("SAFEQ_BACKEND") or None
        self._kernels: dict[Spec, Kernel] = {}
        self._self_tests: dict[Hashable, str | None] = {}  # None if passed, else what went wrong
        self._failures: list[str] = []
        self._logs: list[list[tuple[str, str]]] = []
        self._lock = threading.RLock()

    @property
    def forced(self) -> str | None:
        return next((name for [name] in self._requests[-1:]), self._default)

    def remember(
        self, request: Hashable, device: torch.device, build: Callable[[], Built]
    ) -> Built:
        """The plan for a request, built once."""
        with self._lock:
            plan = self.plans.get(request) or build()
            if not capturing(device):  # during a capture, torch stands in for untested kernels
                self.plans[request] = plan
            return plan

    def kernel(self, spec: Spec) -> Kernel:
        """The best kernel for the spec. A variant's first use runs its self-test."""
        if kernel := self._kernels.get(spec):
            return kernel
        with self._lock:
            while spec not in self._kernels:
                name, variant = self._first_taker(spec)
                if name == "torch" or self._key(name, spec, variant) in self._self_tests:
                    self._kernels[spec] = self._guarded(name, spec, variant)
                elif not capturing(spec.profile.device):
                    self._test(name, spec, variant)
                elif self.forced is None:  # the test would synchronize, which a capture forbids
                    return self._guarded("torch", spec, None)
                else:
                    raise BackendError(
                        f"run this call once before capturing it, to test the {name} kernel"
                    )
            return self._kernels[spec]

    def preview(self, spec: Spec) -> Kernel:
        """Names the backend that `kernel` would try. Nothing is compiled, so it runs in torch."""
        return Kernel(self._first_taker(spec)[0], bind_torch(spec))

    def candidates(self, spec: Spec) -> Iterator[tuple[str, Hashable | str]]:
        """The backends above torch that have the kernel, with a variant or why they have none."""
        forced = self.forced
        if forced is not None:
            self._require(forced, spec.profile.device)
        for name in NAMES[NAMES.index(forced or "cuda") : -1]:
            backend = self.backends[name]
            if spec.kernel in backend.KERNELS:
                reason = backend.unavailable(spec.profile, name == forced)
                variant = reason or _choice(backend, spec)
                yield name, self._self_tests.get(self._key(name, spec, variant)) or variant
                if name == forced:
                    return

    def mask_kind(self, device: torch.device) -> MaskKind:
        """A hash is cheap only inside Triton's kernels, and on a CPU beside drawing a mask."""
        profile = self.profile(device)
        in_torch = self.forced in LIBRARIES or self.backends["triton"].unavailable(profile, False)
        return "stored" if in_torch and not profile.is_cpu else "hashed"

    @contextlib.contextmanager
    def use_backend(self, name: str) -> Iterator[None]:
        """Run on "cuda", "triton", "cpu", "bitsandbytes" or "torch" in the block, in every thread.

        One that cannot run raises `BackendError`. Kernels that it lacks go to the backends after
        it. Where blocks overlap, the one that began last holds.
        """
        self._require(name)
        request = [name]  # threads may leave their blocks in any order, so each removes its own
        with self._lock:
            self._requests.append(request)
            self._forget_choices()
        try:
            yield
        finally:
            with self._lock:
                self._requests[:] = [other for other in self._requests if other is not request]
                self._forget_choices()

    @contextlib.contextmanager
    def record(self) -> Iterator[list[tuple[str, str]]]:
        """Collect (kernel, backend) for every kernel launched inside the block."""
        log: list[tuple[str, str]] = []
        self._logs.append(log)
        try:
            yield log
        finally:
            with self._lock:
                self._logs[:] = [other for other in self._logs if other is not log]

    def availability(self, device: torch.device) -> dict[str, str | None]:
        """For each backend: why it cannot run on `device`, or None if it can."""
        return {
            name: backend.unavailable(self.profile(device), name == self.forced)
            for name, backend in self.backends.items()
        } | {"torch": None}

    def disabled(self) -> list[str]:
        """One sentence for each way in which a kernel failed or disagreed with the oracle."""
        return [f"{clause[0].upper()}{clause[1:]}." for clause in self._failures]

    def epoch(self) -> int:
        """Changes whenever the choice of kernels may have: a forced backend, a kernel disabled."""
        return hash((self.forced, len(self._failures)))

    def _forget_choices(self) -> None:
        self.plans.clear()
        self._kernels.clear()

    def _require(self, name: str, device: torch.device | None = None) -> None:
        if name not in NAMES:
            raise ValueError(
                f"unknown backend {name!r}: use_backend and SAFEQ_BACKEND take {', '.join(NAMES)}"
            )
        if device is not None and (reason := self.availability(device)[name]):
            raise BackendError(
                f"the {name} backend was forced, but cannot run on {device}: {reason}"
            )

    def _first_taker(self, spec: Spec) -> tuple[str, Hashable]:
        for name, variant in self.candidates(spec):
            if not isinstance(variant, str):
                return name, variant
            if name == self.forced and variant in self._failures:
                raise BackendError(f"the {name} backend was forced, but {variant}")
        return "torch", None

    def _key(self, name: str, spec: Spec, variant: Hashable) -> Hashable:
        code = variant if isinstance(variant, str) else self.backends[name].code_of(variant)
        return name, spec.miniature(), code

    def _bind(self, name: str, spec: Spec, variant: Hashable) -> Launcher:
        if name == "torch":
            return bind_torch(spec)
        device = spec.profile.device
        launch = self.backends[name].bind(spec, variant)
        if not needs_selecting(device):
            return launch

        def on_its_device(*operands: Any) -> Any:
            with selected(device):
                return launch(*operands)

        return on_its_device

    def _guarded(self, name: str, spec: Spec, variant: Hashable) -> Kernel:
        launch, entry, logs = self._bind(name, spec, variant), (spec.kernel, name), self._logs

        def guarded(*operands: Any) -> Any:
            try:
                result = launch(*operands)
            except Exception as error:
                if name == "torch" or not _is_kernel_fault(error, spec.profile.device):
                    raise
                self._disable(name, spec, variant, f"it failed: {describe(error)}")
                return self.kernel(spec).run(*operands)
            for log in logs:
                log.append(entry)
            return result

        return Kernel(name, guarded)

    def _test(self, name: str, spec: Spec, variant: Hashable) -> None:
        small = spec.miniature()
        try:
            with torch.device("cpu"):  # for the oracle, whatever the default device is
                problem = self_test.run(small, self._bind(name, small, variant), name in LIBRARIES)
        except Exception as error:
            if not _is_kernel_fault(error, spec.profile.device):
                raise
            problem = describe(error)
        if problem is None:
            self._self_tests[self._key(name, spec, variant)] = None
        else:
            self._disable(name, spec, variant, f"it failed its self-test: {problem}")

    def _disable(self, name: str, spec: Spec, variant: Hashable, problem: str) -> None:
        subject = (
            f"the {TITLES[name]} {spec.kernel} kernel is disabled on {spec.profile.device}, because"
        )
        sentence = f"{subject} {problem.rstrip('.')}"
        with self._lock:
            self._self_tests[self._key(name, spec, variant)] = sentence
            self._forget_choices()
            # One cause, such as a missing compiler, fells many variants; say so once a kernel.
            first = not any(failure.startswith(subject) for failure in self._failures)
            if sentence not in self._failures:
                self._failures.append(sentence)
        if first and name != self.forced:
            warnings.warn(
                f"safeq: {sentence}. The next backend takes over.", RuntimeWarning, stacklevel=2
            )


def _choice(backend: Backend, spec: Spec) -> Hashable | str:
    if getattr(spec, "segments", ()) and spec.kernel not in backend.SHARED_KERNELS:
        return "it takes one segment at a time"
    return backend.choose(spec)


def _is_kernel_fault(error: Exception, device: torch.device) -> bool:
    """The user's own exception is not, nor is a lack of memory, or a capture that has failed."""
    let_interrupts_through(error)
    # Another thread can raise in this one, and leaves no trace but the class.
    package = type(error).__module__.partition(".")[0]
    foreign = package not in _KERNEL_PACKAGES or isinstance(error, _NOT_FAULTS)
    return not (foreign or "out of memory" in str(error) or capturing(device))


dispatcher = Dispatcher()
