"""The budget over two processes."""

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.graphs.models import blocks, gradients, padded_batch
from tests.memory.counting import FixedMeter, metered
from tests.memory.jobs import budget_counts_of, model_with

CPU = torch.device("cpu")


def check_ddp_where_one_rank_has_room(rank, reentrant):
    options = dict(reentrant=reentrant, lora=dict(lora_dropout=0.1))
    models = [model_with(CPU, memory, **options) for memory in (None, 0.9)]
    with metered(FixedMeter(room=-1 if rank else 2**40)):
        for model in models:
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            torch.manual_seed(rank)
            for seed in range(2):
                with wrapped.no_sync():
                    wrapped(**padded_batch(CPU, (20, 9), seed=rank)).loss.backward()
                wrapped(**padded_batch(CPU, (30, 9), seed=seed + rank)).loss.backward()
    assert torch.equal(*map(gradients, models))
    assert budget_counts_of(model).kept == (0 if rank else 6)
    first = gradients(model)
    distributed.broadcast(first, 0)
    assert torch.equal(gradients(model), first)


def check_fsdp_recomputes():
    model, mesh = model_with(CPU, 0.9), init_device_mesh("cpu", (2,))
    for block in blocks(model):
        frozen = {p for p in block.parameters() if not p.requires_grad}
        fully_shard(block, mesh=mesh, ignored_params=frozen)
    model(**padded_batch(CPU, (20, 9))).loss.backward()
    assert budget_counts_of(model).refused == {"the block is sharded over several processes": 2}


def run_rank(rank, rendezvous):
    model_with(CPU, None)  # first, since only rank 0 of a group writes a checkpoint
    distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    for reentrant in (False, True):
        check_ddp_where_one_rank_has_room(rank, reentrant)
    check_fsdp_recomputes()
    distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp(tmp_path):
    torch.multiprocessing.spawn(run_rank, (f"file://{tmp_path}/rendezvous",), nprocs=2)
