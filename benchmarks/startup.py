"""What a user waits for once: `patch` on an 8B model, and the first step on a cold Triton cache."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import safeq
from benchmarks import stacks, timers
from benchmarks.cases import Case
from benchmarks.records import Record
from benchmarks.whole_model.cases import LLAMA_3_8B, TINY

FIRST_LENGTH, NEW_LENGTHS = 256, (255, 241, 272)


class Startup:
    def __init__(self, contender: str, device: torch.device) -> None:
        self.contender, self.device = contender, device

    def measure(self) -> list[Record]:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TRITON_CACHE_DIR"] = cache
            model = _llama(self.device)

            def step(length: int) -> float:
                tokens = torch.randint(model.config.vocab_size, (2, length), device=self.device)
                return timers.stopwatch(lambda: _train(model, tokens), self.device)

            def compiled() -> int:
                return len(list(Path(cache).rglob("*.cubin")))

            patching = timers.stopwatch(lambda: safeq.patch(model), self.device)
            first, kernels = step(FIRST_LENGTH), compiled()
            slowest = max(step(length) for length in NEW_LENGTHS)
            outcomes = [
                ("patch", patching, 0),
                ("first step", first, kernels),
                ("step of a new length", slowest, compiled() - kernels),
            ]
        return [
            Record("startup", case, self.contender, us, facts={"compiled": count})
            for case, us, count in outcomes
        ]


def _train(model: nn.Module, tokens: torch.Tensor) -> None:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    if not loss.isfinite():
        raise ArithmeticError(f"the loss is {loss.item()}")


def _llama(device: torch.device) -> stacks.Module:
    sizes: dict[str, Any] = LLAMA_3_8B if device.type == "cuda" else TINY
    config = transformers.LlamaConfig(**sizes)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, module in list(model.named_modules()):
        if name.endswith("_proj"):
            model.set_submodule(name, stacks.quantize(module.weight.data, None, "nf4"))
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    case = Case("startup", "8B", config.hidden_size, config.hidden_size, rank=16)
    return stacks.add_adapters(model, case, r".*_proj", device).train()
