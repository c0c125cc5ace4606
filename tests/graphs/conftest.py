import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel


@pytest.fixture
def repeatable():
    """The default attention kernels do not repeat their own gradients on a GPU."""
    with sdpa_kernel(SDPBackend.MATH):
        yield
