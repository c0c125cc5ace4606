"""A weak fine-tune: a few steps of DPO at a low rate, and its margin on held-out pairs."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.quality.finetune import Text, adapted

STEPS, RATE, BETA = 30, 1e-5, 0.1
PROMPT_TOKENS, ANSWER_TOKENS = 8, 16
PAIRS_A_STEP, HELD_OUT_PAIRS = 2, 32


class Scores(NamedTuple):
    preference: Tensor  # for each pair: the chosen answer's log-probability less the other's
    log_p: Tensor  # over the vocabulary, at each token of the chosen answers


def pairs_of(rows: Tensor, count: int) -> Tensor:
    """[count, 2, tokens]: a passage as it is written, and with its answer's tokens shuffled."""
    length, generator = PROMPT_TOKENS + ANSWER_TOKENS, torch.Generator().manual_seed(0)
    chosen = rows.unfold(1, length, length).transpose(0, 1).flatten(0, 1)[:count]
    order = torch.rand(count, ANSWER_TOKENS, generator=generator).argsort(1)
    prompts, answers = chosen[:, :PROMPT_TOKENS], chosen[:, PROMPT_TOKENS:]
    return torch.stack([chosen, torch.cat([prompts, answers.gather(1, order)], 1)], 1)


def score(model: Any, pairs: Tensor) -> Scores:
    rows = pairs.flatten(0, 1)
    logits = model(rows[:, :-1], use_cache=False, logits_to_keep=ANSWER_TOKENS).logits
    log_p = logits.float().log_softmax(-1)
    answers = log_p.gather(-1, rows[:, PROMPT_TOKENS:, None]).sum((1, 2))
    return Scores(answers[0::2] - answers[1::2], log_p[0::2])


def train(model: Any, text: Text) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    for pairs in pairs_of(text.training, STEPS * PAIRS_A_STEP).split(PAIRS_A_STEP):
        with torch.no_grad(), model.disable_adapter():
            reference = score(model, pairs).preference
        margin = BETA * (score(model, pairs).preference - reference)
        (-F.logsigmoid(margin)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def save_adapter(name: str, text: Text, folder: Path) -> None:
    """Train one on the model in NF4, unless the folder exists."""
    if not folder.exists():
        tuned = adapted(name, torch.device("cpu"), dtype=torch.float32)
        train(tuned, text)
        tuned.save_pretrained(folder)


@torch.no_grad()
def held_out(model: Any, text: Text) -> Scores:
    parts = [score(model, pairs) for pairs in pairs_of(text.held_out, HELD_OUT_PAIRS).split(8)]
    return Scores(*map(torch.cat, zip(*parts, strict=True)))


def margin(tuned: Scores, reference: Scores) -> float:
    """DPO's reward margin, as the mean over pairs."""
    return BETA * (tuned.preference - reference.preference).mean().item()
