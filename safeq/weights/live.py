"""Reading the state of a live bitsandbytes layer, wherever and in whichever form it is kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import bitsandbytes as bnb
import torch
from torch import nn

from safeq.private.torch import is_sharded, no_dispatch_modes
from safeq.weights.faults import fault, naming, require_tensor, show
from safeq.weights.fields import Fields4bit, FieldsInt8, Reading, Repair, Shape
from safeq.weights.four_bit import resolve_4bit
from safeq.weights.int8 import holds_quantized_integers, resolve_int8
from safeq.weights.nibbles import BLOCKSIZES, CODEBOOKS
from safeq.weights.packed import STORAGES

LAYER_TYPES = (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)


def quantized_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The model's bitsandbytes linear layers, with their names."""
    return ((name, m) for name, m in model.named_modules() if isinstance(m, LAYER_TYPES))


def layers_and_stacks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Also the layers that stand for stacks of 4-bit experts, which are not submodules."""
    yield from quantized_layers(model)
    for name, module in model.named_modules():
        for stack in module.stacks() if "_stacks" in vars(module) else ():  # type: ignore[operator]
            yield f"{name}.{stack.name}".removeprefix("."), stack


def compute_dtype(layer: Any, x: torch.Tensor) -> torch.dtype | None:
    """The dtype that bitsandbytes would multiply in; None means that of `x`."""
    attributes = layer.__dict__
    if not attributes.get("compute_type_is_set", True):
        # With none configured, the first input decides, unless it is float16.
        if x.dtype in (torch.float32, torch.bfloat16):
            layer.compute_dtype = x.dtype
        layer.compute_type_is_set = True
    return attributes.get("compute_dtype")


def layer_shape(layer: Any) -> Shape:
    return layer.out_features, layer.in_features


def find_state(layer: Any, weight: Any) -> Any:
    """A 4-bit layer's state. Wrappers that rebuild the parameter leave only the module's."""
    state = getattr(weight, "quant_state", None)
    return layer.__dict__.get("quant_state") if state is None else state


def find_scales(layer: Any, weight: Any) -> Any:
    """An int8 layer's scales, which stock's first forward moves from the parameter to the state."""
    scales = getattr(weight, "SCB", None)
    return layer.state.SCB if scales is None else scales


def holds_floats(layer: Any) -> bool:
    """Whether the weight is an ordinary float matrix, rather than quantized data."""
    weight = getattr(layer, "weight", None)
    if weight is None or not weight.is_floating_point() or weight.shape != layer_shape(layer):
        return False
    if isinstance(layer, bnb.nn.Linear4bit):
        return weight.numel() > 1 or find_state(layer, weight) is None
    return weight.is_meta or weight.requires_grad or not holds_quantized_integers(weight.data)


def has_fp16_weights(layer: Any) -> bool:
    """Whether this is an int8 layer that bitsandbytes itself trains as a float matrix."""
    int8 = isinstance(layer, bnb.nn.Linear8bitLt)
    return int8 and layer.state.has_fp16_weights and layer.weight.is_floating_point()


def keeps_floats(layer: Any) -> bool:
    """Whether the weight is a float matrix that must stay one.

    Only a frozen parameter of bitsandbytes' own class is waiting to be quantized. Any other was put
    there to be shared or trained.
    """
    weight = getattr(layer, "weight", None)
    if weight is None or not weight.is_floating_point():
        return False
    if has_fp16_weights(layer):
        return True
    own_class = isinstance(weight, (bnb.nn.Params4bit, bnb.nn.Int8Params))
    if weight.is_meta or (own_class and not weight.requires_grad):
        return False
    if torch.compiler.is_compiling() and isinstance(layer, bnb.nn.Linear8bitLt):
        return find_scales(layer, weight) is None  # `holds_floats` would read values
    return holds_floats(layer)


def is_partitioned(layer: nn.Module) -> bool:
    """Whether DeepSpeed's ZeRO-3 owns the weight. It gathers the data for a call, and drops it."""
    return hasattr(getattr(layer, "weight", None), "ds_id")


def is_writable(layer: nn.Module) -> bool:
    """Sharded parameters and a DataParallel replica's tensors are not the layer's to change."""
    own = isinstance(layer._parameters.get("weight"), nn.Parameter)
    return own and not (is_sharded(layer) or is_partitioned(layer))


@contextmanager
def plain_torch() -> Iterator[None]:
    """Leave the caller's modes: what is made here outlives the call, and is not recomputed."""
    with torch.inference_mode(False), torch.no_grad(), no_dispatch_modes():
        yield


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
        return _read_4bit(layer) if isinstance(layer, bnb.nn.Linear4bit) else _read_int8(layer)


def quantize_for(layer: Any, floats: torch.Tensor) -> Reading:
    """Quantize a float matrix as moving `layer` to a device would."""
    shape = layer_shape(layer)
    if isinstance(layer, bnb.nn.Linear8bitLt):
        data, scales, _ = bnb.functional.int8_vectorwise_quant(floats.half().contiguous())
        return resolve_int8(FieldsInt8(data, scales, layer_shape=shape))
    settings = vars(layer.weight)
    former = find_state(layer, layer.weight)
    quant_type = settings.get("quant_type", getattr(former, "quant_type", None))
    blocksize = settings.get("blocksize", getattr(former, "blocksize", None))
    if quant_type not in tuple(CODEBOOKS) or blocksize not in BLOCKSIZES:
        found = f"{show(quant_type)} at blocksize {show(blocksize)}"
        raise fault(
            "missing-state", "quant_type", "settings to quantize a float weight with", found
        )
    packed, state = bnb.functional.quantize_4bit(
        (floats.float() if floats.dtype == torch.float64 else floats).contiguous(),
        blocksize=blocksize,
        compress_statistics=settings.get("compress_statistics", getattr(former, "nested", False)),
        quant_type=quant_type,
    )
    reading = resolve_4bit(replace(_state_fields(packed, state), layer_shape=shape))
    reading.storage = storage_of(layer)
    return reading


def storage_of(layer: Any) -> torch.dtype:
    """The dtype that a 4-bit layer is meant to keep its packed bytes as."""
    storage = getattr(layer.weight, "quant_storage", layer.quant_storage)
    return storage if storage in STORAGES else torch.uint8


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
    reading = resolve_4bit(fields)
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
    reading = resolve_int8(fields)
    if not isinstance(weight, bnb.nn.Int8Params):
        reading.repairs.append(Repair("The weight was no longer an Int8Params."))
    elif getattr(weight, "CB", None) is None and state.get("CB") is None and "CxB" not in state:
        reading.repairs.append(Repair("CB was cleared: the integers would be quantized again."))
    if layer.state.has_fp16_weights:
        reading.repairs.append(Repair("has_fp16_weights was set on an int8 weight."))
    return reading
