"""A weight's view for torch.compile, which can follow neither addresses nor tensor values."""

from typing import Any

import torch

from safeq.weights.format import Format
from safeq.weights.live import find_scales
from safeq.weights.quantized import QuantizedWeight


def traced(layer: Any, form: Format) -> QuantizedWeight | None:
    """A view of the layer's live tensors, or None unless they still have the validated `form`.

    The tensors become inputs of the graph, and the comparisons its guards.
    """
    weight = layer.weight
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
        and form.kind in (state.quant_type, "custom")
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
