"""Which of a model's parameters a checkpoint holds, and in which form, by its headers alone."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from safeq.errors import CheckpointError
from safeq.experts.packing import STATE_SUFFIXES
from safeq.experts.saving import builds_stacks


@dataclass
class Contents:
    """Parameters, by the model's own names."""

    dense: set[str] = field(default_factory=set)
    packed: set[str] = field(default_factory=set)
    by_expert: set[str] = field(default_factory=set)  # packed, in several pieces


def survey(
    model: Any, files: list[str], key_mapping: dict[str, str] | None, weights_only: bool
) -> Contents:
    headers: dict[str, torch.Tensor] = {}
    for file in files:
        headers |= load_state_dict(file, map_location="meta", weights_only=weights_only)
    conversions = get_model_conversion_mapping(model, key_mapping)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    by_source = {source: c for c in converters for source in c.source_patterns}
    expected, prefix = model.state_dict(), model.base_model_prefix

    contents = Contents()
    for key, tensor in headers.items():
        if key.endswith(STATE_SUFFIXES):
            continue
        name, pattern = rename_source_key(key, renamings, converters, prefix, expected)
        if name not in expected:
            name, pattern = rename_source_key(key, [], [], prefix, expected)
        if name not in expected:
            continue
        # One saved tensor can become several parameters, of which `name` is the first.
        converter = by_source.get(pattern or "")
        first, *others = converter.target_patterns if converter else [name]
        names = {name, *(name.replace(first, other) for other in others)}
        as_bytes = expected[name].is_floating_point() and tensor.dtype in (torch.uint8, torch.int8)
        if as_bytes or any(key + suffix in headers for suffix in STATE_SUFFIXES):
            if converter and (others or not builds_stacks(converter)):
                raise rearranged(name)
            contents.by_expert.update(names & contents.packed)
            contents.packed.update(names)
        elif pattern is not None or tensor.shape == expected[name].shape:
            contents.dense.update(names)  # left dense, another shape gets transformers' own check
    return contents


def rearranged(name: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint holds {name} quantized, in a layout that transformers would have to "
        "rearrange. Load the model's 16-bit checkpoint."
    )
