"""What the report says about `graphs`, `memory` and `matmul`."""

import dataclasses
import sys
from collections.abc import Iterator

from torch import nn

from safeq import ops
from safeq.blocks.block import is_ordinary
from safeq.blocks.budget import CHECKPOINTING_OFF
from safeq.blocks.model import ModelWrapper, stacks_of, wrappers_in
from safeq.graphs.cache import ReplayCounts
from safeq.nn import QuantizedLinear
from safeq.options import Options
from safeq.private.transformers import CHECKPOINT_FUNCTION
from safeq.report import counted
from safeq.weights import last_weight

_OFF = Options(dedup=False, fuse=False, graphs=False)
_NO_BLOCKS = "the model has no blocks that transformers can checkpoint"
_NO_GPU = "the model is not on a CUDA device"
_PRODUCTS = {"int8-backward": "backward product", "int8": "forward and backward products"}


def describe(model: nn.Module) -> list[str]:
    """What each option has done so far, or will do, and why some calls went without it."""
    lines = list(_matmul(model))
    for wrapper in wrappers_in(model):
        lines += [line for each in wrapper.optimizations for line in each.describe()]
        if wrapper.options.graphs is True or (wrapper.options.graphs and _has_a_use(wrapper)):
            lines += [*_training(wrapper), *_generation(wrapper)]
        if wrapper.options.memory is not None:
            lines += _memory(wrapper, wrapper.options.memory)
    return lines


def options_of(model: nn.Module) -> Options:
    """The options that are in effect."""
    options = next((wrapper.options for wrapper in wrappers_in(model)), _OFF)
    matmul = next((layer.matmul for layer in _int8_layers(model)), None)
    return dataclasses.replace(options, matmul=matmul)


def unused_options(model: nn.Module) -> list[str]:
    """Those of "graphs" and "memory" that are off, and would take effect on the model as it is."""
    options = options_of(model)
    blocks = [block for blocks in stacks_of(model).values() for block in blocks]
    checkpoints = [vars(b).get(CHECKPOINT_FUNCTION) for b in blocks if b.gradient_checkpointing]
    if not (blocks and all(map(is_ordinary, checkpoints))):
        return []
    devices = {parameter.device.type for block in blocks for parameter in block.parameters()}
    measured = devices <= ({"cuda", "cpu"} if sys.platform == "linux" else {"cuda"})
    helps = {
        "graphs": not options.graphs and devices == {"cuda"},
        "memory": options.memory is None and bool(checkpoints) and measured,
    }
    return [name for name, would in helps.items() if would]


def _training(wrapper: ModelWrapper) -> Iterator[str]:
    counts = wrapper.features.counters.training
    if counts.replayed or counts.waited or counts.eager:
        yield from _replays(counts, "in training", "block call", "block call")
    elif not (wrapper.blocks and wrapper.is_on_gpu()):
        reason = _NO_GPU if wrapper.blocks else _NO_BLOCKS
        yield f"CUDA graphs are off in training, because {reason}."
    else:
        blocks = counted(len(wrapper.blocks), "block")
        yield f"CUDA graphs will replay {blocks} in training{_condition(wrapper)}."


def _generation(wrapper: ModelWrapper) -> Iterator[str]:
    counts = wrapper.features.counters.generation
    if counts.replayed or counts.waited or counts.eager:
        yield from _replays(counts, "in generation", "decoding step", "generate() call")
    elif wrapper.generations and wrapper.is_on_gpu():
        yield f"CUDA graphs will replay the decoding step in generation{_condition(wrapper)}."
    elif wrapper.generations:
        yield f"CUDA graphs are off in generation, because {_NO_GPU}."


def _condition(wrapper: ModelWrapper) -> str:
    return ", where that pays" if wrapper.options.graphs == "auto" else ""


def _replays(counts: ReplayCounts, where: str, unit: str, eager_unit: str) -> Iterator[str]:
    if counts.replayed:
        captures = counted(counts.captured, "capture")
        yield f"CUDA graphs replayed {counted(counts.replayed, unit)} {where}, from {captures}."
    else:
        yield f"CUDA graphs replayed nothing {where}."
    if counts.recomputed:
        calls = counted(counts.recomputed, unit)
        yield f"  {calls} recomputed the activations, to need no more memory than without graphs."
    if counts.waited:
        yield f"  {counted(counts.waited, unit)} ran without a graph until a capture would pay."
    for reason, count in counts.eager.most_common():
        yield f"  {counted(count, eager_unit)} ran without a graph: {reason}."


def _memory(wrapper: ModelWrapper, share: float) -> Iterator[str]:
    counts, option = wrapper.features.counters.memory, f"memory={share}"
    checkpointed = sum(bool(each.block.gradient_checkpointing) for each in wrapper.blocks)
    if counts.calls:
        yield (
            f"{option}: {counts.last_kept} of {counts.last_calls} blocks kept their activations in "
            f"the last step ({counts.kept:,} of {counts.calls:,} in all steps). "
            "Any others were recomputed."
        )
    elif counts.refused:
        yield f"{option}: no block has kept its activations."
    elif checkpointed:
        yield (
            f"{option}: of {counted(checkpointed, 'checkpointed block')}, those that fit in "
            f"{share:.0%} of the memory will keep their activations."
        )
    else:
        yield f"{option} does nothing: {CHECKPOINTING_OFF if wrapper.blocks else _NO_BLOCKS}."
    for reason, count in counts.refused.most_common():
        yield f"  {counted(count, 'block call')} had to be recomputed: {reason}."


def _matmul(model: nn.Module) -> Iterator[str]:
    layers = _int8_layers(model)
    for matmul, products in _PRODUCTS.items():
        if count := sum(layer.matmul == matmul for layer in layers):
            yield (
                f"matmul={matmul!r}: the {products} of {count} linear layers, in rotated int8. "
                "On a GPU, only for long inputs, and where the first call finds that faster."
            )
    formats = {weight.format for weight in filter(None, map(last_weight, layers))}
    yield from (f"  {line}" for line in ops.autotune_results(formats))


def _int8_layers(model: nn.Module) -> list[QuantizedLinear]:
    return [m for m in model.modules() if isinstance(m, QuantizedLinear) and m.matmul]


def _has_a_use(wrapper: ModelWrapper) -> bool:
    """Nobody asked for "auto", so it says nothing where graphs cannot exist."""
    return bool(wrapper.blocks or wrapper.generations) and wrapper.is_on_gpu()
