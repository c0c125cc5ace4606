"""The options of `patch`, which `load` and `safeq run` pass on to it."""

import dataclasses
import numbers
from typing import Any, Literal, get_args

Graphs = bool | Literal["auto"]
Matmul = Literal["int8-backward", "int8"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Making one raises for a value that `patch` does not take."""

    dedup: bool = True
    fuse: bool = True
    graphs: Graphs = "auto"
    matmul: Matmul | None = None
    memory: float | None = None

    def __post_init__(self) -> None:
        for name in ("dedup", "fuse"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        if not (isinstance(self.graphs, bool) or self.graphs == "auto"):
            raise TypeError(f'graphs must be "auto", True or False, not {self.graphs!r}.')
        if self.matmul is not None and self.matmul not in get_args(Matmul):
            raise ValueError(
                f'matmul must be None, "int8-backward" or "int8", not {self.matmul!r}.'
            )
        if self.memory is not None:
            object.__setattr__(self, "memory", _share(self.memory))


def take_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove `patch`'s options from `keywords`, check them, and return those that were given."""
    names = [field.name for field in dataclasses.fields(Options)]
    given = {name: keywords.pop(name) for name in names if name in keywords}
    Options(**given)
    return given


def _share(memory: object) -> float:
    wanted = "a share of the device's memory, above 0 and at most 1, such as 0.9"
    if isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(f"memory is {memory!r}, but must be a number: {wanted}.")
    if not 0 < float(memory) <= 1:
        raise ValueError(f"memory is {memory!r}, but must be {wanted}.")
    return float(memory)
