"""DDP replays; FSDP runs eagerly."""

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests import virtual_gpu
from tests.builders import relative_error
from tests.graphs.models import (
    ROUNDING,
    assert_eager,
    assert_replayed,
    blocks,
    gradients,
    padded_batch,
    pair,
    training_of,
)

pytestmark = pytest.mark.gpu


def accumulate_under_ddp(models, device, rank):
    results = []
    for model in models:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for seed in range(2):
            model.zero_grad()
            # The ranks meet new buckets at different steps.
            with wrapped.no_sync():
                wrapped(**padded_batch(device, (20, 9), seed=rank)).loss.backward()
            lengths = (70, 9) if seed == rank else (30, 11)
            wrapped(**padded_batch(device, lengths, seed=rank)).loss.backward()
            results.append(gradients(model))
    assert relative_error(torch.cat(results[2:]), torch.cat(results[:2])) <= ROUNDING
    assert_replayed(training_of(model), replayed=8, captured=4)
    return results[-1]


def run_rank(rank, rendezvous):
    device = torch.device("cuda", 0)  # gloo, unlike NCCL, lets ranks share a card
    models = pair(device)  # first, since only rank 0 of a group writes a checkpoint
    distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    ours = accumulate_under_ddp(models, device, rank)
    first = ours.clone()
    distributed.broadcast(first, 0)
    assert torch.equal(ours, first)
    accumulate_under_ddp(pair(device, checkpointing=False), device, rank)
    distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_over_two_processes(tmp_path):
    torch.multiprocessing.spawn(run_rank, (f"file://{tmp_path}/rendezvous",), nprocs=2)


@pytest.fixture
def one_rank(device, tmp_path):
    backend = "gloo" if virtual_gpu.MODE else "nccl"
    distributed.init_process_group(backend, f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("checkpointing", [True, False])
def test_ddp(device, one_rank, checkpointing):
    accumulate_under_ddp(pair(device, checkpointing=checkpointing), device, rank=0)


def test_fsdp_runs_eagerly(device, one_rank):
    models, mesh = pair(device), init_device_mesh(device.type, (1,))
    for block in blocks(models[1]):
        frozen = {p for p in block.parameters() if not p.requires_grad}
        fully_shard(block, mesh=mesh, ignored_params=frozen)
    batch = padded_batch(device, (20, 9))
    assert torch.equal(*(model(**batch).loss for model in models))
    assert_eager(training_of(models[1]), "sharded by FSDP")
