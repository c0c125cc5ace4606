"""DDP, FSDP1 and FSDP2: two gloo processes on loopback, on the CPU even beside a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ENVIRONMENT = dict(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


def run_workers(module, folder):
    """What each of two processes, `module RANK FOLDER`, has saved."""
    command = [sys.executable, "-m", module]
    workers = [
        subprocess.Popen([*command, str(rank), folder], cwd=ROOT, env=os.environ | ENVIRONMENT)
        for rank in range(2)
    ]
    try:
        assert [worker.wait(timeout=600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_workers("tests.integration.sharded_worker", tmp_path_factory.mktemp("distributed"))


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("engine", "fused"), [("ddp", 16), ("fsdp1", 0), ("fsdp1_by_block", 16), ("fsdp2", 16)]
)
def test_training_follows_stock_ddp(results, engine, fused, patch_first):
    for rank in results:
        ours, stock = rank[engine, patch_first], rank["stock"]["losses"]
        assert (ours["fused"], ours["base"]) == (fused, 4 * 14 - fused)
        assert ours["losses"] == pytest.approx(stock, rel=torch.finfo(torch.bfloat16).eps)
        assert stock[-1] < 0.95 * stock[0]


@pytest.mark.parametrize("engine", ["fsdp1_by_block", "fsdp2"])
def test_dora_follows_stock_ddp(results, engine):
    for rank in results:
        ours, stock = rank[engine, "DoRA"], rank["stock DoRA"]["losses"]
        assert ours["fused"] == 16
        assert ours["losses"] == pytest.approx(stock, rel=torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp1_by_block", "fsdp2", "hooked"])
def test_each_rank_decides_for_itself_whether_to_deduplicate(results, engine):
    for rank, saved in enumerate(results):
        (losses, calls), stock = saved["dedup"][engine], saved["dedup"]["stock"]
        assert losses == pytest.approx(stock, rel=torch.finfo(torch.bfloat16).eps)
        assert stock[2] < 0.98 * stock[0]
        assert calls == (0 if rank and engine == "hooked" else 1 + rank)


def test_a_refused_merge_under_fsdp2_keeps_the_loss(results):
    for before, after in (rank["merged"] for rank in results):
        assert after == before
