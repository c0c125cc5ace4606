"""The model, the text, the fine-tune and the measures that the quality benchmarks share."""

import pydoc_data.topics
from dataclasses import dataclass
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoTokenizer

import safeq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW_TOKENS, HELD_OUT_ROWS = 128, 16


@dataclass(frozen=True)
class Text:
    """Rows of tokens. No row is in both parts."""

    training: Tensor
    held_out: Tensor

    @classmethod
    def of_python_manual(cls, name: str, device: torch.device) -> "Text":
        """The topics that `help()` shows, which come with every Python."""
        paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
        text = "\n\n".join(dict.fromkeys(paragraphs))  # topics repeat one another
        tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
        rows = torch.tensor(tokens[: len(tokens) // ROW_TOKENS * ROW_TOKENS]).view(-1, ROW_TOKENS)
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        return cls(rows[HELD_OUT_ROWS:].to(device), rows[:HELD_OUT_ROWS].to(device))


def adapted(name: str, device: torch.device, **loading: Any) -> Any:
    """The model as `safeq.load` gives it, with a new adapter of rank 16 on every projection."""
    model = safeq.load(name, device_map={"": device}, **loading)
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )


def train(model: Any, text: Text, steps: int, rows: int = 2, rate: float = 2e-4) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    model.train()
    for step in range(steps):
        batch = text.training[torch.arange(step * rows, (step + 1) * rows) % len(text.training)]
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


@torch.no_grad()
def log_probabilities(model: Any, rows: Tensor) -> Tensor:
    logits = [model(batch, use_cache=False).logits for batch in rows.split(4)]
    return torch.cat(logits).float().log_softmax(-1)


def loss(log_p: Tensor, rows: Tensor) -> float:
    return -log_p[:, :-1].gather(-1, rows[:, 1:, None]).mean().item()


def divergence(exact: Tensor, log_p: Tensor) -> float:
    """Kullback-Leibler, as the mean over tokens."""
    return (exact.exp() * (exact - log_p)).sum(-1).mean().item()
