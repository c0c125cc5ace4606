"""Reading the state of a live bitsandbytes layer, wherever and in whichever form it is kept."""

from dataclasses import replace
from typing import Any

import bitsandbytes as bnb
import torch
from torch import nn

from safeq.weights.bnb.checks import (
    Fields4bit,
    FieldsInt8,
    Reading,
    Repair,
    fault,
    naming,
    require_tensor,
    show,
)
from safeq.weights.bnb.formats import BLOCKSIZES, CODEBOOKS
from safeq.weights.bnb.layers import (
    LAYER_TYPES,
    find_scales,
    find_state,
    has_fp16_weights,
    holds_floats,
    is_4bit,
    keeps_floats,
    layer_shape,
    plain_torch,
    storage_of,
)
from safeq.weights.bnb.validate_4bit import validate_4bit
from safeq.weights.bnb.validate_int8 import validate_int8
from safeq.weights.bnb.write import stock_data, stock_state
from safeq.weights.format import Format, QuantizedWeight
from safeq.weights.quantize import quantize_nearest


def from_layer(layer: nn.Module, name: str = "") -> QuantizedWeight:
    """Validate a bitsandbytes layer, which stays as it is, or raise `QuantStateError`.

    A peft layer stands for its base layer. `name` is what errors call the layer.
    """
    while hasattr(layer, "base_layer"):
        layer = layer.get_submodule("base_layer")
    return read_layer(layer, name).weight


def read_layer(layer: Any, name: str = "") -> Reading:
    """Validate a layer's state without changing it."""
    if not isinstance(layer, LAYER_TYPES):
        found = type(layer).__name__
        raise TypeError(f"expected a bitsandbytes Linear4bit or Linear8bitLt, not {found}")
    with naming(name or f"{type(layer).__name__}{list(layer_shape(layer))}"), plain_torch():
        data = require_tensor(getattr(layer, "weight", None), "weight")
        if keeps_floats(layer) and not has_fp16_weights(layer):
            found = "floats, which stay dense because they are shared, trained or read directly"
            raise fault("dense-layer", "weight", "quantized data", found)
        if holds_floats(layer):
            reading = quantize_for(layer, data)
            reading.repairs = [Repair("The weight had never been quantized.", "never-quantized")]
            return reading
        return _read_4bit(layer) if is_4bit(layer) else _read_int8(layer)


def quantize_for(layer: Any, floats: torch.Tensor) -> Reading:
    """Quantize a float matrix as moving `layer` to a device would."""
    shape = layer_shape(layer)
    if not is_4bit(layer):
        weight = quantize_nearest([floats], shape, "int8", False, torch.float16)
        return validate_int8(FieldsInt8(weight.data.view(shape), weight.scales, layer_shape=shape))
    settings = vars(layer.weight)
    former = find_state(layer, layer.weight)
    quant_type = settings.get("quant_type", getattr(former, "quant_type", None))
    blocksize = settings.get("blocksize", getattr(former, "blocksize", None))
    if quant_type not in tuple(CODEBOOKS) or blocksize not in BLOCKSIZES:
        found = f"{show(quant_type)} at blocksize {show(blocksize)}"
        raise fault(
            "missing-state", "quant_type", "settings to quantize a float weight with", found
        )
    double = settings.get("compress_statistics", getattr(former, "nested", False))
    dtype = torch.float32 if floats.dtype == torch.float64 else floats.dtype
    weight = quantize_nearest([floats], shape, quant_type, double, dtype, blocksize)
    fields = _state_fields(stock_data(weight, torch.uint8), stock_state(weight))
    reading = validate_4bit(replace(fields, layer_shape=shape))
    reading.storage = storage_of(layer)
    return reading


def _read_4bit(layer: Any) -> Reading:
    weight = layer.weight
    state = find_state(layer, weight)
    if state is None:
        raise fault("missing-state", "quant_state", "a state on the weight or the module", "None")
    legacy = isinstance(state, list | tuple)
    fields = _list_fields(weight, state) if legacy else _state_fields(weight, state)
    fields.layer_shape = layer_shape(layer)
    if isinstance(fields.shape, tuple) and fields.shape == vars(layer).get("shape"):
        fields.shape = fields.layer_shape  # a stack of experts
    fields.layer_blocksize = getattr(weight, "blocksize", None)
    fields.layer_quant_type = getattr(weight, "quant_type", None)
    fields.layer_storage = storage_of(layer)
    reading = validate_4bit(fields)
    if legacy:
        reading.repairs.append(Repair("quant_state was a list, as before bitsandbytes 0.41.2."))
    if getattr(weight, "quant_state", None) is None:
        reading.repairs.append(Repair("The parameter had lost its quant_state; the module had it."))
    elif not getattr(weight, "bnb_quantized", False):
        reading.repairs.append(Repair("bnb_quantized was off: a move would have quantized again."))
    if reading.weight.format.nested_blocksize and not isinstance(fields.offset, torch.Tensor):
        reading.repairs.append(Repair("nested_offset was not a tensor."))
    return reading


def _state_fields(packed: Any, state: Any) -> Fields4bit:
    first = getattr(state, "__dict__", None)
    if first is None or isinstance(state, torch.Tensor):
        raise fault("invalid-state", "quant_state", "a QuantState", show(state))
    second = getattr(first.get("state2"), "__dict__", {})
    repacked = bool(first.get("packing_format_for_cpu"))
    return Fields4bit(
        packed,
        absmax=first.get("absmax"),
        code=first.get("code"),
        shape=first.get("shape"),
        dtype=first.get("original_dtype" if repacked else "dtype"),
        blocksize=first.get("blocksize"),
        quant_type=first.get("quant_type"),
        nested=bool(first.get("nested")),
        nested_absmax=second.get("absmax"),
        nested_code=second.get("code"),
        nested_blocksize=second.get("blocksize"),
        offset=first.get("offset"),
        repacked=repacked,
    )


def _list_fields(packed: Any, state: Any) -> Fields4bit:
    try:
        absmax, shape, dtype, blocksize, nesting, quant_type, *rest = state
        code = rest[0] if rest else None
        fields = Fields4bit(packed, absmax, code, shape, dtype, blocksize, quant_type)
        if nesting is not None:
            fields.nested = True
            fields.offset, second = nesting
            if not isinstance(second, list | tuple):  # indexing a QuantState gives this mixture
                second = second.absmax, second.code, second.blocksize
            fields.nested_absmax, fields.nested_code, fields.nested_blocksize = second[:3]
    except (ValueError, TypeError, AttributeError):
        expected = "[absmax, shape, dtype, blocksize, None or [offset, state2], quant_type]"
        found = f"another list, of {len(state)} entries"
        raise fault("invalid-state", "quant_state", expected, found) from None
    return fields


def _read_int8(layer: Any) -> Reading:
    weight, state = layer.weight, vars(layer.state)  # asking the state itself for CxB warns
    fields = FieldsInt8(weight, find_scales(layer, weight), layer_shape=layer_shape(layer))
    if state.get("CxB") is not None:
        label = state.get("SB")
        fields.data = state["CxB"]
        labelled = isinstance(label, list | tuple) and len(label) == 2
        fields.layout = label[1] if labelled else state.get("formatB", "row")
    reading = validate_int8(fields)
    if not isinstance(weight, bnb.nn.Int8Params):
        reading.repairs.append(Repair("The weight was no longer an Int8Params."))
    elif getattr(weight, "CB", None) is None and state.get("CB") is None and "CxB" not in state:
        reading.repairs.append(Repair("CB was cleared: the integers would be quantized again."))
    if layer.state.has_fp16_weights:
        reading.repairs.append(Repair("has_fp16_weights was set on an int8 weight."))
    return reading


def traced(layer: Any, form: Format, weight: Any = None) -> QuantizedWeight | None:
    """A view of the layer's live tensors, or None unless they still have the validated `form`.

    This is for torch.compile, which can follow neither addresses nor tensor values. The tensors
    become inputs of the graph, and the comparisons its guards. `weight` is the layer's by default.
    """
    weight = layer.weight if weight is None else weight
    count = form.out_features * form.in_features
    if form.kind == "int8":
        scales = find_scales(layer, weight)
        regular = form.layout == "row" and weight.shape == (form.out_features, form.in_features)
        if not (regular and weight.dtype == torch.int8):
            return None
        if not _is(scales, torch.float32, form.out_features, weight):
            return None
        return QuantizedWeight.trusted(form, weight.detach().reshape(-1), scales)

    state = getattr(weight, "quant_state", None)
    if state is None:
        state = layer.quant_state
    size, blocks = (count + 1) // 2, -(-count // form.blocksize)
    nested = form.nested_blocksize > 0
    if not (
        getattr(state, "blocksize", None) == form.blocksize
        and (state.quant_type == form.kind or form.kind not in CODEBOOKS)
        and state.dtype == form.dtype
        and weight.shape == (-(-size // weight.element_size()), 1)
        and weight.dtype == getattr(weight, "quant_storage", layer.quant_storage)
        and _is(state.absmax, torch.uint8 if nested else torch.float32, blocks, weight)
        and _is(state.code, torch.float32, 16, weight)
    ):
        return None
    tables = state.code
    if nested:
        second = state.state2
        if not (
            getattr(second, "blocksize", None) == form.nested_blocksize
            and _is(second.code, torch.float32, 256, weight)
            and _is(second.absmax, torch.float32, -(-blocks // form.nested_blocksize), weight)
            and isinstance(state.offset, torch.Tensor)
        ):
            return None
        tables = torch.cat([tables, second.code, state.offset.float().reshape(1), second.absmax])
    data = weight.detach().reshape(-1).view(torch.uint8)[:size]
    return QuantizedWeight.trusted(form, data, state.absmax, tables)


def _is(value: Any, dtype: torch.dtype, length: int, beside: torch.Tensor) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.dtype == dtype
        and value.shape == (length,)
        and value.device == beside.device
        and value.is_contiguous()
    )
