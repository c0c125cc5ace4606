"""DoRA, and batches with four adapters, beside plain LoRA and beside stock's.

Each case is one model or one stack of layers for each contender, which holds all the adapters.
"""

import argparse
import gc
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor

import safeq
from benchmarks import contenders, timers
from benchmarks.contenders import PEFT, SAFEQ
from benchmarks.layers import checks, stacks
from benchmarks.layers.cases import Case
from benchmarks.models import loaders
from benchmarks.models.cases import EAGER, MODELS
from benchmarks.records import RESULTS, Record, Run, describe_machine
from safeq.cli.peak_memory import added_memory

TARGET = 1.15  # on a CPU, times LoRA's time
TOLERANCE = 0.05  # from stock's result, which for int8 has rounded activations
LORA, DORA, MIXED = "lora", "dora", "four adapters"
NAMES = ["default", "second", "third", "fourth"]
STACK_WEIGHTS = 2**26  # more than a CPU's caches hold
PROMPT, NEW_TOKENS = 8, 24


class Job(NamedTuple):
    activity: str  # "token", "forward", "step" or "checkpointed step"
    batch: int
    length: int
    feature: str

    def __str__(self) -> str:
        return f"{self.activity} {self.batch}x{self.length}"


MODEL_JOBS = [
    Job("token", 1, 1, DORA),
    Job("token", 4, 1, MIXED),
    Job("token", 16, 1, MIXED),
    Job("forward", 4, 64, MIXED),
    Job("step", 1, 128, DORA),
    Job("step", 2, 256, DORA),
    Job("checkpointed step", 2, 256, DORA),
]
LAYER_JOBS = [
    Job("forward", 1, 1, DORA),
    Job("forward", 4, 1, MIXED),
    Job("forward", 4, 64, MIXED),
    Job("step", 1, 128, DORA),
    Job("step", 2, 256, DORA),
]
LAYERS = [
    Case("forward", "8B", k, n, format=form, precision="mixed", rank=16)
    for k, n, form in [(4096, 4096, "nf4"), (4096, 14336, "nf4"), (4096, 4096, "int8")]
]


def add_adapters(model: Any, device: torch.device) -> Any:
    """Three more like the first, and a DoRA, all of which change the outputs."""
    first = model.peft_config["default"]
    options = dict(r=first.r, lora_alpha=first.lora_alpha, target_modules=first.target_modules)
    with device:
        for name in *NAMES[1:], DORA:
            model.add_adapter(name, peft.LoraConfig(**options, use_dora=name == DORA))
    generator = torch.Generator(device).manual_seed(2)
    for name, parameter in sorted(model.named_parameters()):
        values = parameter.data
        if "magnitude" in name:
            values.mul_(torch.empty_like(values).uniform_(0.9, 1.1, generator=generator))
        elif "lora_" in name:
            values.normal_(std=0.02, generator=generator)
    return model


def with_gradients(model: Any, forward: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
    """A forward and a backward pass. A and B then change, so that no norm serves two steps."""
    output = forward()
    trained = [p for p in model.parameters() if p.requires_grad]
    torch.autograd.grad(output, [*trained, *inputs], torch.ones_like(output))
    for parameter in trained:
        if parameter.ndim == 2:
            parameter.data[0, 0] += 1e-6
    return output.detach()


def keep_scales(layer: Any, inputs: Any) -> None:
    """On a CPU, stock's DoRA rebuilds an int8 weight, and the next call would lose its scales."""
    if layer.weight.SCB is None:
        layer.weight.CB = None


class WholeModel:
    jobs = MODEL_JOBS

    def __init__(self, name: str, contender: str, device: torch.device) -> None:
        self.model = add_adapters(loaders.build(contender, MODELS[name], device), device)

    def work(self, job: Job, options: dict[str, Any]) -> tuple[Callable[[], Tensor], int]:
        """What to time, which returns logits or a loss, and how many tokens or calls that is."""
        model, shape = self.model, (job.batch, PROMPT if job.activity == "token" else job.length)
        ids = torch.randint(3, 500, shape, generator=torch.Generator().manual_seed(0))
        ids = ids.to(model.device)
        if job.activity == "token":
            options = options | dict(
                attention_mask=torch.ones_like(ids), min_new_tokens=NEW_TOKENS,
                max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True,
            )  # fmt: skip
            return lambda: model.generate(input_ids=ids, **options).logits[0], NEW_TOKENS
        if job.activity == "forward":
            return lambda: model(ids, logits_to_keep=1, **options).logits, 1
        model.gradient_checkpointing_disable()
        if job.activity == "checkpointed step":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        loss = partial(model, ids, labels=ids, use_cache=False)
        return partial(with_gradients, model, lambda: loss().loss), 1


class Layers:
    jobs = LAYER_JOBS

    def __init__(self, case: Case, contender: str, device: torch.device) -> None:
        stack = stacks.build(case, max(STACK_WEIGHTS // case.weights, 1), device)
        contenders.set_repacking(stack.model, contender)
        self.model, self.layers = add_adapters(stack.model, device), stack.layers
        self.case, self.device = case, device
        if contender == PEFT and case.format == "int8":
            for layer in self.layers:
                layer.get_submodule("base_layer").register_forward_pre_hook(keep_scales)

    def work(self, job: Job, options: dict[str, Any]) -> tuple[Callable[[], Tensor], int]:
        shape = job.batch, job.length, self.case.in_features
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        x = x.to(self.device, self.case.dtypes.inputs).requires_grad_(job.activity == "step")

        def step(layer: Any) -> Tensor:
            return with_gradients(layer, partial(layer, x), x)

        call = step if job.activity == "step" else lambda layer: layer(x, **options)
        return lambda: [call(layer) for layer in self.layers][-1], len(self.layers)


Subject = WholeModel | Layers


def sample(subject: Subject, job: Job, feature: str, device: torch.device, first: bool) -> Any:
    """Microseconds a token or a call. The `first` gives a result and its added GiB instead."""
    subject.model.set_adapter(DORA if feature == DORA else NAMES[0])
    subject.model.train(training := job.activity.endswith("step"))
    names = NAMES * (job.batch // len(NAMES))
    work, count = subject.work(job, {"adapter_names": names} if feature == MIXED else {})
    with torch.set_grad_enabled(training):
        if first:
            result = work()
            return result.float(), added_memory(work, device)
        times: list[float] = []
        while sum(times) < timers.HostTimer.SAMPLE_SECONDS * 1e6:
            times.append(timers.stopwatch(work, device))
    return statistics.median(times) / count


def measure(
    label: str, job: Job, subjects: dict[str, Subject], device: torch.device, rounds: int
) -> Iterator[Record]:
    """safeq's entries take turns. Stock's DoRA takes many times as long, so it runs only once."""
    entries = [(name, feature) for name in subjects for feature in (LORA, job.feature)]
    firsts = {e: sample(subjects[e[0]], job, e[1], device, first=True) for e in entries}
    times: dict[tuple[str, str], list[float]] = {entry: [] for entry in entries}
    for turn in range(rounds):
        for name, feature in entries:
            if turn == 0 or name != PEFT:
                times[name, feature].append(sample(subjects[name], job, feature, device, False))
    for name, feature in entries:
        (result, peak), error = firsts[name, feature], None
        if name != PEFT and PEFT in subjects:
            expected = checks.Expected("the result", firsts[PEFT, feature][0])
            error = checks.verify([result], [expected], TOLERANCE, 0.0)
        pairs = zip(times[name, feature], times[name, LORA], strict=True)
        facts = {"over_lora": round(statistics.median(own / lora for own, lora in pairs), 3)}
        us = statistics.median(times[name, feature])
        yield Record("adapters", label, f"{name}, {feature}", us, error, peak, facts=facts)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters", description=__doc__)
    parser.add_argument("--cases", default="", help="a regular expression for their labels")
    parser.add_argument("--contenders", nargs="+", default=[SAFEQ, EAGER, PEFT])
    parser.add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--output", type=Path, help="default: in benchmarks/results/adapters/")
    options = parser.parse_args(arguments)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    run, missed = Run(describe_machine(device)), False
    builders: dict[str, Any] = {"SmolLM2-bf16": partial(WholeModel, "SmolLM2-bf16")}
    builders |= {case.label: partial(Layers, case) for case in LAYERS}

    for name, build in builders.items():
        labels = {job: f"{name} {job}" for job in build.func.jobs}
        labels = {job: label for job, label in labels.items() if re.search(options.cases, label)}
        names = [c for c in options.contenders if labels and contenders.can_run(c, device)]
        subjects = {c: build(c, device) for c in names if c != EAGER or build.func is WholeModel}
        for contender in filter(contenders.is_ours, subjects):
            safeq.patch(subjects[contender].model, **contenders.patch_options(contender))
        for job, label in labels.items():
            for record in measure(label, job, subjects, device, options.rounds):
                run.records.append(record)
                ratio, ours = record.facts["over_lora"], contenders.is_ours(record.contender)
                missed |= (over := ours and not run.on_gpu and ratio > TARGET)
                print(
                    f"{label:48} {record.contender:28} {(record.us or 0) / 1000:9.3f} ms "
                    f"{ratio:7.2f}x LoRA {record.peak_gib:6.2f} GiB{' MISSED' * over}",
                    flush=True,
                )
            run.save(options.output or RESULTS / "adapters" / f"{device.type}.json")
        subjects.clear()
        gc.collect()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
