"""Rotated int8 where it is faster than the 16-bit product, which only timing both can tell."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from safeq.backends.dispatch import dispatcher
from safeq.backends.profile import capturing, synchronize
from safeq.ops.plans import Plan
from safeq.weights import Format

Matmul = Literal["int8-backward", "int8"]

_MARGIN = 1.05  # by which int8 must win, since it costs accuracy
_ROUNDS, _CALLS = 2, 3


class Race(NamedTuple):
    """The products that share one verdict. The adapter has no say, so that B = 0 changes no bit."""

    device: torch.device
    format: Format
    dtype: torch.dtype
    transposed: bool
    most_rows: int  # a power of two, for the lengths above half of it; 0 for all


class Verdict(NamedTuple):
    tile: int | None  # the fastest, or None if the usual product stays
    reason: str


def seconds(device: torch.device, run: Callable[[], None]) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(_CALLS):
        run()
    synchronize(device)
    return time.perf_counter() - start


@dataclass(frozen=True, slots=True)
class Raced:
    """The first call times every plan on its own operands, so that no more memory is needed."""

    race: Race
    usual: Plan
    in_int8: tuple[Plan, ...]  # one for each tile

    def run(self, *operands: Any) -> None:  # type: ignore[override]
        verdict = dispatcher.races.get(self.race)
        if verdict is None and not capturing(self.race.device):
            verdict = dispatcher.races.setdefault(self.race, self._time(operands))
        tile = None if verdict is None else verdict.tile
        (self.usual if tile is None else self.in_int8[tile]).run(*operands)

    def _time(self, operands: tuple[Any, ...]) -> Verdict:
        runs = [partial(plan.run, *operands) for plan in (self.usual, *self.in_int8)]
        rounds = [[seconds(self.race.device, run) for run in runs] for _ in range(_ROUNDS)]
        usual, *tiles = map(min, zip(*rounds, strict=True))
        speed = usual / min(tiles)
        tile = tiles.index(min(tiles)) if speed >= _MARGIN else None
        return Verdict(tile, f"int8 was {speed:.2f} times as fast")

    def describe(self) -> str:
        return f"the faster of {self.in_int8[0].describe()} and {self.usual.describe()}"


def verdicts(formats: Collection[Format]) -> Iterator[str]:
    """One line for each race that weights of these formats have had."""
    for race, verdict in list(dispatcher.races.items()):
        if race.format in formats:
            shape = f"{race.format.in_features}>{race.format.out_features}"
            rows = f", {race.most_rows // 2 + 1} to {race.most_rows} rows" * (race.most_rows > 0)
            direction = "backward" if race.transposed else "forward"
            dtype = str(race.dtype).removeprefix("torch.")
            outcome = f"stays in {dtype}" if verdict.tile is None else "runs in int8"
            yield f"{shape} {direction} on {race.device}{rows}: {outcome} ({verdict.reason})"
