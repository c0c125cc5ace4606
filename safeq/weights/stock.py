"""A validated weight in the form that stock bitsandbytes expects, and putting it into a layer."""

from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState
from torch import nn

from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT
from safeq.weights.layouts import untile
from safeq.weights.live import holds_floats, layer_shape
from safeq.weights.view import WeightView


def stock_data(weight: WeightView, storage: torch.dtype) -> torch.Tensor:
    """A row-major int8 matrix, or a column of packed bytes typed as `storage`."""
    if weight.format.kind == "int8":
        return untile(weight.data, weight.format.layout, *weight.shape)
    return as_words(weight.data, storage).view(-1, 1)


def as_words(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Flat bytes typed as `dtype`: a view, or a copy padded with zeros if they do not line up."""
    spare = -len(data) % dtype.itemsize
    if spare or data.storage_offset() % dtype.itemsize:
        data = torch.cat([data, data.new_zeros(spare)])
    return data.view(dtype)


def stock_state(weight: WeightView) -> QuantState:
    """The state of a 4-bit weight. It shares the view's scales, but not its tables."""
    form, tables = weight.format, weight.tables
    assert tables is not None
    offset = second = None
    if form.nested_blocksize:
        offset = tables[SCALE_OFFSET_AT].clone()
        second = QuantState(
            tables[SCALE_SCALES_AT:].clone(),
            code=tables[SCALE_CODEBOOK_AT:SCALE_OFFSET_AT].clone(),
            blocksize=form.nested_blocksize,
            dtype=torch.float32,
        )
    return QuantState(
        weight.scales,
        shape=weight.shape,
        code=tables[:SCALE_CODEBOOK_AT].clone(),
        blocksize=form.blocksize,
        quant_type="nf4" if form.kind == "custom" else form.kind,
        dtype=form.dtype,
        offset=offset,
        state2=second,
    )


def write(layer: Any, weight: WeightView, storage: torch.dtype) -> None:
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


def _show_stacked(layer: Any) -> None:
    """Whoever dequantizes a stack of experts with bitsandbytes gets its three dimensions."""
    state, shape = layer.quant_state, vars(layer).get("shape")
    if shape is not None and getattr(state, "shape", None) == layer_shape(layer):
        state.shape = torch.Size(shape)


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
