"""The dispatch that each kind of card takes, against a float64 oracle."""

from unittest import mock

import pytest
import torch

import safeq
from safeq import backends, ops
from safeq.backends import bitsandbytes_ops, cuda, oracle, triton
from safeq.backends.device import profile_of
from safeq.backends.memory import free_bytes
from safeq.weights.schemes import FourBit
from tests.builders import relative_error
from tests.kernels.cards import profile
from tests.kernels.oracle import Case, on_the_cpu
from tests.kernels.test_autograd import WRAPPERS
from tests.kernels.test_groups import ROUTINGS, Stack
from tests.virtual_gpu.cards import NVIDIA

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.usefixtures("fresh_dispatcher")]
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
def test_experts_match_the_oracle(on_card, card, monkeypatch):
    monkeypatch.setattr(cuda.tuning, "MOST_ROWS", 64)  # so that fewer rows are many
    for backend in cuda, triton:
        monkeypatch.setattr(backend.tuning, "NARROW_EXPERT", 0, raising=False)  # and these wide
    stack = Stack(on_card(card), dtype=BF16)
    many = torch.rand(210, 6).topk(2).indices
    with backends.record() as launched:
        for choices in (ROUTINGS["one token"](), ROUTINGS["ragged"](), many):
            stack.assert_right(choices)
    assert backends.disabled() == []
    used = {backend for _, backend in launched}
    assert used == ({"bitsandbytes", "torch"} if card == "T4" else {"cuda", "triton"})
    assert card == "T4" or ("scatter", "triton") in launched


@pytest.mark.parametrize("rows", [1, 40, 2100])
@pytest.mark.parametrize("kind", ["nf4", "fp4_nested"])
@pytest.mark.parametrize("card", ["T4", "ROCm"])
def test_older_cards_launch_bitsandbytes_operators_and_never_the_gather(on_card, card, kind, rows):
    case, operators = Case(kind, on_card(card), bias=True), mock.Mock(wraps=torch.ops.bitsandbytes)
    with (
        mock.patch.object(bitsandbytes_ops, "_OPERATORS", operators),
        mock.patch.object(FourBit, "dequantize", side_effect=AssertionError("the gather ran")),
    ):
        case.results(case.ours, case.input(rows))  # with the self-tests
        operators.reset_mock()
        case.assert_accurate(case.input(rows))
    assert operators.gemm_4bit.default.call_count == (rows < 2100)
    assert operators.dequantize_4bit.default.call_count == (1 if rows < 2100 else 2)


@pytest.mark.parametrize("dtype", [FP16, BF16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 50, 100])
def test_int8_on_a_t4_does_not_round_its_inputs(on_card, dtype, rows):
    case = Case("int8", on_card("T4"), dtype=dtype, bias=True)
    x = case.input(rows)
    x.data[:, 3] = 1000  # an outlier that the weight ignores must not drown the rest
    case.weight.data.view(128, 192)[:, 3] = case.dense[:, 3] = case.A.data[:, 3] = 0
    with backends.record() as launched:
        *ours, dy = case.results(case.ours, x)
    assert launched[0] == ("matmul", "bitsandbytes" if rows <= 64 else "torch")
    for got, exact in zip(ours, case.exact(x, dy), strict=True):
        assert relative_error(got, exact) <= max(torch.finfo(dtype).eps, 1e-6)


def test_int8_on_a_t4_keeps_zeros_and_nan(on_card):
    case = Case("int8", on_card("T4"))
    x = case.input(4).detach()
    x[0], x[1, 5], x[2, 7] = 0, torch.nan, torch.inf
    y = ops.linear(x, case.weight, None, None, None)
    assert not y[0].any() and not y[1:3].isfinite().any() and y[3].isfinite().all()


@pytest.mark.parametrize("way", ["eager", "compiled", "selective-save"])
def test_a_t4_draws_its_dropout_mask_whole(on_card, way):
    case = Case("nf4", on_card("T4"), dtype=torch.float32)
    x = case.input(2, 10)

    def layer(x):
        return case.ours(x, 0.3)

    torch.manual_seed(5)
    if way == "selective-save":
        *ours, dy = case.results(WRAPPERS[way](layer), x)
    else:
        compiled = torch.compile(layer, fullgraph=True, backend="eager", disable=way == "eager")
        *ours, dy = case.results(compiled, x)
    torch.manual_seed(5)
    keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(0.7).double() / 0.7
    x2, dy2 = x.flatten(0, 1), dy.flatten(0, 1)
    for got, exact in zip(ours, case.exact(x2, dy2, keep.flatten(0, 1)), strict=True):
        assert relative_error(got.view(exact.shape), exact) <= 1e-6


def test_a_custom_codebook_is_not_given_to_bitsandbytes(on_card):
    weight = Case("nf4", on_card("T4")).weight
    form = weight.format._replace(kind="custom")
    custom = safeq.QuantizedWeight(form, weight.data, weight.scales, weight.tables.flip(0))
    assert torch.equal(
        ops.dequantize(custom, torch.float32).cpu(), oracle.dequantize(on_the_cpu(custom))
    )


@pytest.mark.parametrize(
    ("card", "text"),
    [
        (
            "A100",
            "safeq's CUDA kernel for up to 512 tokens; "
            "above that, safeq's CUDA kernel dequantizes and torch multiplies",
        ),
        (
            "T4",
            "bitsandbytes for up to 1,536 tokens; "
            "above that, bitsandbytes dequantizes and torch multiplies "
            "(no CUDA or Triton kernel: compute capability 7.5 is below 8.0)",
        ),
    ],
)
def test_the_report_describes_the_plans(on_card, card, text):
    assert ops.describe_plans(Case("nf4", on_card(card)).weight, BF16) == text


def test_a_cuda_device_gets_its_cards_profile(on_card, monkeypatch):
    for card in NVIDIA:
        assert profile_of(on_card(card)) == profile(card, on_card(card))
    device = on_card("RTX 3090")
    assert profile_of(device).memory_bytes_per_second == pytest.approx(936e9, rel=0.01)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert profile_of.__wrapped__(device) == profile("ROCm", device)


def test_a_merge_counts_torchs_cache_as_free_memory(on_card):
    device = on_card("RTX 4090")
    before = free_bytes(device)
    held = torch.empty(2**30, dtype=torch.uint8, device=device)
    assert free_bytes(device) == before - 2**30
    del held
    assert free_bytes(device) == before
