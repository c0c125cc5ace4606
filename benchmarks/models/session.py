"""One contender's model, and the measurements taken on it."""

import gc
import math
import os
import random
import resource
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import safeq
from benchmarks import contenders, timers
from benchmarks.models import checkpoints, loaders
from benchmarks.models.cases import EAGER, MODELS, WARM_UP_STEPS, ModelCase
from benchmarks.records import Record
from safeq.backends.memory import idle_in_pools
from safeq.cli.peak_memory import added_memory

Batch = dict[str, torch.Tensor]
Result = dict[str, Any]
SHORT = 1024  # tokens in a step
GIB = 2**30


class Session:
    """A worker's service. All its cases have the same model."""

    def __init__(self, contender: str, device: torch.device) -> None:
        self.contender, self.device, self.on_gpu = contender, device, device.type == "cuda"
        self.model: Any = None
        self.autocasts = True

    def measure(self, case: ModelCase) -> list[Record]:
        if case.group != "model":
            return getattr(self, f"_{case.activity}")(case)
        self.model = self.model or loaders.build(self.contender, MODELS[case.model], self.device)
        self.autocasts = MODELS[case.model].dtype != "float32"
        loaders.set_mode(self.model, self.contender, training=case.activity != "tokens")
        # Every case starts without graphs, budget, optimizer or gradients.
        self._patch(options=False)
        self.model.zero_grad()
        gc.collect()
        gc.freeze()  # the next collection need not walk the model
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        result: Result = getattr(self, f"_{case.activity}")(case)
        if self.on_gpu:
            # A graph's pool counts as reserved but not as allocated, so it is added here.
            pools = idle_in_pools(torch.cuda.current_device())
            result["peak_gib"] = (torch.cuda.max_memory_allocated() + pools) / GIB
        if contenders.is_ours(self.contender):  # it shows whether each option took effect
            result["facts"]["report"] = self.report.notes
        return [Record(case.group, case.label, self.contender, **result)]

    def _steps(self, case: ModelCase) -> Result:
        self._patch(options=True)
        batch, model = self._batch([case.length] * case.batch), MODELS[case.model]
        facts: Result = dict(loss=round(self._backward(batch).item(), 4), steps=case.repeats)
        if not math.isfinite(facts["loss"]):
            raise ArithmeticError(f"the loss is {facts['loss']}")
        if not model.dropout and "num_experts" not in model.sizes:  # then all find one gradient
            named = [p for name, p in self.model.named_parameters() if "down_proj.lora_B" in name]
            facts["gradient"] = named[-1].grad.flatten()[:4096].tolist()
        step = self._stepper()
        # The first step creates the optimizer's state.
        for _ in range(WARM_UP_STEPS if self.on_gpu and self._captures_late() else 1):
            step(batch)
        times = [self._timed(lambda: step(batch)) for _ in range(case.repeats)]
        result: Result = dict(us=statistics.median(times), facts=facts)
        if not self.on_gpu:  # the process has run nothing larger
            result["peak_gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
        return result

    def _random_lengths(self, case: ModelCase) -> Result:
        """The mean of all steps, with every capture and compilation for a new length."""
        draw = partial(random.Random(0).randint, case.length // 6, case.length)
        batches = [
            self._batch([draw() for _ in range(case.batch)], n) for n in range(case.repeats + 2)
        ]
        step = self._stepper()
        for batch in batches[:2]:
            step(batch)
        self._patch(options=True)
        times = sorted(self._timed(partial(step, batch)) for batch in batches[2:])
        facts = dict(steps=len(times), slowest_s=[round(us / 1e6, 2) for us in times[-8:]])
        return dict(us=statistics.fmean(times), facts=facts)

    def _tokens(self, case: ModelCase) -> Result:
        """A whole generate() call, prompt included, over its new tokens."""
        self._patch(options=True)
        ours = contenders.is_ours(self.contender) and self.contender != EAGER
        replays = ours or self.contender == contenders.UNSLOTH
        # On a GPU an eager token costs as much as the prompt, so a shorter text will do.
        count = case.repeats // 16 if self.on_gpu and not replays else case.repeats
        first = self._timed(lambda: self._generate(case, count if self.on_gpu else 2))
        times = [self._timed(lambda: self._generate(case, count)) for _ in range(2)]
        facts = dict(tokens=count, first_call_s=round(first / 1e6, 2))
        return dict(us=statistics.fmean(times) / count, facts=facts)

    def _startup(self, case: ModelCase) -> list[Record]:
        """What a user waits for once: `patch`, and the first steps on a cold Triton cache."""
        self.model = loaders.build(self.contender, MODELS[case.model], self.device).train()
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TRITON_CACHE_DIR"] = cache

            def timed(label: str, *works: Callable[[], object]) -> Record:
                before = len(list(Path(cache).rglob("*.cubin")))
                us = max(map(self._timed, works))
                facts = {"compiled": len(list(Path(cache).rglob("*.cubin"))) - before}
                return Record(case.group, label, self.contender, us, facts=facts)

            def step(more: int) -> Callable[[], object]:
                return partial(self._backward, self._batch([case.length + more] * case.batch))

            return [
                timed(case.label, lambda: safeq.patch(self.model)),
                timed("first step", step(0)),
                timed("step of a new length", step(-1), step(-15), step(16)),
            ]

    def _loading(self, case: ModelCase) -> list[Record]:
        """Peak memory, beside the loaded model's size and that of one block's dense experts."""
        model = MODELS[case.model]
        with checkpoints.on_disk(model) as folder:

            def load() -> None:
                self.model = loaders.load(folder, self.contender, model, self.device)

            peak: list[float] = []
            us = self._timed(lambda: peak.append(added_memory(load, self.device)))
            stacks = checkpoints.expert_windows(self.model.config, self.device)
            sizes = dict(
                file_gib=Path(folder, "model.safetensors").stat().st_size,
                loaded_gib=sum(tensor.nbytes for tensor in self.model.state_dict().values()),
                block_gib=sum(stack.nbytes for stack in stacks.values()),
            )
        facts = {name: float(f"{size / GIB:.4g}") for name, size in sizes.items()}
        return [Record(case.group, case.label, self.contender, us, peak_gib=peak[0], facts=facts)]

    def _patch(self, options: bool) -> None:
        if contenders.is_ours(self.contender):
            chosen = contenders.patch_options(self.contender) if options else {"graphs": False}
            self.report = safeq.patch(self.model, **chosen)

    def _captures_late(self) -> bool:
        options = contenders.patch_options(self.contender)
        return contenders.is_ours(self.contender) and "graphs" not in options

    def _batch(self, lengths: list[int], seed: int = 0) -> Batch:
        """Right-padded to the longest sequence, as a collator would."""
        generator = torch.Generator().manual_seed(seed)
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        ids = (
            torch.randint(
                checkpoints.FIRST_WORD,
                self.model.config.vocab_size,
                mask.shape,
                generator=generator,
            )
            * mask
        )
        batch = dict(input_ids=ids, attention_mask=mask.long(), labels=ids.where(mask, -100))
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def _backward(self, batch: Batch) -> torch.Tensor:
        options = dict(use_cache=False)
        if "liger" in self.contender and batch["input_ids"].numel() <= SHORT:
            options["skip_logits"] = False  # its fused loss reads the head once for each chunk
        with torch.autocast(self.device.type, torch.bfloat16, self.autocasts):
            loss = self.model(**batch, **options).loss
        loss.backward()
        return loss.detach()

    def _stepper(self) -> Callable[[Batch], None]:
        trained = [p for p in self.model.parameters() if p.requires_grad]
        # So small a rate that every case meets the same adapters.
        optimizer = torch.optim.AdamW(trained, lr=1e-9, fused=True)

        def step(batch: Batch) -> None:
            self._backward(batch)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def _generate(self, case: ModelCase, count: int) -> None:
        prompt = self._batch([case.length] * case.batch)
        del prompt["labels"]
        text = self.model.generate(
            **prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False, use_cache=True
        )
        if text.shape != (case.batch, case.length + count):
            raise ValueError(f"generate() returned the shape {tuple(text.shape)}")

    def _timed(self, work: Callable[[], object]) -> float:
        return timers.stopwatch(work, self.device)
