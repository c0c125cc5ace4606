import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel

from safeq.backends import memory


@pytest.fixture(autouse=True)
def others_are_asked_every_time(monkeypatch):
    """The meter would remember a limit for a moment."""
    monkeypatch.setattr(memory, "FRESH_SECONDS", -1)


@pytest.fixture
def repeatable():
    """The default attention kernels do not repeat their own gradients on a GPU."""
    with sdpa_kernel(SDPBackend.MATH):
        yield
