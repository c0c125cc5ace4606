"""The kinds of damage that cannot be repaired, and how their errors are worded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from safeq.errors import QuantStateError

_RELOAD = "Load the model again from a sound checkpoint, or quantize it again from float weights."

REMEDIES = {
    "missing-state": f"The quantized values alone do not reveal it. {_RELOAD}",
    "invalid-state": _RELOAD,
    "wrong-size": "Gather the weight if it is a shard, and load bytes and scales together. "
    + _RELOAD,
    "bad-scales": f"Check the float weights for NaN and for overflow in float16. {_RELOAD}",
    "cast-bytes": "Load the model again, and call safeq.patch before any cast: patched layers keep "
    "their packed bytes through .half() and .to(dtype).",
    "requantized": "Load the model again, and do not wrap quantized data in a new parameter.",
    "on-meta": "Load the weights, or attach accelerate's offload hooks, before running the layer.",
    "foreign-state": "Replace packed bytes and scales together, as load_state_dict does. If the "
    "change is deliberate, call safeq.unpatch before it and safeq.patch after it.",
    "edited-in-place": "Packed bytes are not numbers to compute with: load the model again, and "
    "update only parameters that require a gradient. If the change is deliberate, call "
    "safeq.unpatch and then safeq.patch.",
    "tied-and-quantized": "The checkpoint is sound. Load it again with this layer's name in "
    "llm_int8_skip_modules, or with safeq.load.",
    "dense-layer": "Nothing is damaged: use the layer's .weight as it is.",
    "tiled-layout": "Run `safeq convert SRC DST` on the checkpoint and load DST. If the "
    "checkpoint's weight_format was lost, add `--layout col_ampere`, which bitsandbytes used.",
}


def fault(code: str, field: str, expected: str, found: str) -> QuantStateError:
    """An error of the kind `code`. `naming` adds the layer."""
    return QuantStateError("", field, expected, found, REMEDIES[code], code)


def other_size(field: str, expected: str, found: str) -> QuantStateError:
    """For a weight that is sound in itself, in a layer of another shape."""
    remedy = (
        "If the layer is meant to differ from the checkpoint's, as a head with other labels is, "
        "load with safeq.load or name it in llm_int8_skip_modules. Gather the weight if it is a "
        "shard."
    )
    return QuantStateError("", field, expected, found, remedy, "wrong-size")


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Put the layer's name into state errors raised inside."""
    try:
        yield
    except QuantStateError as error:
        error.layer = layer
        error.args = (layer, *error.args[1:])
        raise


def show(value: Any) -> str:
    """A short description of anything that was found in a field."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def require_tensor(value: Any, field: str) -> torch.Tensor:
    """`value` as a plain tensor outside autograd, if it is a dense one that holds its values."""
    if not isinstance(value, torch.Tensor):
        code = "missing-state" if value is None else "invalid-state"
        raise fault(code, field, "a tensor", show(value))
    if value.is_meta:
        raise fault("on-meta", field, "values", "a tensor on the meta device")
    if value.layout != torch.strided or value.is_quantized or value.is_complex():
        raise fault("invalid-state", field, "a dense, real tensor", show(value))
    if value.numel() and not value.data_ptr():
        raise fault("wrong-size", field, "the whole tensor", "a shard, or freed storage")
    return value.data


def require_floats(value: Any, field: str, device: torch.device) -> torch.Tensor:
    """`value` as flat, contiguous float32 on `device`."""
    tensor = require_tensor(value, field)
    if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        raise fault("invalid-state", field, "floats", show(tensor))
    return tensor.to(device, torch.float32).reshape(-1).contiguous()
