"""What each step from an adapter to llama.cpp keeps of a weak fine-tune.

It runs the commands of docs/shipping.md, so llama.cpp's programs must be on the PATH.
"""

import argparse
import contextlib
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.quality import dpo, finetune
from benchmarks.records import RESULTS, describe_machine

CPU = torch.device("cpu")
CONVERTER, QUANTIZER, SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
QUANTIZED = ("Q8_0", "Q4_K_M")
START_SECONDS = 120


def _run(*command: Any) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr[-2000:]}")


def gguf_files(source: Path, stem: Path) -> dict[str, Path]:
    files = {kind: Path(f"{stem}-{kind}.gguf") for kind in ("BF16", *QUANTIZED)}
    options = "--outtype", "bf16", "--outfile", files["BF16"]
    _run(sys.executable, shutil.which(CONVERTER), source, *options)
    for kind in QUANTIZED:
        _run(QUANTIZER, files["BF16"], files[kind], kind)
    return files


@contextlib.contextmanager
def served(file: Path) -> Iterator[str]:
    """The address of a llama.cpp server that has loaded the file."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--port", port, "--parallel", 1, "--ctx-size", 256, "--cache-ram", 0]
    command = [SERVER, "--model", file, *options, "--threads", torch.get_num_threads()]
    server = subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL)
    try:
        address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
        while not _answers(f"{address}/health"):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{SERVER} did not load {file}")
            time.sleep(0.2)
        yield address
    finally:
        server.terminate()
        server.wait()


_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open  # the server is local


def _answers(address: str) -> bool:
    with contextlib.suppress(OSError), _open(address):
        return True
    return False


def _log_probability(address: str, context: list[int], token: int) -> float:
    """The bias forces the token, and the server reports its probability without the bias."""
    forced = dict(n_predict=1, n_probs=1, temperature=0, logit_bias=[[token, 1000]])
    with _open(f"{address}/completion", json.dumps(forced | {"prompt": context}).encode()) as reply:
        [sampled] = json.load(reply)["completion_probabilities"]
    assert sampled["id"] == token
    return sampled["logprob"]


def preferences(file: Path, pairs: Tensor) -> Tensor:
    """As `dpo.score` gives them, but by llama.cpp."""
    answer = range(dpo.PROMPT_TOKENS, pairs.shape[-1])
    with served(file) as address:
        rows = pairs.flatten(0, 1).tolist()
        sums = [sum(_log_probability(address, row[:i], row[i]) for i in answer) for row in rows]
    return torch.tensor(sums[0::2]) - torch.tensor(sums[1::2])


def steps(name: str, adapter: Path, text: finetune.Text, folder: Path) -> Iterator[tuple[str, Any]]:
    """For each step, how much more than its base the model prefers each chosen answer."""

    def by_transformers(source: str | Path) -> Any:
        return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def scores(model: Any) -> Tensor:
        return dpo.held_out(model, text).preference

    bare = scores(base := by_transformers(name))
    yield "the adapter", scores(peft.PeftModel.from_pretrained(base, adapter)) - bare
    _run(sys.executable, "-m", "safeq", "merge", name, adapter, folder / "tuned")
    yield "safeq merge", scores(by_transformers(folder / "tuned")) - bare
    original = Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
    bases, tuned = gguf_files(original, folder / "base"), gguf_files(*[folder / "tuned"] * 2)
    pairs = dpo.pairs_of(text.held_out, dpo.HELD_OUT_PAIRS)
    for kind, file in tuned.items():
        yield kind, preferences(file, pairs) - preferences(bases[kind], pairs)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--model", default=finetune.MODEL, help="default: %(default)s")
    parser.add_argument("--folder", type=Path, help="keep the files here, and reuse its adapter")
    parser.add_argument("--output", type=Path, default=RESULTS / "quality" / "llama_cpp.json")
    options = parser.parse_args()
    if missing := [name for name in (CONVERTER, QUANTIZER, SERVER) if not shutil.which(name)]:
        parser.error(f"{', '.join(missing)} must be on the PATH")
    text, found = finetune.Text.of_python_manual(options.model, CPU), {}
    with tempfile.TemporaryDirectory() as temporary:
        folder, exact = options.folder or Path(temporary), None
        dpo.save_adapter(options.model, text, folder / "adapter")
        for label, gains in steps(options.model, folder / "adapter", text, folder):
            exact = gains if exact is None else exact
            margin, error = gains.mean() / exact.mean(), (gains - exact).std() / exact.mean()
            found[label] = dict(margin=float(margin), error=float(error) / len(gains) ** 0.5)
            print("{:12} margin {margin:4.0%} ± {error:.0%}".format(label, **found[label]))
    results = {"machine": describe_machine(CPU), "model": options.model, "steps": found}
    options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
