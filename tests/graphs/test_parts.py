"""Buckets, padding, shared buffers, and the capture seam's contract."""

import pytest
import torch

from safeq.graphs import capture
from safeq.graphs.arguments import load_padded
from safeq.graphs.buckets import cache_length, training_length
from safeq.graphs.ledger import NotReplayable
from safeq.graphs.trial import HostAccessGuard
from safeq.graphs.workspace import Workspace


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


@pytest.fixture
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


@pytest.mark.parametrize(
    "read", [lambda x: x.sum().item(), torch.nonzero, torch.unique, lambda x: x[x > 0]]
)
def test_host_access_is_found(ones, read):
    with pytest.raises(NotReplayable, match="through the host"), HostAccessGuard(ones.device):
        read(ones)


def test_a_capture_works_after_one_that_raised(ones):
    recorder = capture.recorder_for(ones.device)
    with pytest.raises(ZeroDivisionError):
        recorder.capture(lambda: (ones + 1, 1 / 0))
    recorder.capture(lambda: ones.add_(1)).replay()
    assert ones.tolist() == [2] * 4
