"""Rounding the adapters stochastically into a model's quantized weights, one after the other.

A temporary file of the changed bytes can undo that, without a second model in memory.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from safeq.merging import checks, sites
from safeq.merging.dense import rebind
from safeq.merging.sites import naming_layer
from safeq.nn.merged import MergeTarget, merged_bias
from safeq.weights import GuardedLayer, QuantizedWeight, current_weight, release, replace_weight
from safeq.weights.bnb.write import copy_parameter

_PIECE = 1 << 22  # bytes that are compared at once


@contextmanager
def adapters_rounded_in(model: nn.Module, names: list[str] | None, saves: bool) -> Iterator[None]:
    """Put the adapters into the weights, and take them out again if this or the block fails.

    The block must remove the adapter layers. Each old weight is let go as soon as it is replaced.
    """
    places = sites.quantized_sites(model)
    for site, path in places.items():
        with naming_layer(path):
            checks.check_layer(site, names, saves)
            checks.check_stays_quantized(site)
    if not places:
        raise ValueError(
            "The model has no quantized weights to merge into. Load its base with a "
            "BitsAndBytesConfig, or call safeq.merge(model) for a dense model."
        )
    holders = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    with tempfile.TemporaryFile(buffering=0) as file, ExitStack() as always, ExitStack() as undo:
        for site, path in places.items():
            for target in sites.targets(site):
                if not isinstance(target, GuardedLayer):
                    always.callback(release, target)
                with naming_layer(path), torch.inference_mode(False), torch.no_grad():
                    shared = holders[id(target.weight)] > 1
                    _round_in(site, target, names, shared, file, undo)
        yield
        undo.pop_all()


def _round_in(
    site: nn.Module,
    target: Any,
    names: list[str] | None,
    shared: bool,
    file: IO[bytes],
    undo: ExitStack,
) -> None:
    old = current_weight(target)
    assert old is not None
    total, bias = sites.with_pending(site, target, names)
    if not total.terms:
        return
    new = total.quantized()
    rebuild = _log_changes(file, old, new)
    # These run from the last to the first.
    if isinstance(target, MergeTarget):
        undo.callback(target.restore_merge, target.merge_state())
        target.restore_merge({})
    if shared:
        undo.callback(target.register_parameter, "weight", target.weight)
        copy_parameter(target)
    undo.callback(lambda: replace_weight(target, rebuild()))
    replace_weight(target, new)
    if any(term.bias is not None for term in total.terms):
        undo.callback(setattr, target, "bias", target.bias)
        rebind(target, bias=merged_bias(bias, total.terms))


def _log_changes(
    file: IO[bytes], old: QuantizedWeight, new: QuantizedWeight
) -> Callable[[], QuantizedWeight]:
    """Append the bytes that `new` has changed to `file`. The result rebuilds `old` from `new`.

    A fine-tune changes a few bytes in a hundred, so this takes about a fifth of the weight's size.
    """
    start, tables = file.seek(0, 2), old.tables
    try:
        for before, after in zip(_pieces(old), _pieces(new), strict=True):
            changed = before != after
            np.save(file, np.packbits(changed.cpu().numpy()))
            np.save(file, before[changed].cpu().numpy())
    except OSError as error:
        raise OSError(
            f"Cannot write the temporary file that would undo a failed merge: {error}. Nothing has "
            "changed. Set TMPDIR to a folder with more room."
        ) from error

    def rebuild() -> QuantizedWeight:
        file.seek(start)
        weight = replace(new, data=new.data.clone(), scales=new.scales.clone(), tables=tables)
        for piece in _pieces(weight):
            changed = torch.from_numpy(np.unpackbits(np.load(file), count=len(piece))).bool()
            piece[changed.to(piece.device)] = torch.from_numpy(np.load(file)).to(piece.device)
        return weight

    return rebuild


def _pieces(weight: QuantizedWeight) -> list[Tensor]:
    return [
        part for t in (weight.data, weight.scales) for part in t.view(torch.uint8).split(_PIECE)
    ]
