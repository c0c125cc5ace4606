"""Run by test_distributed.py as each of two gloo processes: `worker RANK FOLDER`."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.builders import token_batch
from tests.experts.models import decoded, dense_model, first_experts, load, with_adapter
from tests.integration.sharded_worker import ENGINES, train


def main(rank, folder):
    torch.manual_seed(0)
    dense = dense_model()
    dense.save_pretrained(f"{folder}/{rank}")
    # FSDP shards only floats, and wants one dtype for all parameters.
    original = load(f"{folder}/{rank}", storage=torch.float32)
    oracle = with_adapter(decoded(dense, original), task_type="CAUSAL_LM").train()
    oracle.get_base_model().set_experts_implementation("batched_mm")  # DDP wants every gradient
    original = with_adapter(original, task_type="CAUSAL_LM").train()
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    batch = token_batch(seed=rank)
    results = {"stock": train(DistributedDataParallel(oracle), batch)["losses"]}
    for name in ("ddp", "fsdp1_by_block", "fsdp2"):
        model = ENGINES[name](copy.deepcopy(original))
        results[name] = train(model, batch)["losses"]
    stack = first_experts(model).down_proj
    results["share"] = stack.to_local().numel() / stack.numel()
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
