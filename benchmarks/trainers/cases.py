"""The batches that trainers make, and who trains on them."""

import random
from typing import NamedTuple

from benchmarks.contenders import LAYERS_ONLY, PEFT, SAFEQ, UNSLOTH
from benchmarks.models.checkpoints import FIRST_WORD, LONGEST

SPREAD = 0.6  # of the logarithm of a text's length
SFT, SYSTEM, DPO, GRPO, FULL = "padded SFT", "SFT with a system prompt", "DPO", "GRPO", "full batch"
TRL, TRAINER = "TRL", "Trainer"


class Row(NamedTuple):
    prompt: list[int]
    completion: list[int]


class TrainerCase(NamedTuple):
    model: str  # a key of MODELS
    job: str
    trainer: str
    scale: int  # multiplies every length
    contenders: tuple[str, ...]
    group: str = "trainers"

    @property
    def label(self) -> str:
        return f"{self.model} {self.job}, {self.trainer}"

    def rows(self, vocabulary: int) -> list[Row]:
        """One batch. DPO's has the chosen answers first, and then the rejected ones."""
        lengths, words = random.Random(0), random.Random(1)

        def text(length: int) -> list[int]:
            return words.choices(range(FIRST_WORD, vocabulary), k=length * self.scale)

        def about(median: int) -> list[int]:
            length = round(median * lengths.lognormvariate(0, SPREAD))
            return text(max(1, min(length, LONGEST // 2 // self.scale - 1)))

        if self.job == SFT:
            return [Row(about(32), about(64)) for _ in range(8)]
        if self.job == SYSTEM:
            system = text(64)
            return [Row(system + about(24), about(48)) for _ in range(8)]
        if self.job == DPO:
            return [Row(prompt, about(64)) for prompt in [about(128), about(128)] * 2]
        if self.job == GRPO:
            prompt = text(192)
            return [Row(prompt, about(48)) for _ in range(8)]
        return [Row([], text(128)) for _ in range(4)]


def distinct_share(rows: list[Row]) -> float:
    """The padded batch's share of tokens that are neither padding nor in another row's prefix."""
    tree: dict[tuple[int, int], int] = {}
    for row in rows:
        node = 0
        for token in row.prompt + row.completion:
            node = tree.setdefault((node, token), len(tree) + 1)
    return len(tree) / len(rows) / max(len(row.prompt + row.completion) for row in rows)


def trainer_cases(on_gpu: bool) -> list[TrainerCase]:
    model, scale = ("nf4", 4) if on_gpu else ("SmolLM2-fp32", 1)
    jobs = [(job, trainer) for trainer in (TRL, TRAINER) for job in (SFT, SYSTEM, DPO, GRPO)]
    entrants = SAFEQ, LAYERS_ONLY, PEFT, UNSLOTH
    return [TrainerCase(model, *job, scale, entrants) for job in [*jobs, (FULL, TRAINER)]]
