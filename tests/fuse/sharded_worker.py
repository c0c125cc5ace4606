"""Run by test_loss_everywhere.py as each of two gloo processes: `worker RANK FOLDER`."""

import datetime
import itertools
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel

from safeq.fuse import cross_entropy
from tests.builders import VOCABULARY
from tests.fuse.heads import batch_for, counts_of, pair, trained


def fsdp1(model, *, head_alone):
    own = {*model.get_output_embeddings().modules()} if head_alone else set()
    own = {module for module in own if type(module) is torch.nn.Linear}
    options = dict(device_id=torch.device("cpu"), use_orig_params=True)
    return FullyShardedDataParallel(
        model, auto_wrap_policy=CustomPolicy(own.__contains__), **options
    )


def fsdp2(model, *, head_alone):
    mesh = dist.init_device_mesh("cpu", (2,))
    if head_alone:
        fully_shard(model.get_output_embeddings(), mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


ENGINES = {
    "ddp": DistributedDataParallel,
    "ddp_unused": partial(DistributedDataParallel, find_unused_parameters=True),
    "ddp_static": partial(DistributedDataParallel, static_graph=True),
    "fsdp1": partial(fsdp1, head_alone=False),
    "fsdp1_head": partial(fsdp1, head_alone=True),
    "fsdp2": partial(fsdp2, head_alone=False),
    "fsdp2_head": partial(fsdp2, head_alone=True),
    "fsdp1_flat": partial(FullyShardedDataParallel, device_id=torch.device("cpu")),
}
CASES = [*itertools.product(list(ENGINES)[:-1], ["scaled", "biased"]), ("fsdp1_flat", "biased")]


def train(model, rank):
    """The losses, and the last logits, which are read after the last step."""
    optimizer, losses = torch.optim.SGD(trained(model), lr=0.3), []
    for step in range(3):
        batch = batch_for("cpu", seed=rank)
        if (rank, step) == (1, 1):  # the other rank still waits for its gradients
            batch["labels"].fill_(-100)
        outputs = model(**batch, num_items_in_batch=50)
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(outputs.loss.detach())
    return [*losses, outputs.logits.detach()]


def main(rank, folder):
    cross_entropy.CHUNK = 9 * VOCABULARY
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    results = {}
    for engine, head in CASES:
        stock, model = pair("cpu", head)
        expected, found = (train(ENGINES[engine](each), rank) for each in (stock, model))
        paths = counts_of(model).losses, counts_of(model).read_later
        results[engine, head] = expected, found, paths
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
