"""What `patch` changes in a model because of a diagnosis.

The repairs here are made at once. Those that need a call are in first_call.py, and the later
warnings in watching.py.
"""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from safeq.diagnosis.bypass import is_misread, repaired, surest_reads
from safeq.diagnosis.checkpointing import (
    FLAG,
    find_checkpointing_faults,
    half_enabled,
    inner_blocks,
    is_flagged,
)
from safeq.diagnosis.parents import Read
from safeq.nn.dense import dequantize_in_place
from safeq.nn.swap import base_of
from safeq.private.transformers import CHECKPOINT_FUNCTION
from safeq.repairs.skip_list import record_dense_layers
from safeq.report import Finding
from safeq.weights import current_weight, has_4bit_state, quantized_layers
from safeq.weights.bnb.layers import is_writable


def repair(model: nn.Module) -> list[Finding]:
    """Make the repairs that need no call, on a model whose layers have been validated."""
    findings = [*_dequantize_read_layers(model), *_set_up_checkpointing(model)]
    record_dense_layers(model)
    return findings


def _dequantize_read_layers(model: nn.Module) -> list[Finding]:
    """Give a dense weight to each layer whose known parent always reads it."""
    reads = [(name, read) for name, read in surest_reads(model) if read.always and is_misread(read)]
    return [repaired(name, read) for name, read in reads if dequantize_for(read, model)]


def dequantize_for(read: Read, model: nn.Module) -> bool:
    """Whether the layer could be given a dense weight."""
    layer = base_of(read.layer)
    # Unmerging needs the quantized weight.
    if not is_writable(layer) or layer.weight.is_meta or getattr(layer, "merged_terms", ()):
        return False
    weight = current_weight(layer)
    assert weight is not None
    dequantize_in_place(layer, _dense_dtype(model, weight.format.dtype))
    return True


def _dense_dtype(model: nn.Module, default: torch.dtype) -> torch.dtype:
    """That of the largest dense parameter, which peft may have cast to float32."""
    packed = {id(layer.weight) for _, layer in quantized_layers(model)}
    dense = [
        parameter
        for parameter in model.parameters()
        if parameter.is_floating_point()
        and id(parameter) not in packed
        and not has_4bit_state(parameter)
    ]
    return max(dense, key=torch.numel).dtype if dense else default


def _set_up_checkpointing(model: nn.Module) -> list[Finding]:
    """Finish setting up checkpointing wherever the flag asks for it."""
    findings = find_checkpointing_faults(model, "repaired")
    # The reentrant kind gives adapters no gradient when the embeddings are frozen.
    function = partial(checkpoint, use_reentrant=False)
    for module in half_enabled(model).values():
        blocks = inner_blocks(module)
        for target in [module, *([] if any(map(is_flagged, blocks)) else blocks)]:
            setattr(target, FLAG, True)
            vars(target).setdefault(CHECKPOINT_FUNCTION, function)
    return findings
