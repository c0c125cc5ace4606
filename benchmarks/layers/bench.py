"""One contender's side of a layer benchmark: build the case, check it, then time it on request."""

import gc
import math
from collections.abc import Callable
from typing import Any

import torch

import safeq
from benchmarks import contenders, timers
from benchmarks.layers import calls, catalog, checks, stacks
from benchmarks.layers.cases import Case
from benchmarks.layers.checks import Expected
from safeq import backends

DEEPEST_STACK = 64
CPU_STACK = 2

# A contender's results, what they should be, and a function that times it.
Trial = tuple[list[torch.Tensor], list[Expected], Callable[[], float]]


class Bench:
    def __init__(self, contender: str, device: torch.device) -> None:
        self.contender, self.device = contender, device
        self.sample: Callable[[], float]  # microseconds a call, for the prepared case
        self._built: tuple[Case, stacks.Stack] | None = None

    def prepare(self, case: Case) -> dict[str, Any]:
        """Make `sample` time this case. Returns the error that the check found, and what ran."""
        self.sample = float  # frees the last case
        trial = {"copy": self._copying, "merge": self._merging}.get(case.group, self._repeating)
        with backends.record() as launched:
            results, expected, sample = trial(case)
        limit = checks.tolerance(self.contender, case)
        error = checks.verify(results, expected, limit, case.dropout)
        self.sample = sample
        return dict(error=error, facts=kernels(launched))

    def _repeating(self, case: Case) -> Trial:
        depth = self._depth(case)
        step, expect = self._workload(case, depth)
        timer: timers.Timer
        if self.device.type == "cpu" or case.group == "host":
            timer = timers.HostTimer(step, self.device)
        elif catalog.waits_for_host(self.contender, case):
            timer = timers.KernelTimer(step)
        else:
            timer = timers.ReplayTimer(step)
        return timer.results[-1], expect(), lambda: timer.sample() / depth

    def _copying(self, case: Case) -> Trial:
        """The faster of a memcpy and a kernel. Eager, since a graph's memcpy is a fifth slower."""
        source = torch.randn(case.weights, device=self.device, dtype=case.dtypes.compute)
        target, repeats = source.clone(), 8

        def timed(copy: Callable[[], object]) -> float:
            copy()
            return timers.stopwatch(lambda: [copy() for _ in range(repeats)], self.device) / repeats

        copies = [lambda: target.copy_(source), lambda: torch.mul(source, 1, out=target)]
        return [target], [Expected("copy", source)], lambda: min(map(timed, copies))

    def _merging(self, case: Case) -> Trial:
        depth = 4

        def sample() -> float:
            model = self._build(case, depth).model
            return (
                timers.stopwatch(lambda: calls.merge(self.contender, case, model), self.device)
                / depth
            )

        stack = self._build(case, depth)
        x = torch.randn(16, case.in_features, device=self.device, dtype=case.dtypes.inputs)
        with torch.no_grad():
            result = calls.merge(self.contender, case, stack.model).layers[-1](x)
        return [result], checks.expect(stack.exact, x, None), sample

    def _depth(self, case: Case) -> int:
        """So many layers that a pass over them moves four times the L2 cache."""
        if self.device.type == "cpu":
            return CPU_STACK
        cache = torch.cuda.get_device_properties(self.device).L2_cache_size
        return min(math.ceil(4 * cache / case.bytes_moved), DEEPEST_STACK)

    def _build(self, case: Case, depth: int) -> stacks.Stack:
        stack = stacks.build(case, depth, self.device)
        if contenders.is_ours(self.contender):
            safeq.patch(stack.model)
        else:
            contenders.set_repacking(stack.model, self.contender)
        return stack

    def _stack(self, case: Case, depth: int) -> stacks.Stack:
        """Neighbouring cases differ only in their rows, and share their layers."""
        key = case._replace(rows=0)
        if self._built is None or self._built[0] != key or len(self._built[1].layers) < depth:
            self._built = None
            gc.collect()  # a bitsandbytes layer and its weight refer to each other
            torch.cuda.empty_cache()  # the other contenders need the memory
            self._built = key, self._build(case, depth)
        return self._built[1]

    def _workload(self, case: Case, depth: int) -> tuple[timers.Step, Callable[[], list[Expected]]]:
        """A pass over `depth` layers, and what each of them should give."""
        _, layers, exact = self._stack(case, depth)
        chosen = list(layers)[:depth]
        if case.group == "dequantize":
            dequantizers = [calls.dequantize(self.contender, case, layer) for layer in chosen]
            return (
                lambda: [[run()] for run in dequantizers],
                lambda: [Expected("weight", exact.weight)],
            )
        forwards = [calls.forward(self.contender, case, layer, exact) for layer in chosen]
        trained = [[p for p in layer.parameters() if p.requires_grad] for layer in chosen]
        dtype = case.dtypes.inputs
        if self.contender == contenders.FLOOR:
            exact, trained = exact._replace(A=None, B=None), [[] for _ in chosen]
            dtype = case.dtypes.compute
        # Generation has a token for each sequence, training has whole sequences.
        tokens = (1, case.rows) if case.group == "training" else (case.rows, 1)
        x = torch.randn(*tokens, case.in_features, device=self.device, dtype=dtype)
        if case.group != "training":
            return _inference(case, forwards, x), lambda: checks.expect(exact, x, None)
        dy = torch.randn(*tokens, case.out_features, device=self.device, dtype=dtype)
        return _training(case, forwards, trained, x, dy), lambda: checks.expect(exact, x, dy)


def kernels(launched: list[tuple[str, str]]) -> dict[str, str]:
    """A record's facts about what safeq launched."""
    names = " ".join(dict.fromkeys(f"{kernel}:{backend}" for kernel, backend in launched))
    return {"kernels": names} if names else {}


def autocast(case: Case, device: torch.device) -> torch.autocast:
    # Casts that autocast has cached would be missing from a graph.
    return torch.autocast(device.type, torch.bfloat16, case.dtypes.autocast, cache_enabled=False)


def _inference(case: Case, forwards: list[calls.Forward], x: torch.Tensor) -> timers.Step:
    no_grad, precision = torch.no_grad(), autocast(case, x.device)

    def step() -> timers.Results:
        with no_grad, precision:
            return [[forward(x)] for forward in forwards]

    return step


def _training(
    case: Case,
    forwards: list[calls.Forward],
    trained: list[list[torch.nn.Parameter]],
    x: torch.Tensor,
    dy: torch.Tensor,
) -> timers.Step:
    """Every layer forward, then one backward pass for all, as in a model."""

    def step() -> timers.Results:
        # A leaf for each layer, or autograd would also add up their input gradients.
        leaves = [[x.detach().requires_grad_(), *adapter] for adapter in trained]
        with autocast(case, x.device):
            outputs = [forward(own[0]) for forward, own in zip(forwards, leaves, strict=True)]
        flat = [leaf for own in leaves for leaf in own]
        grads = iter(torch.autograd.grad(outputs, flat, [dy] * len(outputs)))
        return [
            [output.detach(), *(next(grads) for _ in own)]
            for output, own in zip(outputs, leaves, strict=True)
        ]

    return step
