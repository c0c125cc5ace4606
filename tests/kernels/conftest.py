import pytest
import torch

import safeq
from safeq import backends
from safeq.backends import cpu, cuda
from tests import emulator
from tests.kernels.oracle import MANY

CPU = torch.device("cpu")
# Its interpreter takes as long as all other quick tests together.
TRITON = pytest.param("triton", marks=() if torch.cuda.is_available() else pytest.mark.slow)


class Backend:
    """A forced backend, with the kernels that have run under it."""

    def __init__(self, name, device, launched):
        self.name, self.device, self.launched = name, device, launched
        # On a GPU, Triton has whatever CUDA lacks.
        self.leaves_some_to_torch = name == "torch" or (name != "triton" and device == CPU)

    def require(self, dtype):
        if self.name == "triton" and self.device == CPU and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter has no bfloat16 arithmetic")

    def require_layout(self, inputs=1):
        if self.name == "cpu" and inputs % 32:
            pytest.skip("the CPU kernels take only row-major weights with rows of 32s")

    def assert_ran(self, *kernels, float32=False):
        """Each of `kernels` ran here, and nothing that safeq has a kernel for fell to torch."""
        assert all((kernel, self.name) in self.launched for kernel in kernels), self.launched
        if self.name != "torch":
            adapter = float32 or self.leaves_some_to_torch
            allowed = {"project", "outer", "expand"} if adapter else set()
            assert {kernel for kernel, name in self.launched if name == "torch"} <= allowed


@pytest.fixture
def emulate(monkeypatch):
    """Lets the CUDA backend take CPU tensors."""

    def install(architecture):
        extension = emulator.extension(architecture)
        monkeypatch.setattr(cuda, "_extension", lambda: extension)
        monkeypatch.setattr(cuda, "unavailable", lambda profile, forced: None)
        monkeypatch.setattr(cuda.tuning, "MOST_ROWS", MANY - 10)
        monkeypatch.setattr(cuda.tuning, "NARROW_EXPERT", 0)

    return install


@pytest.fixture
def cpu_kernels():
    if reason := backends.availability(CPU)["cpu"]:
        pytest.skip(reason)


@pytest.fixture(params=["cuda", TRITON, "cpu", "torch"])
def backend(request, device, emulate, monkeypatch):
    name = request.param
    if name == "cuda" and device == CPU:
        emulate(90)
    if name == "cpu":
        request.getfixturevalue("cpu_kernels")
        monkeypatch.setattr(cpu, "_most_rows", lambda spec: MANY - 10)
    with safeq.use_backend(name), backends.record() as launched:
        yield Backend(name, CPU if name == "cpu" else device, launched)
