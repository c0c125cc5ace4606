"""Which of a model's parameters a checkpoint holds, and in which form, by its headers alone."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from safeq.errors import CheckpointError
from safeq.experts.packing import STATE_SUFFIXES
from safeq.experts.saving import builds_stacks
from safeq.loading.routes import Routes


@dataclass
class Contents:
    """Parameters, by the model's own names."""

    held: set[str] = field(default_factory=set)  # in any form and shape
    dense: set[str] = field(default_factory=set)
    packed: set[str] = field(default_factory=set)
    by_expert: set[str] = field(default_factory=set)  # packed, in several pieces
    converted: set[str] = field(default_factory=set)  # packed, under a converter of transformers'


def survey(
    model: Any, files: list[str], key_mapping: dict[str, str] | None, weights_only: bool
) -> Contents:
    headers: dict[str, torch.Tensor] = {}
    for file in files:
        headers |= load_state_dict(file, map_location="meta", weights_only=weights_only)
    routes = Routes(model, key_mapping)

    contents = Contents()
    for key, tensor in headers.items():
        if key.endswith(STATE_SUFFIXES) or (route := routes.of(key)) is None:
            continue
        (name, *others), converter = route.names, route.converter
        names, expected = {name, *others}, routes.expected[name]
        contents.held.update(names)
        as_bytes = expected.is_floating_point() and tensor.dtype in (torch.uint8, torch.int8)
        if as_bytes or any(key + suffix in headers for suffix in STATE_SUFFIXES):
            if converter and (others or not builds_stacks(converter)):
                raise rearranged(name)
            contents.converted.update(names if converter else ())
            contents.by_expert.update(names & contents.packed)
            contents.packed.update(names)
        elif converter or tensor.shape == expected.shape:
            contents.dense.update(names)  # left dense, another shape gets transformers' own check
    return contents


def rearranged(name: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint holds {name} quantized, in a layout that transformers would have to "
        "rearrange. Load the model's 16-bit checkpoint."
    )
