"""Buckets, padding, shared buffers, and the capture seam's contract."""

import contextlib

import pytest
import torch

from safeq.graphs import capture
from safeq.graphs.arguments import load_padded
from safeq.graphs.cache import cache_length, training_length
from safeq.graphs.capture import NotReplayable
from safeq.graphs.validation import refusing_host_access
from safeq.graphs.workspace import Workspace
from tests.memory.counting import allocator_limited_to


@pytest.mark.parametrize(("bucket", "waste"), [(training_length, 1 / 8), (cache_length, 1 / 4)])
def test_buckets_are_few_tight_and_stable(bucket, waste):
    lengths = range(1, 4097)
    assert all(0 <= bucket(n) - n < max(72, n * waste) for n in lengths)
    assert all(bucket(bucket(n)) == bucket(n) for n in lengths)
    assert len({bucket(n) for n in lengths if bucket(n) != n}) <= 32


def test_padding_never_leads_to_a_length_at_which_cudnn_gives_nan():
    assert all(training_length(n) % 128 != 64 for n in range(1, 4097) if n % 128 != 64)


def test_a_padded_mask_hides_padding_even_from_a_fully_masked_row():
    mask = torch.full((1, 1, 2, 2), torch.finfo(torch.float32).min)
    static = torch.full((1, 1, 4, 4), torch.nan)
    load_padded(static, mask, (2, 3))
    weights = static.softmax(-1)
    assert torch.equal(weights[0, 0, 0], torch.tensor([0.5, 0.5, 0, 0]))
    assert weights.isfinite().all()


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def ones(device):
    return torch.ones(4, device=device)


def test_shapes_share_a_storage_until_it_is_outgrown(ones):
    workspace = Workspace(ones.device)
    large, small = (workspace.buffer("x", (n, 8), torch.float32) for n in (4, 2))
    assert large.data_ptr() == small.data_ptr()
    assert workspace.buffer("y", (2, 8), torch.float32).data_ptr() != small.data_ptr()
    assert workspace.buffer("x", (5, 8), torch.float32).untyped_storage().nbytes() == 256


def test_a_capture_runs_nothing_and_freezes_python_and_addresses(ones):
    holder, total = {"x": ones, "factor": 2}, torch.zeros_like(ones)
    graph = capture.recorder_for(ones.device).capture(
        lambda: total.add_(holder["x"] * holder["factor"])
    )
    assert not total.any()
    holder.update(x=ones * 100, factor=100)
    graph.replay()
    ones.add_(1)
    graph.replay()
    assert total.tolist() == [6] * 4


def test_a_replay_draws_what_eager_would(ones):
    recorder = capture.recorder_for(ones.device)
    start = recorder.generator.get_state()
    graph = recorder.capture(lambda: ones.copy_(torch.rand_like(ones)))
    drawn = [(graph.replay(), ones.clone())[1] for _ in range(2)]
    recorder.generator.set_state(start)
    assert all(torch.equal(values, torch.rand_like(ones)) for values in drawn)


def assigned(x, index, values):
    x.clone()[index] = values


THROUGH_THE_HOST = {
    "item": lambda x: x.sum().item(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": torch.nonzero,
    "unique": torch.unique,
    "bincount": lambda x: x.long().bincount(),
    "repeats": lambda x: x.repeat_interleave(x.long()),
    "mask": lambda x: x[x > 0],
    "assignment under a mask": lambda x: assigned(x, x > 0, x),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.cpu().numpy(),
    "upload": lambda x: torch.tensor([1.0], device=x.device),
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "checked algebra": lambda x: torch.linalg.inv(x.diag()),
}
ON_THE_DEVICE = {
    "fill under a mask": lambda x: assigned(x, x > 0, 0),
    "gather": lambda x: x[x.long()],
    "counted repeats": lambda x: x.repeat_interleave(x.long(), output_size=4),
    "scalar": lambda x: x * torch.tensor(2.0),
}
MARKS = {"checked algebra": pytest.mark.real_gpu("cuSOLVER is not imitated")}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=MARKS.get(n, ())) for n in THROUGH_THE_HOST]
)
def test_host_access_is_found_before_a_capture_meets_it(ones, name):
    with pytest.raises(NotReplayable, match="through the host"), refusing_host_access(ones.device):
        THROUGH_THE_HOST[name](ones)
    with pytest.raises((RuntimeError, NotReplayable), match=r"(?i)captur"):
        capture.recorder_for(ones.device).capture(lambda: THROUGH_THE_HOST[name](ones))


@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_work_on_the_device_is_captured(ones, name):
    with refusing_host_access(ones.device):
        ON_THE_DEVICE[name](ones)
    capture.recorder_for(ones.device).capture(lambda: ON_THE_DEVICE[name](ones)).replay()
    assert ones.tolist() == [1] * 4


def test_what_the_host_draws_or_lists_is_found():
    device = torch.device("meta")  # any but the host
    with pytest.raises(NotReplayable, match="random numbers"), refusing_host_access(device):
        bool(torch.rand([]) < 0.5)
    with pytest.raises(NotReplayable, match="through the host"), refusing_host_access(device):
        torch.empty(4, device=device)[[0, 2]]


def test_a_stream_that_the_driver_refuses_is_a_reason(ones, monkeypatch):
    monkeypatch.setattr(capture, "_stream_creator", lambda: lambda handle, flags: 2)
    with pytest.raises(NotReplayable, match="cannot create a stream"):
        capture.Recorder(ones.device)


def test_a_capture_works_after_one_that_raised(ones):
    recorder = capture.recorder_for(ones.device)
    with pytest.raises(ZeroDivisionError):
        recorder.capture(lambda: (ones + 1, 1 / 0))
    recorder.capture(lambda: ones.add_(1)).replay()
    assert ones.tolist() == [2] * 4


@pytest.mark.parametrize("is_first", [True, False])
def test_a_capture_works_after_one_that_found_no_memory_to_begin(ones, is_first):
    recorder = capture.recorder_for(ones.device)
    if not is_first:
        recorder.capture(ones.clone)
    with allocator_limited_to(0), pytest.raises(torch.OutOfMemoryError):
        ballast = []
        with contextlib.suppress(torch.OutOfMemoryError), recorder.aside():
            while True:  # takes what this stream has cached
                ballast.append(torch.empty(1, device=ones.device))
        recorder.capture(lambda: ones.new_empty(2**22))
    assert torch.rand(4, device=ones.device).isfinite().all()
    recorder.capture(lambda: ones.add_(1)).replay()
    assert ones.tolist() == [2] * 4
