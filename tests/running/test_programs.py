"""Real trainers and launchers under `safeq run`, on tiny local models and over loopback."""

import json
import socket

import pytest
import torch
from safetensors.torch import load_file

from tests.experts.models import dense_model
from tests.integration.test_training import tokenizer
from tests.running.processes import HERE, ROOT, SAFEQ_RUN, finish

pytestmark = pytest.mark.slow

# The user's own sitecustomize. Each process that trains notes its kernels, without a change to it.
RECORDER = """
import sys
if sys.orig_argv[1:] and any(a.endswith(("train.py", "sft.py")) for a in sys.orig_argv[1:3]):
    import atexit, json, os
    from safeq import backends
    recording = backends.record()
    kernels = recording.__enter__()
    with_rank = f"kernels{os.environ.get('RANK', 0)}.json"
    atexit.register(lambda: json.dump(kernels, open(with_rank, "w")))
"""


@pytest.fixture
def folder(tmp_path):
    dense_model("llama", intermediate_size=128).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "sitecustomize.py").write_text(RECORDER)
    return tmp_path


def train(command, folder, ranks):
    """The one report, after checking that safeq's kernels ran on every rank."""
    done = finish(command, folder, folder / "mine")
    assert done.returncode == 0, done.stderr
    for rank in range(ranks):
        assert len(json.loads((folder / f"kernels{rank}.json").read_text())) > 2 * 14
    assert done.stderr.count("safeq run: ") == 1, done.stderr
    report = done.stderr.partition("safeq run: model\n")[2]
    assert report.startswith(
        "safeq: no problems found\n\n14 layers: safeq runs the weight with its adapter fused in"
    ), report
    return report


def adapter(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    trained = torch.cat([t.flatten() for name, t in tensors.items() if "lora_B" in name])
    assert trained.isfinite().all() and trained.any()
    return trained


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


TORCHRUN = ["torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1", "--master_port={port}"]
# Without MPI, accelerate starts several processes only under this flag. The script picks the CPU.
ACCELERATE = ["accelerate", "launch", "--multi_gpu", "--num_processes=2"]
ACCELERATE += ["--main_process_ip=127.0.0.1", "--main_process_port={port}"]
LAUNCHES = {
    "torchrun": ["safeq", "run", "--graphs", "--memory=1", *TORCHRUN],
    "accelerate": ["safeq", "run", "--graphs", *ACCELERATE],
    "inside accelerate": [*ACCELERATE, "-m", "safeq", "run", "--graphs"],
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_two_ranks_train_together(folder, launch):
    command = [part.format(port=free_port()) for part in LAUNCHES[launch]]
    command[:2] = SAFEQ_RUN if command[0] == "safeq" else command[:2]
    report = train([*command, HERE / "train.py", "model"], folder, ranks=2)
    assert "CUDA graphs" in report, report
    assert ("2 of 2 blocks kept" in report) == (launch == "torchrun"), report
    assert torch.equal(adapter(folder / "adapter0"), adapter(folder / "adapter1"))


def test_trls_command(folder):
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text('{"text": "w5 w6 w7 w8"}\n' * 8)
    (folder / "sft.yaml").write_text(
        "model_name_or_path: model\ndataset_name: data\noutput_dir: out\n"
        "use_peft: true\nlora_target_modules: all-linear\nload_in_4bit: true\n"
        "use_cpu: true\nmax_steps: 2\nreport_to: none\n"
    )
    flags = ["--matmul", "int8-backward"]
    report = train([*SAFEQ_RUN, *flags, "trl", "sft", "--config", "sft.yaml"], folder, ranks=1)
    assert "matmul='int8-backward': the backward product of 14 linear layers" in report
    assert "matmul_int8" in (folder / "kernels0.json").read_text()
    adapter(folder / "out")


def test_every_way_to_load(tmp_path):
    pytest_run = ["-m", "pytest", HERE / "inside.py", "-q", "--rootdir", ROOT, "--basetemp=inner"]
    done = finish([*SAFEQ_RUN, "--graphs", *pytest_run, "-p", "no:cacheprovider"], tmp_path)
    assert done.returncode == 0, done.stdout
    # Its last test takes no optimizer step, so that report waits for the exit.
    assert "safeq run: " in done.stderr
