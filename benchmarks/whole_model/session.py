"""One contender's model, and the measurements taken on it."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.timers import stopwatch
from benchmarks.whole_model import models
from benchmarks.whole_model.cases import ADAPTERS, LLAMA_3_8B, TINY, Case
from benchmarks.whole_model.profiling import profile

Batch = dict[str, torch.Tensor]
Result = dict[str, Any]
SHORTEST = 60
SHORT = 1024  # tokens in a step


class Session:
    """Its public methods are the commands of a worker process."""

    def __init__(
        self, contender: str, quantization: str, device: torch.device, quick: bool
    ) -> None:
        self.contender, self.quantization, self.quick = contender, quantization, quick
        self.device = device
        self.on_gpu = self.device.type == "cuda"
        self.sizes = LLAMA_3_8B if self.on_gpu else TINY
        self.report: Any = None

    def prepare(self, cases: list[Case]) -> None:
        """Build the model and compile its kernels, beside the other contenders."""
        self.model = models.build(self.contender, self.quantization, self.sizes, self.device)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        if self.contender.startswith("safeq"):
            self._patch(graphs=False)
        for case in cases:
            self._set_mode(training=case.activity != "tokens")
            if case.activity == "tokens":
                self._generate(case, 2)
            elif case.activity == "random_lengths":
                for lengths in ([100, 70], [150, 90]) if self.on_gpu else ([9, 7],):
                    self._backward(self._batch(lengths, seed=0))
            else:
                length = self._length(case)
                if self.contender != "unsloth":  # whole long batches would not fit side by side
                    length = min(length, SHORT // case.batch)
                self._backward(self._batch([length] * case.batch, seed=0))
        self._release()

    def measure(self, case: Case, seconds_left: float = math.inf) -> Result:
        self.deadline = time.monotonic() + seconds_left
        self._begin(case)
        result: Result = getattr(self, f"_{case.activity}")(case)
        if self.on_gpu:
            # A graph's pool counts as reserved but not as allocated, so it is added here.
            result["peak_gib"] = (torch.cuda.max_memory_allocated() + _idle_in_pools()) / 2**30
            result["facts"]["reserved_gib"] = round(torch.cuda.max_memory_reserved() / 2**30, 2)
        if "graphs" in self.contender:
            idle = "training:" if case.activity == "tokens" else "generation:"
            notes = self.report.notes
            result["facts"]["graphs"] = [note for note in notes if not note.startswith(idle)]
        self._release()
        return result

    def profile(self, case: Case) -> str:
        self._begin(case)
        if case.activity == "tokens":
            text = profile(lambda: self._generate(case, 32), "32 tokens")
        else:
            step, batch = self._stepper(), self._batch([self._length(case)] * case.batch, seed=0)
            text = profile(lambda: step(batch), "one step")
            del step
        self._release()
        return text

    def _steps(self, case: Case) -> Result:
        batch = self._batch([self._length(case)] * case.batch, seed=0)
        loss = self._backward(batch).item()
        if not math.isfinite(loss):
            raise ArithmeticError(f"the loss is {loss}")
        # Without dropout every contender must find the same gradient.
        named = [p for name, p in self.model.named_parameters() if "down_proj.lora_B" in name]
        sample = (
            None if ADAPTERS[self.quantization][1] else named[-1].grad.flatten()[:4096].tolist()
        )
        self.model.zero_grad()
        step = self._stepper()
        # The first creates the optimizer's state, which the median passes over.
        times = [self._timed(lambda: step(batch)) for _ in range(self._count(case))]
        facts = dict(loss=round(loss, 4), steps=len(times))
        return dict(us=statistics.median(times) * 1e6, sample=sample, facts=facts)

    def _random_lengths(self, case: Case) -> Result:
        """The mean over all steps, with every capture and compilation for a new length."""
        rng, count = random.Random(0), self._count(case)
        shortest, longest = (SHORTEST, case.length) if self.on_gpu else (4, 24)
        batches = [
            self._batch([rng.randint(shortest, longest) for _ in range(case.batch)], seed)
            for seed in range(count)
        ]
        step = self._stepper()
        times: list[float] = []
        for batch in batches:
            times.append(self._timed(partial(step, batch)))
            if time.monotonic() > self.deadline and len(times) >= count // 8:
                break
        median, missing = statistics.median(times), count - len(times)
        facts: Result = dict(
            steps=len(times),
            median_ms=round(median * 1e3, 1),
            slowest_s=[round(seconds, 2) for seconds in sorted(times)[-8:]],
        )
        if missing:
            facts["steps_assumed_at_the_median"] = missing
        return dict(us=(sum(times) + missing * median) / count * 1e6, facts=facts)

    def _tokens(self, case: Case) -> Result:
        """A whole generate() call, prompt included, over its new tokens."""
        replays = self.contender == "unsloth" or "graphs" in self.contender
        # An eager token costs as much as the prompt, so a shorter text gives the same figure.
        count = (case.count if replays else case.count // 16) if self.on_gpu else 4
        first = self._timed(lambda: self._generate(case, count))
        repeats = 2 if replays and self.on_gpu else 1
        times = [self._timed(lambda: self._generate(case, count)) for _ in range(repeats)]
        facts = dict(tokens=count, first_call_s=round(first, 2))
        return dict(us=statistics.median(times) / count * 1e6, facts=facts)

    def _begin(self, case: Case) -> None:
        """Every case starts without graphs, optimizer or gradients."""
        self._set_mode(training=case.activity != "tokens")
        if "graphs" in self.contender:
            self._patch(graphs=True)
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()

    def _release(self) -> None:
        self.model.zero_grad()
        if "graphs" in self.contender:
            self._patch(graphs=False)
        gc.collect()
        gc.freeze()  # the next collection need not walk the model
        if self.on_gpu:
            torch.cuda.empty_cache()

    def _patch(self, graphs: bool) -> None:
        import safeq

        self.report = safeq.patch(self.model, graphs=graphs)

    def _set_mode(self, training: bool) -> None:
        self.model.train(training)
        if self.contender == "unsloth":
            self.model.for_training() if training else self.model.for_inference()

    def _length(self, case: Case) -> int:
        return case.length if self.on_gpu else case.length // 32

    def _count(self, case: Case) -> int:
        if not self.on_gpu:
            return 2 if self.quick else min(case.count, 5)
        return max(case.count // 8, 3) if self.quick else case.count

    def _batch(self, lengths: list[int], seed: int) -> Batch:
        """Right-padded to the longest sequence, as a collator would."""
        generator = torch.Generator().manual_seed(seed)
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        ids = torch.randint(4, self.sizes["vocab_size"], mask.shape, generator=generator) * mask
        batch = dict(input_ids=ids, attention_mask=mask.long(), labels=ids.where(mask, -100))
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def _backward(self, batch: Batch) -> torch.Tensor:
        options = dict(use_cache=False)
        if "liger" in self.contender and batch["input_ids"].numel() <= SHORT:
            options["skip_logits"] = False  # its fused loss reads the head once for each chunk
        with torch.autocast(self.device.type, torch.bfloat16):
            loss = self.model(**batch, **options).loss
        loss.backward()
        return loss.detach()

    def _stepper(self) -> Callable[[Batch], None]:
        # So small a rate that every case meets the same adapters.
        optimizer = torch.optim.AdamW(self.trained, lr=1e-9, fused=True)

        def step(batch: Batch) -> None:
            self._backward(batch)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def _generate(self, case: Case, count: int) -> None:
        prompt = self._batch([case.length] * case.batch, seed=0)
        del prompt["labels"]
        text = self.model.generate(
            **prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False, use_cache=True
        )
        if text.shape != (case.batch, case.length + count):
            raise ValueError(f"generate() returned the shape {tuple(text.shape)}")

    def _timed(self, function: Callable[[], object]) -> float:
        return stopwatch(function, self.device) / 1e6


def _idle_in_pools() -> int:
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if tuple(segment["segment_pool_id"]) != (0, 0)
    )
