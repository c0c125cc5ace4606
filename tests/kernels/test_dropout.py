import pytest
import torch

from safeq.backends import dispatcher, dropout
from tests.builders import relative_error
from tests.kernels.oracle import MANY, Case


def mask_for(device, probability, rows, columns):
    x = torch.empty(rows, columns, dtype=torch.float64, device=device)
    drawn = dropout.draw(x, probability, dispatcher.mask_kind(device))
    return dropout.Mask(drawn, probability).factors(x).double()


def assert_follows_its_mask(case, x, limit):
    torch.manual_seed(5)
    *ours, dy = case.results(lambda x: case.ours(x, 0.3), x)
    torch.manual_seed(5)
    keep = mask_for(case.device, 0.3, *x.shape) / 0.7
    for got, exact in zip(ours, case.exact(x, dy, keep), strict=True):
        assert relative_error(got, exact) <= limit


@pytest.mark.parametrize("rows", [1, 20, MANY])
@pytest.mark.parametrize(
    ("kind", "shape", "rank"), [("nf4_nested", (192, 128), 16), ("int8", (128, 192), 128)], ids=str
)
def test_against_its_own_mask(backend, kind, shape, rank, rows):
    case = Case(kind, backend.device, shape=shape, rank=rank, bias=True)
    assert_follows_its_mask(case, case.input(rows), torch.finfo(torch.float16).eps)
    assert ("project", "torch" if backend.leaves_some_to_torch else "triton") in backend.launched
    backend.assert_ran()


def test_in_float32(backend):
    case = Case("fp4", backend.device, dtype=torch.float32)
    assert_follows_its_mask(case, case.input(20), 1e-6)
    serving = "torch" if backend.leaves_some_to_torch else "triton"
    assert {(name, serving) for name in ("project", "outer", "expand")} <= set(backend.launched)


def test_transforms_and_second_derivatives_draw_the_same_mask(device):
    case = Case("nf4", device, dtype=torch.float32)
    x = case.input(2, 10)

    def layer(x):
        torch.manual_seed(5)
        return case.ours(x, 0.3)

    y, *gradients, dy = case.results(layer, x)
    assert relative_error(torch.func.jvp(layer, (x,), (x,))[0], y) < 1e-6
    again = torch.autograd.grad(layer(x), (x, case.A, case.B), dy, create_graph=True)
    assert max(map(relative_error, again, gradients)) < 1e-6


def test_dropping_everything_leaves_the_base(backend):
    case = Case("nf4", backend.device)
    x = case.input(10)
    y, _, dA, dB, dy = case.results(lambda x: case.ours(x, 1.0), x)
    assert relative_error(y, case.exact(x, dy, 0.0)[0]) <= torch.finfo(torch.float16).eps
    assert not dA.any() and not dB.any()


@pytest.mark.parametrize("probability", [0.05, 0.5, 0.9])
def test_the_mask_looks_random(device, probability):
    size = 1024
    first, second = (mask_for(device, probability, size, size).double() for _ in range(2))
    deviation = (probability * (1 - probability)) ** 0.5
    first, second = ((mask - (1 - probability)) / deviation for mask in (first, second))
    # Each mean below is of a million terms with unit variance; five deviations allow for chance.
    for terms in (
        first,
        first * second,
        first * first.roll(1, 0),
        first * first.roll(1, 1),
        first * first.T.roll(1, 0),
    ):
        assert terms.mean().abs() < 5 / size
    for sums in (first.sum(0), first.sum(1)):
        assert sums.var().item() == pytest.approx(size, rel=0.25)
