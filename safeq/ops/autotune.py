"""Autotuning: rotated int8 serves only where it is timed to be faster than the 16-bit matmul."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from safeq.backends.device import capturing, synchronize
from safeq.backends.dispatch import dispatcher
from safeq.backends.launch import Launch
from safeq.ops.plans import Plan
from safeq.weights import Format

_MARGIN = 1.05  # by which int8 must win, since it costs accuracy
_ROUNDS, _CALLS = 2, 3


class AutotuneKey(NamedTuple):
    """The matmuls that share one result. The adapter has no say, so that B = 0 changes no bit."""

    device: torch.device
    format: Format
    dtype: torch.dtype
    transposed: bool
    most_rows: int  # a power of two, for the lengths above half of it; 0 for all
    others: tuple[int, ...] = ()  # the out_features of the weights that share its launch


class AutotuneResult(NamedTuple):
    tile: int | None  # the fastest, or None if the usual matmul stays
    reason: str


def seconds(device: torch.device, run: Callable[[], None]) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(_CALLS):
        run()
    synchronize(device)
    return time.perf_counter() - start


@dataclass(frozen=True, slots=True)
class Autotuned:
    """The first call times every plan on its own operands, so that no more memory is needed."""

    key: AutotuneKey
    usual: Plan
    in_int8: tuple[Plan, ...]  # one for each tile

    def run(self, launch: Launch) -> None:
        result = dispatcher.autotuned.get(self.key)
        if result is None and not capturing(self.key.device):
            result = dispatcher.autotuned.setdefault(self.key, self._time(launch))
        tile = None if result is None else result.tile
        (self.usual if tile is None else self.in_int8[tile]).run(launch)

    def _time(self, launch: Launch) -> AutotuneResult:
        runs = [partial(plan.run, launch) for plan in (self.usual, *self.in_int8)]
        rounds = [[seconds(self.key.device, run) for run in runs] for _ in range(_ROUNDS)]
        usual, *tiles = map(min, zip(*rounds, strict=True))
        speed = usual / min(tiles)
        tile = tiles.index(min(tiles)) if speed >= _MARGIN else None
        return AutotuneResult(tile, f"int8 was {speed:.2f} times as fast")

    def describe(self) -> str:
        return f"{self.in_int8[0].describe()}, or if that is not faster, {self.usual.describe()}"


def autotune_results(formats: Collection[Format]) -> Iterator[str]:
    """One sentence for each choice that was made for weights of these formats."""
    for key, result in list(dispatcher.autotuned.items()):
        if key.format in formats:
            direction = "backward" if key.transposed else "forward"
            outputs = " + ".join(map(str, (key.format.out_features, *key.others)))
            shape = f"{key.format.in_features} inputs and {outputs} outputs"
            most = key.most_rows
            tokens = f" for {most // 2 + 1} to {most} tokens" if most else ""
            dtype = str(key.dtype).removeprefix("torch.")
            outcome = f"stays in {dtype}" if result.tile is None else "runs in int8"
            subject = f"On {key.device}, the {direction} matmul of layers with {shape}"
            yield f"{subject} {outcome}{tokens}: {result.reason}."
