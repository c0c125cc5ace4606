import functools
import os
import signal
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

import safeq
from safeq import backends, ops
from safeq.backends import dispatch, dispatcher
from safeq.backends.specs import bind_torch
from safeq.errors import describe
from tests.builders import relative_error
from tests.kernels.cards import profile
from tests.kernels.oracle import Case


class Planted:
    """A backend of torch's kernels, each passed through `tamper`."""

    KERNELS = ("dequantize",)

    def __init__(self, tamper=lambda launch, spec: launch):
        self.tamper = tamper

    def unavailable(self, profile, forced):
        return None

    def choose(self, spec):
        return 0

    def code_of(self, variant):
        return variant

    def bind(self, spec, variant):
        return self.tamper(bind_torch(spec), spec)


def wrong(launch, spec):
    return lambda weight: launch(weight).roll(1, 0)


def does_not_compile(launch, spec):
    raise RuntimeError("ptxas fatal: planted")


def raising_on_real_sizes(error):
    def fail(weight):
        raise error

    return lambda launch, spec: launch if spec.format.dtype == torch.float32 else fail


@pytest.fixture
def plant(fresh_dispatcher):
    """Replaces the two upper backends, and takes the next two away."""

    def install(cuda, triton=lambda launch, spec: launch):
        dispatcher.backends = dict.fromkeys(dispatcher.backends, mock.Mock(KERNELS=()))
        dispatcher.backends |= {"cuda": Planted(cuda), "triton": Planted(triton)}

    return install


def assert_right(case):
    x = case.input(10)
    *ours, dy = case.results(case.ours, x)
    for got, exact in zip(ours, case.exact(x, dy), strict=True):
        assert relative_error(got, exact) <= torch.finfo(torch.float16).eps


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (wrong, "relative error against the oracle"),
        (does_not_compile, "ptxas fatal: planted"),
        (raising_on_real_sizes(RuntimeError("invalid configuration")), "invalid configuration"),
    ],
    ids=["wrong", "does-not-compile", "fails-at-launch"],
)
def test_a_bad_kernel_is_disable_with_one_warning(plant, device, tamper, reason):
    plant(tamper)
    case, before = Case("nf4", device), backends.epoch()
    with warnings.catch_warnings(record=True) as caught, backends.record() as launched:
        warnings.simplefilter("always")
        assert_right(case)
        assert_right(Case("nf4_nested", device))
    [warning] = [str(w.message) for w in caught if "safeq" in str(w.message)]
    assert "CUDA dequantize" in warning and reason in warning
    assert {backend for kernel, backend in launched if kernel == "dequantize"} == {"triton"}
    assert reason in backends.disabled()[0]
    assert backends.epoch() != before


def test_torch_serves_when_both_are_bad(plant, device):
    plant(wrong, does_not_compile)
    with pytest.warns(RuntimeWarning, match="disabled"), backends.record() as launched:
        assert_right(Case("nf4", device))
    assert {backend for _, backend in launched} == {"torch"}


def test_running_out_of_memory_passes_through(plant, device):
    plant(raising_on_real_sizes(torch.OutOfMemoryError("planted")))
    with pytest.raises(torch.OutOfMemoryError):
        assert_right(Case("nf4", device))
    assert backends.disabled() == []


class Preempted(Exception):
    pass


def forgetful_handler(number, frame):
    del number, frame
    raise RuntimeError("the user's")


def handler_for_one_signal(kind, *_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise kind("the user's")


def interrupt():
    signal.raise_signal(signal.SIGUSR1)


def interrupt_a_compiler():
    try:
        interrupt()
    except Exception:
        raise ValueError("does not compile") from None


@pytest.mark.parametrize("in_self_test", [False, True])
@pytest.mark.parametrize(
    ("handler", "event"),
    [
        (forgetful_handler, interrupt),
        (functools.partial(handler_for_one_signal, RuntimeError), interrupt),
        (forgetful_handler, interrupt_a_compiler),
    ],
    ids=["deletes-its-frame", "removes-itself", "wrapped"],
)
def test_a_signal_handlers_exception_disables_no_kernel(
    plant, device, request, handler, event, in_self_test
):
    events = [event]

    def interrupted_once(launch, spec):
        def run(weight):
            if events and (spec.format.dtype == torch.float32) == in_self_test:
                events.pop()()
            return launch(weight)

        return run

    plant(interrupted_once)
    before = signal.signal(signal.SIGUSR1, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    with pytest.raises(RuntimeError, match="the user's"):
        assert_right(Case("nf4", device))
    with backends.record() as launched:
        assert_right(Case("nf4", device))
    assert ("dequantize", "cuda") in launched and backends.disabled() == []


def test_a_fault_is_still_disable_while_the_program_handles_a_signal(plant, device, request):
    plant(does_not_compile)
    before = signal.signal(signal.SIGUSR1, forgetful_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    try:
        interrupt()
    except RuntimeError:
        with pytest.warns(RuntimeWarning, match="ptxas fatal"):
            assert_right(Case("nf4", device))


@pytest.mark.parametrize("kind", [Preempted, TimeoutError, UserWarning])
def test_an_exception_that_no_kernel_raises_passes_through(plant, device, kind):
    plant(raising_on_real_sizes(kind()))
    with pytest.raises(kind):
        assert_right(Case("nf4", device))
    assert backends.disabled() == []


def test_the_warning_gives_the_cause_and_not_the_advice(plant, device):
    cuda = "CUDA error: no kernel image is available\nCompile with `TORCH_USE_CUDA_DSA`."
    plant(raising_on_real_sizes(RuntimeError(cuda)))
    with pytest.warns(RuntimeWarning, match=r"no kernel image is available\. The next backend"):
        assert_right(Case("nf4", device))


def test_a_compilers_cause_is_found_below_its_first_line():
    errors = pytest.importorskip("triton.compiler.errors")
    ptxas = RuntimeError("codegen failed\nptxas fatal : Unsupported .version\nRepro command: ptxas")
    assert describe(ptxas) == "RuntimeError: codegen failed ptxas fatal : Unsupported .version"
    node = mock.Mock(lineno=1, col_offset=0)
    outer = errors.CompilationError("def kernel():", node)
    outer.__cause__ = errors.CompilationError("def helper():", node, "no dot of this type")
    assert describe(outer).endswith("(CompilationError: no dot of this type)")


@pytest.mark.parametrize("tamper", [wrong, does_not_compile])
def test_a_forced_backend_that_fails_raises(plant, device, tamper):
    plant(tamper)
    case = Case("nf4", device)
    with safeq.use_backend("cuda"), pytest.raises(safeq.BackendError, match=r"forced.*disabled"):
        assert_right(case)


def test_the_check_leaves_the_random_state_alone(plant, device):
    plant(lambda launch, spec: launch)
    weight = Case("nf4", device).weight
    draws = []
    for _ in range(2):
        torch.manual_seed(1)
        ops.dequantize(weight, torch.float16)
        draws.append((torch.rand(1).item(), torch.rand(1, device=device).item()))
    assert dispatcher._self_tests and draws[0] == draws[1]


def test_an_unchecked_kernel_is_not_captured(plant, device, monkeypatch):
    plant(wrong)
    monkeypatch.setattr(dispatch, "capturing", lambda device: True)
    with backends.record() as launched:
        assert_right(Case("nf4", device))
    assert {backend for _, backend in launched} == {"torch"}
    assert not dispatcher._self_tests
    monkeypatch.setattr(dispatch, "capturing", lambda device: False)
    with pytest.warns(RuntimeWarning, match="disabled"), backends.record() as launched:
        assert_right(Case("nf4", device))
    assert ("dequantize", "triton") in launched


def test_cuda_cannot_be_forced_on_a_cpu():
    case = Case("nf4", torch.device("cpu"))
    with safeq.use_backend("cuda"), pytest.raises(safeq.BackendError, match="not a CUDA device"):
        case.ours(case.input(1))


def test_an_unknown_backend_is_refused():
    with (
        pytest.raises(ValueError, match="cuda, triton, cpu, bitsandbytes, torch"),
        safeq.use_backend("cublas"),
    ):
        pass


def test_the_environment_forces_a_backend():
    program = (
        "import torch, safeq; from safeq.weights import Format;"
        "safeq.dequantize(safeq.QuantizedWeight(Format('int8', 1, 1, torch.float32),"
        "torch.ones(1, dtype=torch.int8), torch.ones(1)))"
    )
    run = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"SAFEQ_BACKEND": "cuda"},
        capture_output=True,
        text=True,
    )
    assert "BackendError: the cuda backend was forced" in run.stderr


def test_older_and_other_gpus_are_passed_over():
    assert profile("T4").unsupported_gpu == "compute capability 7.5 is below 8.0"
    assert "ROCm" in profile("ROCm").unsupported_gpu


def test_blocks_that_overlap_in_two_threads_leave_nothing_forced(fresh_dispatcher):
    first, second = safeq.use_backend("torch"), safeq.use_backend("bitsandbytes")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert dispatcher.forced == "bitsandbytes"
    second.__exit__(None, None, None)
    assert dispatcher.forced is None


def test_the_description_says_what_runs_and_why(device):
    text = ops.describe_plans(Case("nf4", device).weight, torch.float16)
    best = next(name for name, why in backends.availability(device).items() if why is None)
    assert text.removeprefix("safeq's ").startswith(dispatch.TITLES[best])
    assert "dequantizes" not in text.partition(";")[0]
    assert ("(no CUDA or Triton kernel: not a CUDA device" in text) == (device.type == "cpu")
