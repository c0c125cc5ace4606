"""One contender's trainer, and the time of its steps."""

import math
import os
import statistics
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl
from torch.nn.utils.rnn import pad_sequence

import safeq
from benchmarks import contenders, timers
from benchmarks.models import checkpoints, loaders
from benchmarks.models.cases import MODELS, WARM_UP_STEPS
from benchmarks.trainers.cases import DPO, GRPO, TRAINER, Row, TrainerCase, distinct_share
from safeq.cli.peak_memory import added_memory

TIMED_STEPS = 3  # in each round on a GPU. A CPU takes one.


class Clock(transformers.TrainerCallback):
    """Times each step, from its forward pass to the end of the optimizer's update."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.us = device, list[float]()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        timers.synchronize(self.device)
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        timers.synchronize(self.device)
        self.us.append((time.perf_counter() - self._start) * 1e6)


class TrainerBench:
    """A worker's service. Each case gets a new model, since trainers change the one they get."""

    def __init__(self, contender: str, device: torch.device) -> None:
        self.contender, self.device, self.on_gpu = contender, device, device.type == "cuda"
        self.clock, self.folder = Clock(device), tempfile.TemporaryDirectory()
        self.trainer: Any = None
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        datasets.disable_progress_bars()

    def prepare(self, case: TrainerCase) -> dict[str, Any]:
        self.trainer = None
        model = loaders.build(self.contender, MODELS[case.model], self.device)
        options = contenders.patch_options(self.contender)
        report = safeq.patch(model, **options) if contenders.is_ours(self.contender) else None
        rows = case.rows(model.config.vocab_size)
        self.trainer = self._trainer(case, model, rows)
        self.trainer.add_callback(self.clock)
        added = added_memory(lambda: self._train(WARM_UP_STEPS), self.device)
        loss = self.trainer.state.log_history[-1]["train_loss"]
        if not math.isfinite(loss):
            raise ArithmeticError(f"the loss is {loss}")
        facts = dict(loss=round(loss, 4), distinct=round(distinct_share(rows), 3))
        return dict(peak_gib=added, facts=facts | ({"report": report.notes} if report else {}))

    def sample(self) -> float:
        self._train(TIMED_STEPS)
        return statistics.median(self.clock.us)

    def _train(self, steps_on_a_gpu: int) -> None:
        self.trainer.args.max_steps = steps_on_a_gpu if self.on_gpu else 1
        self.clock.us.clear()
        self.trainer.train()
        if self.on_gpu:  # for the next contender's turn
            torch.cuda.empty_cache()

    def _trainer(self, case: TrainerCase, model: Any, rows: list[Row]) -> Any:
        """Each library's defaults, but for the batch, the precision and a rate that keeps it."""
        settings: dict[str, Any] = dict(
            output_dir=self.folder.name, max_steps=1, learning_rate=1e-9, save_strategy="no",
            disable_tqdm=True, report_to=[], use_cpu=not self.on_gpu, gradient_checkpointing=True,
            bf16=MODELS[case.model].dtype == "bfloat16", per_device_train_batch_size=len(rows),
            gradient_accumulation_steps=1,
        )  # fmt: skip
        if case.trainer == TRAINER:
            arguments = transformers.TrainingArguments(**settings, remove_unused_columns=False)
            return transformers.Trainer(model, arguments, _padded, train_dataset=rows)
        tokenizer = checkpoints.tokenizer(model.config.vocab_size)
        prompts, completions = ([_text(part) for part in parts] for parts in _columns(rows))
        given: dict[str, Any] = dict(model=model, processing_class=tokenizer)
        if case.job == GRPO:
            given["args"] = trl.GRPOConfig(**settings, num_generations=len(rows))
            given["train_dataset"] = datasets.Dataset.from_dict({"prompt": prompts[:1]})
            # The completions are given, so that the time is the step's and not generation's.
            sampled = dict(zip(["prompt_ids", "completion_ids"], _columns(rows), strict=True))
            given["rollout_func"] = lambda *_: sampled | {"logprobs": None}
            given["reward_funcs"] = _length
            return trl.GRPOTrainer(**given)
        settings["max_length"] = checkpoints.LONGEST
        if case.job == DPO:
            settings["per_device_train_batch_size"] = pairs = len(rows) // 2
            chosen, rejected = completions[:pairs], completions[pairs:]
            columns = dict(prompt=prompts[:pairs], chosen=chosen, rejected=rejected)
            given["train_dataset"] = datasets.Dataset.from_dict(columns)
            return trl.DPOTrainer(**given, args=trl.DPOConfig(**settings))
        columns = dict(prompt=prompts, completion=completions)
        given["train_dataset"] = datasets.Dataset.from_dict(columns)
        return trl.SFTTrainer(**given, args=trl.SFTConfig(**settings))


def _columns(rows: list[Row]) -> tuple[list[list[int]], list[list[int]]]:
    return [row.prompt for row in rows], [row.completion for row in rows]


def _text(tokens: list[int]) -> str:
    return "".join(f" {token}" for token in tokens)


def _length(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(len(tokens)) for tokens in completion_ids]


def _padded(rows: list[Row]) -> dict[str, torch.Tensor]:
    """On the right, with labels on the completions."""

    def pad(lists: list[list[int]], value: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(each) for each in lists], True, value)

    ids = pad([row.prompt + row.completion for row in rows], 0)
    labels = pad([[-100] * len(row.prompt) + row.completion for row in rows], -100)
    return dict(input_ids=ids, attention_mask=(ids != 0).long(), labels=labels)
