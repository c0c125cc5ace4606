import os

import pytest
import torch

from tests import virtual_gpu

# With a CUDA device, transformers would fetch kernels from the Hub in `from_pretrained`.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := why_not_here(item):
            item.add_marker(pytest.mark.skip(reason=reason))


def why_not_here(item):
    if item.get_closest_marker("virtual_gpu") and not virtual_gpu.MODE:
        return "runs in `make virtual-gpu`"
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        return "needs a GPU, or `make virtual-gpu`"
    if virtual_gpu.MODE and (marker := item.get_closest_marker("real_gpu")):
        return f"needs a real GPU: {marker.args[0]}"
    return None


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def fresh_dispatcher(monkeypatch):
    """The dispatcher, as if it had seen nothing yet."""
    from safeq.backends import dispatch  # not before TRITON_INTERPRET is set

    monkeypatch.delenv("SAFEQ_BACKEND", raising=False)
    monkeypatch.setattr(dispatch.dispatcher, "__dict__", vars(dispatch.Dispatcher()))
    return dispatch.dispatcher


@pytest.fixture
def on_card(request):
    """Gives the virtual device of that name. Most are not the current device."""

    def find(card):
        if card == "ROCm":  # safeq sees only its profile
            from tests.kernels.cards import profile

            request.getfixturevalue("fresh_dispatcher").__init__(lambda d: profile("ROCm", d))
            card = "A100"
        names = list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
        return torch.device("cuda", names.index(f"Virtual {card}"))

    return find


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
