"""A stack of experts as one 4-bit matrix of [experts * rows, columns].

It is saved, and left after `unpatch`, as bitsandbytes' `replace_parameter_4bit` would have it.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.nn import parametrize
from bitsandbytes.utils import pack_dict_to_tensor, unpack_tensor_to_dict
from torch import Tensor, nn

from safeq.weights.bnb.checks import fault, naming, show
from safeq.weights.bnb.state_dict import STATE_KEYS, is_metadata_key, read_state_dict
from safeq.weights.format import (
    SCALE_CODEBOOK_AT,
    Format,
    QuantizedWeight,
    flat_shape,
    stored_shape,
)
from safeq.weights.schemes import block_scales

# What follows a 4-bit tensor's own key in the keys of its state, such as ".absmax".
STATE_SUFFIXES = tuple(k.removeprefix("weight") for k in STATE_KEYS if k.startswith("weight."))


def join(pieces: Sequence[QuantizedWeight], shape: Sequence[int], name: str) -> QuantizedWeight:
    """One stack from matrices that were quantized apart, in storage order. Nothing is rounded.

    Each has second-level scales of its own, so the stack keeps its scales as float32.
    """
    form = pieces[0].format
    codes = torch.stack([p.tables[:SCALE_CODEBOOK_AT] for p in pieces if p.tables is not None])
    with naming(name):
        blocksizes = {piece.format.blocksize for piece in pieces}
        if len(blocksizes) > 1 or not (codes == codes[0]).all():
            raise fault("invalid-state", "quant_state", "one format for all experts", "several")
        if pieces[0].shape.numel() % form.blocksize:
            expected = f"matrices of whole blocks of {form.blocksize}"
            raise fault("wrong-size", "shape", expected, str(list(pieces[0].shape)))
    return QuantizedWeight(
        Format(form.kind, *flat_shape(shape), form.dtype, form.blocksize),
        torch.cat([piece.data for piece in pieces]),
        torch.cat([block_scales(piece, 0, len(piece.scales)) for piece in pieces]),
        codes[0].clone(),
    )


def as_layer_keys(tensors: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The tensor `key` and its state, under the keys that a linear layer of that name would use."""
    suffixes = ("", *STATE_SUFFIXES)
    return {f"{key}.weight{end}": tensors[key + end] for end in suffixes if key + end in tensors}


def read_stack(
    tensors: Mapping[str, Any], key: str, shape: Sequence[int] | None = None
) -> QuantizedWeight:
    """Validate the stack saved under `key`, such as "experts.down_proj", as one matrix."""
    weight = read_state_dict(as_layer_keys(tensors, key), f"{key}.").weight
    if shape is not None and weight.shape != stored_shape(shape, weight.format.kind):
        found = f"{weight.shape[0]} rows in all, of {weight.shape[1]} columns"
        with naming(key):
            raise fault("wrong-size", "shape", str(list(shape)), found)
    return weight


def as_stack_keys(
    tensors: Mapping[str, Tensor], key: str, shape: Sequence[int]
) -> dict[str, Tensor]:
    """A linear layer's saved tensors, as bitsandbytes' `replace_parameter_4bit` saves a stack."""
    saved = {}
    for name, tensor in tensors.items():
        if is_metadata_key(name):
            tensor = pack_dict_to_tensor(unpack_tensor_to_dict(tensor) | {"shape": shape})
        saved[key + name.removeprefix("weight")] = tensor
    return saved


def parametrized_stacks(module: Any) -> list[str]:
    """The names of the parameters that `replace_parameter_4bit` has quantized."""
    chains = module._modules.get("parametrizations") or {}
    return [
        n for n, steps in chains.items() if isinstance(steps[0], parametrize.Bnb4bitParametrization)
    ]


def parametrized_weight(module: Any, key: str, name: str) -> tuple[Any, nn.Parameter]:
    """One such stack's shape, and its bytes and state as a matrix's. `name` is for errors."""
    steps = module.parametrizations[key]
    state = copy.copy(steps[0].quant_state)
    shape = getattr(state, "shape", None)
    if not isinstance(shape, tuple) or len(shape) != 3:
        with naming(name):
            raise fault("invalid-state", "shape", "experts, rows and columns", show(shape))
    state.shape = flat_shape(shape)
    packed = bnb.nn.Params4bit(steps.original.data, quant_state=state, bnb_quantized=True)
    return tuple(shape), packed


def remove_parametrization_hooks(module: nn.Module) -> None:
    hooks: Any
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._state_dict_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "func", hook).__module__ == parametrize.__name__:
                del hooks[key]


def parametrize_stack(module: nn.Module, stack: Any) -> None:
    """Hand a stack over to `replace_parameter_4bit`'s parametrization."""
    state = stack.quant_state.as_dict() | {"shape": stack.shape}
    data = stack.weight.data
    setattr(module, stack.name, nn.Parameter(data, requires_grad=False))
    parametrize.replace_parameter_4bit_prequantized(module, stack.name, state, data.device)
