"""On a GPU, int8 serves only where the first call finds it faster. Here the clock is made up."""

from functools import partial
from unittest import mock

import pytest
import torch

import safeq
from safeq import backends, ops
from safeq.backends import cuda, dispatcher
from safeq.ops import autotune, planning
from safeq.weights import rotation
from tests.builders import relative_error
from tests.kernels.oracle import Case

pytestmark = pytest.mark.gpu
LONG = 100
IN_INT8 = ("matmul_int8", "triton")


@pytest.fixture
def case(device, fresh_dispatcher, monkeypatch):
    if reason := backends.availability(device)["triton"]:
        pytest.skip(reason)
    monkeypatch.setattr(cuda.tuning, "MOST_ROWS", 64)  # so that fewer rows are many
    case = Case("nf4", device, shape=(64, 128), adapter_dtype=torch.float16)
    case.int8 = partial(case.ours, matmul="int8")
    return case


@pytest.fixture
def clock(monkeypatch):
    """Takes the seconds of the 16-bit plan and of each tile."""

    def set_to(*seconds):
        clock = mock.Mock(side_effect=list(seconds) * 100)
        monkeypatch.setattr(autotune, "seconds", clock)
        return clock

    return set_to


def outcomes(case):
    return [line.partition(" outputs ")[2] for line in ops.autotune_results({case.weight.format})]


def test_the_fastest_tile_serves_both_ways_and_is_timed_once(case, clock):
    timer, x = clock(3, 9, 2, 4), case.input(LONG)
    with backends.record() as launched:
        *found, dy = case.results(case.int8, x)
    assert launched.count(IN_INT8) == 2 and backends.disabled() == []
    assert max(map(relative_error, found, case.exact(x, dy))) < 0.015
    assert [result.tile for result in dispatcher.autotuned.values()] == [1, 1]
    assert outcomes(case) == ["runs in int8 for 65 to 128 tokens: int8 was 1.50 times as fast."] * 2

    timer.reset_mock()
    with safeq.use_backend("cuda"):  # which makes the dispatcher forget its plans
        ops.linear(case.input(70), case.weight, None, None, None, "int8")
    timer.assert_not_called()


def test_where_int8_is_not_faster_nothing_changes(case, clock):
    clock(1, 2, 0.97, 2)
    x = case.input(LONG)
    for got, want in zip(case.results(case.int8, x), case.results(case.ours, x), strict=True):
        assert torch.equal(got, want)
    assert (
        outcomes(case)
        == ["stays in float16 for 65 to 128 tokens: int8 was 1.03 times as fast."] * 2
    )


def test_timing_leaves_the_result_and_the_random_state_alone(case, monkeypatch):
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    monkeypatch.setattr(autotune, "_CALLS", 1)
    x, results = case.input(LONG), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append([*case.results(partial(case.int8, dropout=0.2), x), torch.rand(1).to(x)])
    assert len(dispatcher.autotuned) == 2 and all(map(torch.equal, *results))


def test_short_inputs_keep_the_fused_kernel(case, clock):
    timer, x = clock(9, 1, 1, 1), case.input(8)
    assert torch.equal(case.int8(x), case.ours(x)) and not timer.called


def test_a_capture_cannot_time_and_decides_nothing(case, clock):
    timer, x = clock(9, 1, 1, 1), case.input(LONG)
    with mock.patch.object(autotune, "capturing", return_value=True):
        assert torch.equal(case.int8(x), case.ours(x))
    assert not timer.called and not dispatcher.autotuned


def test_the_report_names_both_plans(case):
    assert ops.describe_plans(case.weight, torch.float16, in_int8=True) == (
        "safeq's CUDA kernel for up to 64 tokens; above that, safeq's Triton kernel in int8, "
        "or if that is not faster, safeq's CUDA kernel dequantizes and torch multiplies"
    )


def test_a_sum_that_could_overflow_stays_in_16_bits(case, monkeypatch):
    assert rotation.LONGEST_SUM * 127**2 < 2**31
    monkeypatch.setattr(planning, "LONGEST_SUM", 127)
    x = case.input(LONG)
    assert torch.equal(case.int8(x), case.ours(x))
    assert "could overflow int32" in next(ops.autotune_results({case.weight.format}))


@pytest.mark.virtual_gpu
def test_a_card_without_tritons_kernels_stays_in_16_bits(on_card, fresh_dispatcher):
    case = Case("nf4", device := on_card("T4"))
    x = case.input(LONG)
    assert torch.equal(case.ours(x, matmul="int8"), case.ours(x))
    assert list(ops.autotune_results({case.weight.format})) == [
        f"On {device}, the forward matmul of layers with 192 inputs and 128 outputs "
        "stays in float16: Triton's int8 kernels do not run there."
    ]
