"""`safeq merge` beside peft's load, merge and save, as whole processes on random checkpoints.

python -m benchmarks.merging [--model 1B] [--cases dense nf4 ...] [--repeats 3] [--output FILE]
"""

import argparse
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.models import checkpoints
from benchmarks.models.cases import LLAMA_3_8B, Model
from benchmarks.records import RESULTS, describe_machine

_TIED = LLAMA_3_8B | dict(intermediate_size=8192, tie_word_embeddings=True)
SIZES = {  # those of Llama 3.2, and one for tests
    "3B": _TIED | dict(hidden_size=3072, num_hidden_layers=28, num_attention_heads=24),
    "1B": _TIED | dict(hidden_size=2048, num_hidden_layers=16),
    "tiny": _TIED | dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=64),
}
PEFT = """
import sys, peft, transformers
base, adapter, result, *options = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, device_map="cpu")
dense = "--quantized" not in options
if dense and getattr(model, "is_quantized", False):
    model = model.dequantize()
model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
model.save_pretrained(result, save_original_format=dense)  # the default raises on 4-bit weights
"""
COMMANDS = {"safeq": ["-m", "safeq", "merge"], "peft": ["-c", PEFT]}


class Case(NamedTuple):
    sizes: dict[str, Any]
    packed: bool = False  # the base is saved in NF4
    options: tuple[str, ...] = ()
    contenders: tuple[str, ...] = tuple(COMMANDS)


def cases(sizes: dict[str, Any]) -> dict[str, list[Case]]:
    # Without a vocabulary, the size is that of the blocks alone.
    blocks = [sizes | dict(vocab_size=64, num_hidden_layers=count) for count in (3, 30)]
    return {
        "dense": [Case(sizes)],
        "nf4": [Case(sizes, packed=True)],
        "nf4-quantized": [Case(sizes, packed=True, options=("--quantized",))],
        "scaling": [Case(s, contenders=("safeq",)) for s in (SIZES["tiny"], *blocks)],
    }


def save_adapter(model: Model, folder: Path) -> None:
    """Of the usual rank, on every projection."""
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(checkpoints.configure(model))
        config = peft.LoraConfig(r=model.rank, lora_alpha=32, target_modules="all-linear")
        adapted = peft.get_peft_model(base, config)
    outline = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    adapted.peft_config["default"].save_pretrained(str(folder))
    tensors = {key: 0.005 * torch.randn(tensor.shape) for key, tensor in outline.items()}
    save_file(tensors, folder / "adapter_model.safetensors")


def run(arguments: list[str]) -> dict[str, Any]:
    """A process's time and peak. Its `ru_maxrss` would count this process's memory too."""
    os.sync()  # or it would wait for what the one before has written
    peak, start, used = 0, time.perf_counter(), _processor_seconds()
    with tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=log, stderr=log, env=environment
        )
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        log.seek(0)
        if process.returncode:
            raise RuntimeError(f"{arguments} failed:\n{log.read()}")
    used = _processor_seconds() - used
    return {"seconds": seconds, "processor_seconds": used, "peak_gb": peak * 1024 / 1e9}


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(case: Case, repeats: int) -> dict[str, Any]:
    """The contenders take turns. Each figure is the median of its runs."""
    model = Model(case.sizes)
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in case.contenders}
    with checkpoints.on_disk(model, case.packed) as base, tempfile.TemporaryDirectory() as scratch:
        adapter, result = Path(scratch, "adapter"), Path(scratch, "result")
        save_adapter(model, adapter)
        for name in case.contenders * repeats:
            _cache(Path(base))
            figures = run([*COMMANDS[name], base, str(adapter), str(result), *case.options])
            runs[name].append(figures | {"result_gb": sum(_shard_sizes(result))})
            shutil.rmtree(result)
        shards = _shard_sizes(Path(base))
    record: dict[str, Any] = {
        "base_gb": round(sum(shards), 2),
        "largest_shard_gb": round(max(shards), 2),
    }
    for name, all_runs in runs.items():
        record[name] = {
            key: round(statistics.median(r[key] for r in all_runs), 2) for key in all_runs[0]
        }
        record[name]["runs"] = [round(r["seconds"], 2) for r in all_runs]
    if "peft" in record:
        record["speedup"] = round(record["peft"]["seconds"] / record["safeq"]["seconds"], 2)
    return record


def _cache(folder: Path) -> None:
    """Or whoever comes first would wait for the disk, and the other not."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _shard_sizes(folder: Path) -> list[float]:
    return [path.stat().st_size / 1e9 for path in folder.glob("*.safetensors")]


def main(argv: list[str] | None = None) -> None:
    names = list(cases(SIZES["tiny"]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SIZES, default="3B")
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=RESULTS / "merging" / "cpu.json")
    options = parser.parse_args(argv)

    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    results["machine"] = describe_machine(torch.device("cpu")) | {
        "threads": torch.get_num_threads()
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in options.cases:
        for case in cases(SIZES[options.model])[name]:
            label = f"{options.model} {name}, {case.sizes['num_hidden_layers']} blocks"
            results[label] = measure(case, options.repeats)
            print(label, json.dumps(results[label]), flush=True)
            options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
