import pytest
import torch

import safeq
from safeq import backends


class Backend:
    """A forced backend, with the kernels that have run under it."""

    def __init__(self, name, device, launched):
        self.name, self.device, self.launched = name, device, launched

    def require(self, dtype):
        if self.name == "triton" and self.device.type == "cpu" and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter has no bfloat16 arithmetic")

    def assert_ran(self, *kernels):
        """Each of `kernels` ran here, and nothing fell through to torch."""
        assert all((kernel, self.name) in self.launched for kernel in kernels), self.launched
        assert self.name == "torch" or "torch" not in {name for _, name in self.launched}


@pytest.fixture(params=["cuda", "triton", "torch"])
def backend(request, device):
    if request.param == "cuda" and device.type != "cuda":
        pytest.skip("needs a GPU")
    with safeq.use_backend(request.param), backends.record() as launched:
        yield Backend(request.param, device, launched)
