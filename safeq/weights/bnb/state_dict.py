"""bitsandbytes' state-dict keys: reading a weight from them, and writing one as stock does."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from bitsandbytes.utils import unpack_tensor_to_dict

from safeq.weights.bnb.checks import (
    Fields4bit,
    FieldsInt8,
    Reading,
    Repair,
    fault,
    naming,
    show,
    spread,
)
from safeq.weights.bnb.validate_4bit import validate_4bit
from safeq.weights.bnb.validate_int8 import validate_int8
from safeq.weights.bnb.write import stock_data, stock_state
from safeq.weights.format import PUBLISHED, QuantizedWeight, Shape

_METADATA = "weight.quant_state.bitsandbytes__"
_KEYS_4BIT = (
    "weight.absmax",
    "weight.quant_map",
    "weight.nested_absmax",
    "weight.nested_quant_map",
    *(_METADATA + kind for kind in ("nf4", "fp4", *PUBLISHED)),
)
_KEYS_INT8 = ("SCB", "weight_format")
STATE_KEYS = _KEYS_4BIT + _KEYS_INT8  # what a layer saves beside "weight" and "bias"

_LONGEST_METADATA = 4096
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def from_state_dict(
    tensors: Mapping[str, Any], prefix: str = "", *, shape: Shape | None = None
) -> QuantizedWeight:
    """Validate the layer saved under `prefix`, such as "lm_head", or raise `QuantStateError`.

    A tiled int8 weight is saved padded. Without its `shape`, trailing columns of zeros are
    taken for padding.
    """
    if prefix and prefix + "weight" not in tensors:
        prefix = prefix.removesuffix(".").removesuffix(".weight") + "."
    return read_state_dict(tensors, prefix, shape and (shape[0], shape[1])).weight


def has_state(tensors: Iterable[str]) -> bool:
    return any(key.rpartition(".")[2].startswith(("SCB", "bitsandbytes__")) for key in tensors)


def is_metadata_key(key: str) -> bool:
    """Whether it names a 4-bit weight's JSON text, which is saved as a tensor of bytes."""
    return ".quant_state." in key


def shape_in_metadata(tensor: torch.Tensor) -> Any:
    return unpack_tensor_to_dict(tensor)["shape"]


def quantized_prefixes(tensors: Mapping[str, Any]) -> list[str]:
    """The key prefixes of quantized layers, including those that have lost all their state."""
    prefixes = {
        key.removesuffix(suffix): None
        for key in tensors
        for suffix in STATE_KEYS
        if key == suffix or key.endswith(f".{suffix}")
    }
    for key in tensors:
        prefix = key.removesuffix("weight")
        if key.rpartition(".")[2] == "weight" and prefix not in prefixes:
            weight = tensors[key]
            if isinstance(weight, torch.Tensor) and weight.dim() == 2:
                column = weight.shape[1] == 1 and len(weight) >= 512 and bool(prefixes)
                if weight.dtype in (torch.int8, torch.uint8) or (column and _is_bytes(weight)):
                    prefixes[prefix] = None
    return list(prefixes)


def _is_bytes(column: torch.Tensor) -> bool:
    """Packed bytes typed as floats span the dtype's range, as no trained weight does."""
    return not bool((spread(column[:, 0], 512).float().abs() < 1e4).all())


def read_state_dict(
    tensors: Mapping[str, Any],
    prefix: str,
    shape: Shape | None = None,
    likely_widths: frozenset[int] = frozenset(),
) -> Reading:
    """Validate the layer whose keys start with `prefix`. `shape` is the layer's, if known."""
    with naming(prefix.removesuffix(".")):
        found = {key: tensors[prefix + key] for key in STATE_KEYS if prefix + key in tensors}
        weight = tensors.get(prefix + "weight")
        if weight is None:
            raise fault("missing-state", "weight", f"the key {prefix}weight", "no such key")
        if any(key in found for key in _KEYS_4BIT):
            return _read_4bit(weight, found, shape)
        if found or getattr(weight, "dtype", None) == torch.int8:
            layout = found.get("weight_format", "row")
            return validate_int8(FieldsInt8(weight, found.get("SCB"), layout, shape, likely_widths))
        expected = "scales (weight.absmax or SCB) beside the weight"
        raise fault("missing-state", "quant_state", expected, f"only the weight, {show(weight)}")


def stock_tensors(reading: Reading) -> dict[str, torch.Tensor]:
    """The layer's keys, without a prefix, as today's bitsandbytes saves them."""
    weight = reading.weight
    tensors = {"weight": stock_data(weight, reading.storage)}
    if weight.format.kind == "int8":
        return tensors | {"SCB": weight.scales, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    state = stock_state(weight).as_dict(packed=True)
    return tensors | {f"weight.{key}": value for key, value in state.items()}


def _read_4bit(weight: Any, found: dict[str, Any], shape: Shape | None) -> Reading:
    keys = [key for key in found if key.startswith(_METADATA)]
    if len(keys) != 1:
        code = "invalid-state" if keys else "missing-state"
        raise fault(code, "quant_state", f"one key {_METADATA}nf4 or __fp4", str(len(keys)))
    metadata = _parse(found[keys[0]])
    dtype = metadata.get("dtype")
    fields = Fields4bit(
        weight,
        absmax=found.get("weight.absmax"),
        code=found.get("weight.quant_map"),
        shape=metadata.get("shape"),
        dtype=_DTYPES.get(str(dtype), dtype),
        blocksize=metadata.get("blocksize"),
        quant_type=metadata.get("quant_type"),
        nested="nested_offset" in metadata or "nested_blocksize" in metadata,
        nested_absmax=found.get("weight.nested_absmax"),
        nested_code=found.get("weight.nested_quant_map"),
        nested_blocksize=metadata.get("nested_blocksize"),
        offset=metadata.get("nested_offset"),
        layer_shape=shape,
        layer_quant_type=keys[0].removeprefix(_METADATA),
    )
    reading = validate_4bit(fields)
    nested_dtype = metadata.get("nested_dtype")
    if reading.weight.format.nested_blocksize and nested_dtype != "float32":
        reading.repairs.append(Repair(f"nested_dtype was {show(nested_dtype)}, not float32."))
    return reading


def _parse(blob: Any) -> dict[str, Any]:
    expected = f"a JSON object of at most {_LONGEST_METADATA} bytes"
    if not isinstance(blob, torch.Tensor) or blob.is_meta or blob.numel() > _LONGEST_METADATA:
        raise fault("invalid-state", "quant_state", expected, show(blob))
    try:
        metadata = json.loads(bytes(blob.flatten().tolist()))
    except (ValueError, TypeError, RuntimeError) as error:
        raise fault("invalid-state", "quant_state", expected, f"{show(blob)} ({error})") from None
    if not isinstance(metadata, dict):
        raise fault("invalid-state", "quant_state", expected, show(metadata))
    return metadata
