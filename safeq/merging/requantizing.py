"""Rounding the adapters into a model's quantized weights, one layer after the other."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import torch
from peft import PeftMixedModel, PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from safeq.merging import journal, layers, refusals
from safeq.nn import merge_steps
from safeq.nn.dense import unmerged
from safeq.nn.merge_steps import base_of, naming_layer
from safeq.nn.merged import MergeTarget
from safeq.nn.terms import merged_bias
from safeq.weights import GuardedLayer, current_weight, release, replace_weight
from safeq.weights.stock import copy_parameter


@contextmanager
def adapters_rounded_in(model: nn.Module, names: list[str] | None, saves: bool) -> Iterator[None]:
    """Put the adapters into the weights, and take them out again if this or the block fails.

    The block must remove the adapter layers. Each old weight is let go as soon as it is replaced.
    """
    places = list(_places(model, "", set()))
    for path, layer in places:
        with naming_layer(path):
            refusals.check_layer(layer, names, saves)
            refusals.check_stays_quantized(layer, names)
    if not places:
        raise ValueError(
            "The model has no quantized weights to merge into. Load its base with a "
            "BitsAndBytesConfig, or call safeq.merge(model) for a dense model."
        )
    holders = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    with tempfile.TemporaryFile(buffering=0) as file, ExitStack() as always, ExitStack() as undo:
        for path, layer in places:
            for target, adapted in _targets(layer):
                if not isinstance(target, GuardedLayer):
                    always.callback(release, target)
                with naming_layer(path), torch.inference_mode(False), torch.no_grad():
                    shared = holders[id(target.weight)] > 1
                    _round_in(target, adapted, names, shared, file, undo)
        yield
        undo.pop_all()


def _places(module: nn.Module, path: str, seen: set[nn.Module]) -> Iterator[tuple[str, Any]]:
    """Each module that will stay quantized, or the outermost adapter layer around it."""
    if module in seen:
        return
    seen.add(module)
    if isinstance(module, PeftModel | PeftMixedModel | BaseTuner):  # no part of a layer's name
        yield from _places(
            module.model if isinstance(module, BaseTuner) else module.base_model, path, seen
        )
        return
    if layers.stays_quantized(base_of(module)):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _places(child, f"{path}.{name}".lstrip("."), seen)


def _targets(layer: Any) -> list[tuple[Any, list[Any]]]:
    """Each linear layer or stack of experts, with the adapter layers that act on it."""
    base, around = base_of(layer), layers.adapter_layers(layer)
    if isinstance(base, layers.BITSANDBYTES_LAYERS):
        return [(base, around)]
    return [(stack, [a for a in around if a.merge_target() is stack]) for stack in base.stacks()]


def _round_in(
    target: Any,
    adapted: list[Any],
    names: list[str] | None,
    shared: bool,
    file: IO[bytes],
    undo: ExitStack,
) -> None:
    old = current_weight(target)
    assert old is not None
    total, bias = unmerged(target)
    total = total.plus(*(s for layer in adapted for s in merge_steps.pending_steps(layer, names)))
    if not total.steps:
        return
    new = total.quantized()
    rebuild = journal.note(file, old, new)
    # These run from the last to the first.
    if isinstance(target, MergeTarget):
        undo.callback(target.restore_merge, target.merge_state())
        target.restore_merge({})
    if shared:
        undo.callback(target.register_parameter, "weight", target.weight)
        copy_parameter(target)
    undo.callback(lambda: replace_weight(target, rebuild()))
    replace_weight(target, new)
    if any(step.bias is not None for step in total.steps):
        undo.callback(setattr, target, "bias", target.bias)
        layers.rebind(target, bias=merged_bias(bias, total.steps))
