"""A cheap value that changes whenever a layer's quantized state may have."""

from typing import Any

import torch

from safeq.private.torch import edit_count, no_subclass_overrides
from safeq.weights.live import find_scales, find_state

Signature = tuple[tuple[Any, ...], tuple[Any, ...]]


def signature(layer: Any) -> Signature:
    """Identities, addresses and versions: one tuple for the packed bytes, one for their state.

    Each starts with the main tensor's address, then what counts edits in place.
    It reads no tensor values, so edits through `.data`, to inference tensors or by some of CUDA's
    `_foreach` operations leave it as it is: see `sentinels.py`.
    Identities can be reused once their objects die: see `signed_objects`.
    """
    attributes = layer.__dict__
    weight = attributes["_parameters"].get("weight")
    if weight is None:
        weight = attributes.get("weight")  # FSDP and DataParallel lend a plain tensor
    # Params4bit would send each property through Python, at microseconds apiece.
    # Every call of a layer comes here, so `find_scales` and `find_state` are spelled out too.
    with no_subclass_overrides():
        try:
            version = 0 if weight.is_inference() else weight._version
            packed = (weight.data_ptr(), version, id(weight), weight.nbytes)
            if "state" in attributes:
                scales, state = getattr(weight, "SCB", None), attributes["state"].__dict__
                if scales is None:
                    scales = state.get("SCB")
                if scales is None:
                    return packed, (0, 0, state.get("has_fp16_weights"))
                version = 0 if scales.is_inference() else scales._version
                return packed, (scales.data_ptr(), version, id(state.get("CxB")), id(scales))

            quant_state = getattr(weight, "quant_state", None)
            if quant_state is None:
                quant_state = attributes.get("quant_state")
            if quant_state is None:
                return packed, (0, 0)
            first = quant_state.__dict__
            absmax, second = first["absmax"], first["state2"]
            versioned = not absmax.is_inference()
            edits: Any = versioned and (absmax._version, first["code"]._version)
            if second is not None:
                second = second.__dict__
                outer, code = second["absmax"], second["code"]
                edits = versioned and (
                    *edits,
                    outer._version,
                    code._version,
                    first["offset"]._version,
                )
                second = outer.data_ptr(), id(outer), id(code), second["blocksize"]
            return packed, (absmax.data_ptr(), edits, second, *map(id, first.values()))
        except (AttributeError, KeyError, RuntimeError):
            return _marks(weight), tuple(map(_marks, signed_objects(layer)))


def signed_objects(layer: Any) -> list[Any]:
    """Every part of the state, in any form. Keep these alive for as long as their signature."""
    weight = getattr(layer, "weight", None)
    if "state" in layer.__dict__:
        return [find_scales(layer, weight), vars(layer.state).get("CxB")]
    return _parts(find_state(layer, weight), depth=3)


def _parts(value: Any, depth: int) -> list[Any]:
    if isinstance(value, torch.Tensor) or not depth:
        return [value]
    inner = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return [value, *(part for item in inner for part in _parts(item, depth - 1))]


def _marks(value: Any) -> tuple[Any, ...]:
    try:
        return value.data_ptr(), edit_count(value), id(value), value.nbytes
    except (AttributeError, RuntimeError):
        return 0, 0, id(value), 0
