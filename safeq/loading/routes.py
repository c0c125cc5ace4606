"""Which of a model's parameters each key of a checkpoint goes to, by transformers' own rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)


class Route(NamedTuple):
    names: list[str]  # one saved tensor can become several parameters
    converter: WeightConverter | None  # None if it is only renamed
    pattern: str | None  # that of the converter's sources which the key matches


class Routes:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        conversions = get_model_conversion_mapping(model, key_mapping)
        self.renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self.converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self.by_source = {source: c for c in self.converters for source in c.source_patterns}
        self.expected, self.prefix = model.state_dict(), model.base_model_prefix

    def of(self, key: str) -> Route | None:
        """None if the model has no place for the key."""
        within = self.prefix, self.expected
        name, pattern = rename_source_key(key, self.renamings, self.converters, *within)
        if name not in self.expected:
            name, pattern = rename_source_key(key, [], [], *within)
        if name not in self.expected:
            return None
        converter = self.by_source.get(pattern or "")
        first, *others = converter.target_patterns if converter else [name]
        return Route([name, *(name.replace(first, other) for other in others)], converter, pattern)


def only_lines_up(operations: Sequence[ConversionOps]) -> bool:
    """Whether a converter does no more than put experts' saved matrices in a row."""
    steps = [(type(step), getattr(step, "dim", None)) for step in operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
