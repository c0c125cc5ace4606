import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel

from safeq.graphs import capture
from tests.graphs.stand_in import TapeRecorder


@pytest.fixture(autouse=True)
def graphs_on_any_device(device, monkeypatch):
    """Real graphs on a GPU, and the stand-in without one."""
    if device.type != "cuda":
        monkeypatch.setattr(capture, "recorder_for", TapeRecorder)


@pytest.fixture
def repeatable():
    """The default attention kernels do not repeat their own gradients on a GPU."""
    with sdpa_kernel(SDPBackend.MATH):
        yield
