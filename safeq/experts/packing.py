"""A stack of experts as one 4-bit matrix of [experts * rows, columns]: building and reading it."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from bitsandbytes import functional as F
from bitsandbytes.nn import Int8Params, Params4bit
from bitsandbytes.utils import pack_dict_to_tensor, unpack_tensor_to_dict
from torch import Tensor

from safeq.backends.decoding import CPU_CHUNK, block_scales
from safeq.experts.interface import BLOCKSIZE, Shape
from safeq.weights import Format, QuantizedWeight
from safeq.weights.dense_merges import Matrices, keeping_merge
from safeq.weights.faults import fault, naming
from safeq.weights.format import SCALE_CODEBOOK_AT, Kind
from safeq.weights.serialized import STATE_KEYS, read_state_dict
from safeq.weights.stock import stock_data, stock_state

# What follows a 4-bit tensor's own key in the keys of its state, such as ".absmax".
STATE_SUFFIXES = tuple(k.removeprefix("weight") for k in STATE_KEYS if k.startswith("weight."))


def flat_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def quantize_dense(
    matrices: Matrices,
    shape: Sequence[int],
    kind: Kind,
    double: bool,
    dtype: torch.dtype | None = None,
) -> QuantizedWeight:
    """A weight or a stack from its pieces, which are of one shape and are first cast to `dtype`.

    The bits are bitsandbytes', unless those would erase an adapter that was merged into the values.
    """
    dtype = dtype or matrices[0].dtype
    return keeping_merge(quantize_nearest(matrices, shape, kind, double, dtype), matrices, dtype)


def quantize_nearest(
    matrices: Matrices, shape: Sequence[int], kind: Kind, double: bool, dtype: torch.dtype
) -> QuantizedWeight:
    """The same, always with bitsandbytes' bits."""
    cast = (matrix.to(dtype) for matrix in matrices)
    if kind != "int8":
        return quantize_stack(cast, shape, kind, double)
    data, scales, _ = F.int8_vectorwise_quant(torch.cat([matrix.half() for matrix in cast]))
    return QuantizedWeight(Format(kind, *flat_shape(shape), torch.float32), data.view(-1), scales)


def quantize_stack(
    matrices: Iterable[Tensor], shape: Sequence[int], quant_type: str, double: bool
) -> QuantizedWeight:
    """The bits that bitsandbytes gives for the whole stack, from its pieces in storage order.

    Only one piece is worked on at a time. On a CPU that takes 17 bytes a value, so they are cut up.
    """
    count, at = math.prod(shape), 0
    parts = (matrix.flatten().split(CPU_CHUNK if matrix.is_cpu else count) for matrix in matrices)
    for matrix in itertools.chain.from_iterable(parts):
        packed, state = F.quantize_4bit(
            matrix.contiguous(), blocksize=BLOCKSIZE, quant_type=quant_type
        )
        if not at:
            data, scales = (
                packed.new_empty(-(-count // 2)),
                state.absmax.new_empty(-(-count // BLOCKSIZE)),
            )
        data[at // 2 :][: packed.numel()] = packed.view(-1)
        scales[at // BLOCKSIZE :][: len(state.absmax)] = state.absmax
        at += matrix.numel()
    tables, nested_blocksize = [state.code], 256 if double else 0
    if double:
        offset = scales.mean()
        scales, second = F.quantize_blockwise(scales - offset, blocksize=nested_blocksize)
        tables += [second.code, offset[None], second.absmax]
    kind: Any = quant_type
    form = Format(kind, *flat_shape(shape), matrix.dtype, BLOCKSIZE, nested_blocksize)
    return QuantizedWeight(form, data, scales, torch.cat(tables))


def join(pieces: Sequence[QuantizedWeight], shape: Shape, name: str) -> QuantizedWeight:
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
    if shape is not None and weight.shape != flat_shape(shape):
        found = f"{weight.shape[0]} rows in all, of {weight.shape[1]} columns"
        with naming(key):
            raise fault("wrong-size", "shape", str(list(shape)), found)
    return QuantizedWeight.of(weight)


def as_stack_keys(tensors: Mapping[str, Tensor], key: str, shape: Shape) -> dict[str, Tensor]:
    """A linear layer's saved tensors, as bitsandbytes' `replace_parameter_4bit` saves a stack."""
    saved = {}
    for name, tensor in tensors.items():
        if ".quant_state." in name:
            tensor = pack_dict_to_tensor(unpack_tensor_to_dict(tensor) | {"shape": shape})
        saved[key + name.removeprefix("weight")] = tensor
    return saved


def packed_parameter(
    weight: QuantizedWeight, storage: torch.dtype = torch.uint8
) -> Params4bit | Int8Params:
    if weight.format.kind == "int8":
        data = stock_data(weight, torch.int8)
        return Int8Params(data, requires_grad=False, CB=data, SCB=weight.scales)
    state = stock_state(weight)
    return Params4bit(
        stock_data(weight, storage),
        quant_state=state,
        blocksize=state.blocksize,
        compress_statistics=state.nested,
        quant_type=state.quant_type,
        quant_storage=storage,
        bnb_quantized=True,
    )
