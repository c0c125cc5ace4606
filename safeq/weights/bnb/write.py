"""Writing a validated weight into a layer as stock bitsandbytes expects it, and moving it."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState
from torch import nn

from safeq.private.torch import is_sharded
from safeq.weights.bnb.formats import CODEBOOKS
from safeq.weights.bnb.layers import (
    has_fp16_weights,
    holds_floats,
    is_packed,
    is_writable,
    layer_shape,
)
from safeq.weights.format import (
    PUBLISHED,
    SCALE_CODEBOOK_AT,
    SCALE_OFFSET_AT,
    SCALE_SCALES_AT,
    QuantizedWeight,
    as_words,
)
from safeq.weights.schemes import second_level, untile

Conversion = Callable[[torch.Tensor], torch.Tensor]

_STATE = ("quant_state", "bnb_quantized", "module", "CB", "SCB")  # on bitsandbytes' parameters
_ALIGNMENT = 16  # bytes, for the kernels' vector loads


def stock_data(weight: QuantizedWeight, storage: torch.dtype) -> torch.Tensor:
    """A row-major int8 matrix, or a column of packed bytes typed as `storage`."""
    if weight.format.kind == "int8":
        return untile(weight.data, weight.format.layout, *weight.shape)
    return as_words(weight.data, storage).view(-1, 1)


def stock_state(weight: QuantizedWeight) -> QuantState:
    """The state of a 4-bit weight. It shares the view's scales, but not its tables."""
    form, tables = weight.format, weight.tables
    assert tables is not None
    offset = second = None
    if form.nested_blocksize:
        code, offset, outer = (part.clone() for part in second_level(tables))
        second = QuantState(outer, code=code, blocksize=form.nested_blocksize, dtype=torch.float32)
    return QuantState(
        weight.scales,
        shape=weight.shape,
        code=tables[:SCALE_CODEBOOK_AT].clone(),
        blocksize=form.blocksize,
        quant_type=form.kind if form.kind in (*CODEBOOKS, *PUBLISHED) else "nf4",
        dtype=form.dtype,
        offset=offset,
        state2=second,
    )


def packed_parameter(
    weight: QuantizedWeight, storage: torch.dtype = torch.uint8
) -> bnb.nn.Params4bit | bnb.nn.Int8Params:
    if weight.format.kind == "int8":
        data = stock_data(weight, torch.int8)
        return bnb.nn.Int8Params(data, requires_grad=False, CB=data, SCB=weight.scales)
    state = stock_state(weight)
    return bnb.nn.Params4bit(
        stock_data(weight, storage),
        quant_state=state,
        blocksize=state.blocksize,
        compress_statistics=state.nested,
        quant_type=state.quant_type,
        quant_storage=storage,
        bnb_quantized=True,
    )


def write(layer: Any, weight: QuantizedWeight, storage: torch.dtype) -> None:
    """Make `weight` the layer's, with every field as bitsandbytes would have set it."""
    if holds_floats(layer):  # another module or an optimizer may hold that parameter too
        layer._parameters["weight"] = nn.Parameter(layer.weight.data, requires_grad=False)
    parameter = set_data(layer, stock_data(weight, storage))
    if weight.format.kind == "int8":
        parameter.__class__ = bnb.nn.Int8Params
        parameter.has_fp16_weights = layer.state.has_fp16_weights = False
        warm = vars(parameter).get("SCB") is None and layer.state.SCB is not None
        for name in ("CxB", "formatB"):
            vars(layer.state).pop(name, None)
        layer.state.reset_grads()
        parameter.CB = parameter.SCB = None
        holder = layer.state if warm else parameter
        holder.CB, holder.SCB = parameter.data, weight.scales
        return
    state = stock_state(weight)
    parameter.__class__ = bnb.nn.Params4bit
    parameter.quant_state = state
    parameter.blocksize = state.blocksize
    parameter.compress_statistics = state.nested
    parameter.quant_type = state.quant_type
    parameter.quant_storage = layer.quant_storage = storage
    parameter.bnb_quantized = True
    relink(layer)


def set_data(layer: Any, data: torch.Tensor) -> Any:
    """Give the layer's frozen parameter new data. It stays the same object where torch allows."""
    parameter = layer.weight
    if parameter.is_meta != data.is_meta or parameter.is_inference() != data.is_inference():
        return copy_parameter(layer, data)
    parameter.requires_grad = False
    parameter.data = data
    return parameter


def copy_parameter(layer: Any, data: torch.Tensor | None = None) -> Any:
    """Give the layer another parameter with the same state, and by default the same data."""
    parameter = layer.weight
    fresh = nn.Parameter(parameter.data if data is None else data, requires_grad=False)
    fresh.__class__ = type(parameter)
    vars(fresh).update(vars(parameter))
    layer._parameters["weight"] = fresh
    return fresh


def relink(layer: Any) -> None:
    """Restore the ties between a layer and its parameter, which copies, pickles and moves cut."""
    parameter = layer._parameters.get("weight")
    if parameter is None:
        return
    attributes = vars(parameter)
    if type(parameter) is nn.Parameter:  # what a bitsandbytes parameter unpickles as
        if "quant_state" in attributes:
            parameter.__class__ = bnb.nn.Params4bit
        elif "SCB" in attributes:
            parameter.__class__ = bnb.nn.Int8Params
    if isinstance(parameter, bnb.nn.Params4bit):
        parameter.module = layer
        if parameter.quant_state is not None:
            layer.quant_state = parameter.quant_state
            _show_stacked(layer)
    elif parameter.dtype == torch.int8 and isinstance(layer, bnb.nn.Linear8bitLt):
        for holder in (attributes, vars(layer.state)):
            if holder.get("CB") is not None:
                holder["CB"] = parameter.data


def _show_stacked(layer: Any) -> None:
    """Whoever dequantizes a stack of experts with bitsandbytes gets its three dimensions."""
    state, shape = layer.quant_state, vars(layer).get("shape")
    if shape is not None and getattr(state, "shape", None) == layer_shape(layer):
        state.shape = torch.Size(shape)


def keep_dense(layer: Any, dequantized: torch.Tensor | None = None) -> None:
    """Make the weight an ordinary parameter, which no move to a device quantizes.

    transformers leaves floats in a layer when its skip list misses a tied or a new head. Quantizing
    them would ruin the embedding that shares them, or freeze the head at random values.
    The parameter keeps its identity and its floats, unless `dequantized` ones are given.
    """
    if has_fp16_weights(layer) or not is_writable(layer):
        return
    settings = vars(layer.weight)
    if dequantized is not None:
        layer._parameters["weight"] = nn.Parameter(dequantized, requires_grad=False)
    elif is_packed(layer.weight):
        layer.weight.__class__ = nn.Parameter  # type: ignore[assignment]
        for name in _STATE:
            settings.pop(name, None)
    if isinstance(layer, bnb.nn.Linear8bitLt):
        layer.state.reset_grads()
        return
    layer.quant_state = None
    # peft reads these two when it wraps a 4-bit layer.
    layer.weight.quant_type = settings.get("quant_type", "nf4")
    layer.weight.compress_statistics = settings.get("compress_statistics", False)


def carry(tensor: torch.Tensor, convert: Conversion) -> torch.Tensor:
    """Do what `convert` does to a tensor's place (device, shared memory), but not to its dtype."""
    with torch.no_grad():
        probe = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
        if probe.dtype == tensor.dtype and (tensor.is_meta or probe.device == tensor.device):
            return convert(tensor)
        return tensor.to(probe.device)


def move_state(layer: Any, convert: Conversion) -> None:
    """Carry the layer's scales and tables and, unless FSDP owns it, its packed weight."""
    weight = layer._parameters.get("weight")
    if weight is not None and not is_sharded(layer):
        weight = set_data(layer, carry(weight.data, convert))
    states = [getattr(weight, "quant_state", None), layer.__dict__.get("quant_state")]
    holders = [weight, layer.__dict__.get("state"), *states]
    holders += [getattr(state, "state2", None) for state in states]
    for holder in {id(holder): holder for holder in holders}.values():
        attributes = getattr(holder, "__dict__", {})
        for name in ("SCB", "CxB", "absmax", "code", "offset"):
            if isinstance(attributes.get(name), torch.Tensor):
                attributes[name] = carry(attributes[name], convert)
    if not is_sharded(layer):
        relink(layer)


def join_tables(parts: list[torch.Tensor]) -> torch.Tensor:
    """The flat float32 parts as one tensor: a view if they already lie end to end, else a copy."""
    first, length = parts[0], sum(map(len, parts))
    adjacent = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts))
    room = first.untyped_storage().nbytes() // first.itemsize - first.storage_offset()
    if adjacent and length <= room and not first.data_ptr() % _ALIGNMENT:
        return first.as_strided((length,), (1,))
    return torch.cat(parts)


def share_tables(state: Any, tables: torch.Tensor) -> None:
    """Make a valid `QuantState`'s tensors views of `tables`, which holds the same values.

    Kernels read one tensor, and bitsandbytes four. An edit through `.data` or under
    `inference_mode` leaves no mark by which a second copy could be kept current.
    """
    for owner, name, place in _places(state):
        # Rebinding changes the signature of every layer with this state, so do it only once.
        if getattr(owner, name).data_ptr() != tables[place].data_ptr():
            setattr(owner, name, tables[place].data)


def unshare_tables(state: Any) -> None:
    """Give each tensor its own memory again: safetensors refuses to save parts of a storage."""
    for owner, name, _ in _places(state):
        if isinstance(tensor := getattr(owner, name, None), torch.Tensor):
            setattr(owner, name, tensor.clone())


def _places(state: Any) -> list[tuple[Any, str, slice | int]]:
    places: list[tuple[Any, str, slice | int]] = [(state, "code", slice(SCALE_CODEBOOK_AT))]
    if (second := getattr(state, "state2", None)) is not None:
        places += [
            (second, "code", slice(SCALE_CODEBOOK_AT, SCALE_OFFSET_AT)),
            (state, "offset", SCALE_OFFSET_AT),
            (second, "absmax", slice(SCALE_SCALES_AT, None)),
        ]
    return places
