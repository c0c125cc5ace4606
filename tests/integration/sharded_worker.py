"""Run by test_distributed.py as each of two gloo processes: `worker RANK FOLDER`."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import safeq
from tests.builders import tiny_llama, token_batch, with_lora
from tests.dedup.models import counts, ragged
from tests.layers.paths import operations


def fsdp1(model):
    policy = fsdp_auto_wrap_policy(model)  # wraps lora_A and lora_B one by one
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def fsdp1_by_block(model):
    block = type(model.get_base_model().model.layers[0])
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=torch.distributed.fsdp.wrap.ModuleWrapPolicy([block]),
        use_orig_params=True,
        device_id=torch.device("cpu"),
    )


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.get_base_model().model.layers:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


LAYERS_ONLY = dict(dedup=False, fuse=False)  # so that `operations` sees each product, once
ENGINES = {
    "ddp": DistributedDataParallel,
    "fsdp1": fsdp1,
    "fsdp1_by_block": fsdp1_by_block,
    "fsdp2": fsdp2,
}


def train(model, batch):
    """Four steps' losses, and the paths that they took."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    with operations() as seen:
        for _ in range(4):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return dict(losses=losses, fused=seen.count("fused"), base=seen.count("base"))


def train_by_turns(model, rank):
    """One rank's batch is ragged while the other's is full, so they never decide alike."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1.0)
    losses = []
    for index in range(3):
        loss = model(**ragged() if (index + rank) % 2 else token_batch()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def deduplicate(original, rank):
    """Each engine's losses, and the number of calls that were deduplicated."""
    original.gradient_checkpointing_enable({"use_reentrant": False})
    results = {"stock": train_by_turns(DistributedDataParallel(copy.deepcopy(original)), rank)}
    for name, engine in (*zip(ENGINES, ENGINES, strict=True), ("hooked", "fsdp2")):
        model = copy.deepcopy(original)
        if name == "hooked" and rank:
            model.get_base_model().model.layers[0].mlp.register_forward_hook(lambda *_: None)
        if name != "fsdp1":
            safeq.patch(model)
        model = ENGINES[engine](model)
        if name == "fsdp1":
            safeq.patch(model)
        results[name] = train_by_turns(model, rank), counts(model).calls
    return results


@torch.no_grad()
def merge_while_sharded(model, batch):
    before = model(**batch).loss.item()
    model.reshard()
    with pytest.raises(RuntimeError, match="FSDP has sharded"):
        model.merge_adapter()  # whoever gathered the shards would get no adapter
    after = model(**batch).loss.item()
    with pytest.raises(RuntimeError, match="FSDP has sharded"):
        safeq.merge(model)
    return before, after


def main(rank, folder):
    torch.manual_seed(0)
    # Built first: once there is a process group, only rank 0 writes checkpoints.
    original = with_lora(tiny_llama("nf4_bf16store"), task_type="CAUSAL_LM").bfloat16().train()
    dora = with_lora(tiny_llama("nf4_bf16store"), task_type="CAUSAL_LM", use_dora=True).bfloat16()
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    batch = token_batch(seed=rank)
    results = {"stock": train(DistributedDataParallel(copy.deepcopy(original)), batch)}
    for name, wrap in ENGINES.items():
        for patch_first in True, False:
            model = copy.deepcopy(original)
            if patch_first:
                safeq.patch(model, **LAYERS_ONLY)
            model = wrap(model)
            if not patch_first:
                safeq.patch(model, **LAYERS_ONLY)
            results[name, patch_first] = train(model, batch)
    results["merged"] = merge_while_sharded(model, batch)  # the last one is FSDP2's
    results["stock DoRA"] = train(DistributedDataParallel(copy.deepcopy(dora.train())), batch)
    for name in "fsdp1_by_block", "fsdp2":
        safeq.patch(model := copy.deepcopy(dora), **LAYERS_ONLY)
        results[name, "DoRA"] = train(ENGINES[name](model), batch)
    results["dedup"] = deduplicate(original, rank)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
