"""A card's memory as torch's allocator and other programs share it."""

import contextlib
import ctypes
import gc

import pytest
import torch

from safeq.backends.memory import CudaMeter, idle_in_pools
from safeq.blocks import describe
from safeq.graphs.capture import Recorder
from tests.builders import relative_error
from tests.graphs.models import (
    ROUNDING,
    assert_replayed,
    blocks,
    gradients,
    padded_batch,
    pair,
    step,
    training_of,
)
from tests.memory.counting import allocator_limited_to
from tests.memory.jobs import budget_counts_of, model_with, train

pytestmark = pytest.mark.virtual_gpu
MIB, GIB = 2**20, 2**30


@pytest.fixture
def device(on_card):
    gc.collect()
    torch.cuda.empty_cache()
    with torch.cuda.device(device := on_card("T4")):
        yield device


@contextlib.contextmanager
def held_by_others(size):
    from tests.virtual_gpu.device import runtime

    address = ctypes.c_void_p()
    assert runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    try:
        yield
    finally:
        runtime.cudaFree(address)


def test_the_meter_counts_other_processes_gaps_and_graphs(device):
    def room():
        return CudaMeter(device).read(0.9).room

    start, total = room(), torch.cuda.mem_get_info()[1]
    assert start == pytest.approx(0.9 * total - torch.cuda.memory_reserved(), abs=8 * MIB)
    with held_by_others(GIB):
        assert room() == pytest.approx(start - GIB)
    with allocator_limited_to(total / 2):
        assert room() == pytest.approx(start - 0.45 * total)
    torch.empty(GIB, dtype=torch.uint8, device=device)
    assert room() == pytest.approx(start)  # the cache is room
    part = torch.empty(GIB // 2, dtype=torch.uint8, device=device)
    assert room() == pytest.approx(start - GIB) and torch.cuda.max_memory_allocated() >= GIB
    graph = Recorder(device).capture(lambda: part.clone())
    assert room() == pytest.approx(start - GIB - len(part), abs=8 * MIB)
    del graph


def test_what_lies_beyond_the_share_is_free_for_others(device):
    model = model_with(device, 0.5)
    train(model, [20, 20])
    free, total = torch.cuda.mem_get_info()
    torch.empty(free - GIB, dtype=torch.uint8, device=device)  # as an evaluation may leave it
    seen = []
    first = next(p for p in blocks(model)[-1].parameters() if p.requires_grad)
    first.register_hook(lambda _: seen.append(torch.cuda.mem_get_info(device)[0]))  # as DDP does
    train(model, [20])
    assert budget_counts_of(model).last_kept == 2 and seen[0] >= total / 2


def test_without_checkpointing_graphs_fit_where_an_eager_step_does(device):
    sizes = dict(num_hidden_layers=12, intermediate_size=2048, checkpointing=False)
    eager, replayed = pair(device, lora=dict(target_modules=["q_proj", "down_proj"]), **sizes)
    batch = padded_batch(device, 2 * [260])  # padded to 312

    def peak(model):
        torch.cuda.reset_peak_memory_stats()
        step(model, batch, use_cache=False)
        return torch.cuda.max_memory_allocated() + idle_in_pools(device.index)

    limit = peak(eager)
    with allocator_limited_to(1.15 * torch.cuda.max_memory_reserved()):
        assert max(peak(replayed), peak(replayed)) <= limit  # with the captures, and without
    assert relative_error(gradients(replayed), gradients(eager)) <= ROUNDING
    counts = training_of(replayed)
    assert_replayed(counts, replayed=24)
    assert 12 < (recomputed := counts.recomputed) < 21 and "recomputed" in str(describe(replayed))
    assert peak(replayed) > limit and counts.recomputed == recomputed  # with room, all are kept
