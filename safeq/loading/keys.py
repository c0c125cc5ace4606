"""Which of a model's parameters each key of a checkpoint goes to, and which ones it lacks.

The rules are transformers' own, and only the files' headers are read.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict

from safeq.errors import CheckpointError
from safeq.experts.interface import STACK_NAMES, builds_stacks
from safeq.loading.encodings import Encoding, Fp8, Packed
from safeq.private.transformers import optional_keys
from safeq.weights.bnb.stacks import STATE_SUFFIXES

# The ends of the names of the heads that peft trains in full.
HEADS = ("classifier", "score", "qa_outputs")
# What transformers keeps inside a base model for some tasks only, so valid checkpoints lack it.
_OF_A_TASK = {"pooler", "mask_token", "masked_spec_embed"}
_MOST_NAMED = 3


class Target(NamedTuple):
    names: list[str]  # one saved tensor can become several parameters
    converter: WeightConverter | None  # None if it is only renamed
    pattern: str | None  # that of the converter's sources which the key matches


class KeyMap:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        conversions = get_model_conversion_mapping(model, key_mapping)
        self.renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self.converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self.by_source = {source: c for c in self.converters for source in c.source_patterns}
        self.expected, self.prefix = model.state_dict(), model.base_model_prefix

    def keeps_together(self, key: str, suffixes: Sequence[str]) -> bool:
        """Whether the keys of a weight's parts are all renamed as its own is."""
        own, *parts = (rename_source_key(key + s, self.renamings, [])[0] for s in ("", *suffixes))
        return parts == [own + suffix for suffix in suffixes]

    def of(self, key: str) -> Target | None:
        """None if the model has no place for the key."""
        within = self.prefix, self.expected
        name, pattern = rename_source_key(key, self.renamings, self.converters, *within)
        if name not in self.expected:
            name, pattern = rename_source_key(key, [], [], *within)
        if name not in self.expected:
            return None
        converter = self.by_source.get(pattern or "")
        first, *others = converter.target_patterns if converter else [name]
        return Target([name, *(name.replace(first, other) for other in others)], converter, pattern)


def only_lines_up(operations: Sequence[ConversionOps]) -> bool:
    """Whether a converter does no more than put experts' saved matrices in a row."""
    steps = [(type(step), getattr(step, "dim", None)) for step in operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def pattern_for(source: str, suffix: str = "") -> str:
    """Anchored, or it would match a stack's bias, or a module whose name ends in "weight"."""
    return f"{source.removesuffix('$')}{suffix}$"


def weight_of(module: str) -> str:
    """For a module's name or pattern, which may end in its dot."""
    return f"{module}weight" if module.endswith(".") else f"{module}.weight"


@dataclass
class SavedParameters:
    """The parameters that a checkpoint holds, by the model's own names."""

    held: set[str] = field(default_factory=set)  # in any form and shape
    dense: set[str] = field(default_factory=set)
    packed: set[str] = field(default_factory=set)
    by_expert: set[str] = field(default_factory=set)  # packed, in several pieces
    scaled: set[str] = field(default_factory=set)  # dense, but saved in FP8
    converted: set[str] = field(default_factory=set)  # either, under a converter of transformers'
    # The sources of those, and whether they name modules rather than parameters.
    converters: dict[tuple[str, ...], bool] = field(default_factory=dict)


def scan_headers(
    model: Any,
    files: list[str],
    key_mapping: dict[str, str] | None,
    weights_only: bool,
    encoding: Encoding | None = None,
) -> SavedParameters:
    headers: dict[str, torch.Tensor] = {}
    for file in files:
        headers |= load_state_dict(file, map_location="meta", weights_only=weights_only)
    key_map = KeyMap(model, key_mapping)

    saved = SavedParameters()
    for key in encoding.parameters(headers) if encoding else ():
        assert encoding is not None
        found = [headers.pop(own, None) for own in encoding.keys_of(key)]
        if (target := key_map.of(key)) is not None:
            if not key_map.keeps_together(key, encoding.suffixes[:2]):
                raise rearranged(target.names[0])
            _add_published(saved, key, target, isinstance(encoding, Packed))
            if found[0] is not None and not target.converter and isinstance(encoding, Fp8):
                headers[key] = found[0]  # whose shape decides, as a dense weight's does
    for key, tensor in headers.items():
        if key.endswith(STATE_SUFFIXES) or (target := key_map.of(key)) is None:
            continue
        (name, *others), converter = target.names, target.converter
        names, expected = {name, *others}, key_map.expected[name]
        saved.held.update(names)
        as_bytes = expected.is_floating_point() and tensor.dtype in (torch.uint8, torch.int8)
        if as_bytes or any(key + suffix in headers for suffix in STATE_SUFFIXES):
            if converter and (others or not builds_stacks(converter)):
                raise rearranged(name)
            saved.converted.update(names if converter else ())
            saved.by_expert.update(names & saved.packed)
            saved.packed.update(names)
        elif converter or tensor.shape == expected.shape:
            saved.dense.update(names)  # left dense, another shape gets transformers' own check
    return saved


def _add_published(saved: SavedParameters, key: str, target: Target, packed: bool) -> None:
    names, converter = target.names, target.converter
    role = key.rpartition(".")[2]
    by_module = not (target.pattern or "").removesuffix("$").endswith(role)
    if converter is None:
        readable = role in ("weight", *STACK_NAMES)
    elif packed:
        readable = len(names) == 1 and only_lines_up(converter.operations)
    else:
        readable = not by_module or names[0].endswith(weight_of(converter.target_patterns[0]))
    if not readable:
        raise rearranged(names[0])
    saved.held.update(names)
    (saved.packed if packed else saved.scaled).update(names)
    if converter:
        saved.dense.update(() if packed else names)
        saved.converted.update(names)
        saved.converters[tuple(converter.source_patterns)] = by_module


def rearranged(name: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint holds {name} quantized, in a layout that transformers would have to "
        "rearrange. Load the model's 16-bit checkpoint."
    )


def refuse_missing(model: Any, held: Collection[str]) -> None:
    """Only a head may be new, and only in another class than the one that was saved."""
    same_class = type(model).__name__ in (model.config.architectures or ())
    lost = [
        name for name in missing_parameters(model, held) if not _may_be_new(model, name, same_class)
    ]
    if lost:
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        raise CheckpointError(
            f"The checkpoint lacks {', '.join(lost[:_MOST_NAMED])}{more}, which "
            f"{type(model).__name__} would draw at random. Only a new head may be missing. Save or "
            "download the checkpoint again, or check that the config and model_class are its own."
        )


def missing_parameters(model: Any, held: Collection[str]) -> list[str]:
    """The parameters that are held under none of their names, those of ties included."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ties = getattr(model, "all_tied_weights_keys", {})
    names = defaultdict(list)
    for name, parameter in parameters.items():
        names[parameters.get(ties.get(name, name), parameter)].append(name)
    saved, optional = model.state_dict().keys(), optional_keys(model)
    absent = (group for group in names.values() if not any(name in held for name in group))
    return [
        name
        for group in absent
        for name in group
        if name in saved and not any(re.search(pattern, name) for pattern in optional)
    ]


def _may_be_new(model: Any, name: str, same_class: bool) -> bool:
    top, *steps = name.split(".")
    of_a_task = _OF_A_TASK & {top, *steps}
    is_bare = model.base_model is model  # or it has no separate body, as T5 has none
    if same_class:  # a pooler that feeds a saved head was saved with it
        return bool(of_a_task if is_bare else of_a_task - {"pooler"})
    part = getattr(model, top)
    if is_bare:
        return bool(of_a_task) or top.endswith(HEADS) or part is model.get_output_embeddings()
    inside = any(isinstance(m, PreTrainedModel) for m in getattr(part, "modules", list)())
    return bool(of_a_task) or not (inside or part is model.base_model)
