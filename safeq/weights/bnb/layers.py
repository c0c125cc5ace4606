"""Questions about bitsandbytes' layers and parameters. Other packages ask them only here."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import bitsandbytes as bnb
import torch
from torch import nn

from safeq.private.torch import is_sharded, no_dispatch_modes
from safeq.weights.bnb.formats import STORAGES
from safeq.weights.bnb.validate_int8 import holds_quantized_integers
from safeq.weights.format import Shape

LAYER_TYPES = (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)
STATE_ATTRIBUTES = frozenset({"quant_state", "SCB"})  # code that names these dequantizes by itself


def is_4bit(module: nn.Module) -> bool:
    return isinstance(module, bnb.nn.Linear4bit)


def is_packed(parameter: object) -> bool:
    """Whether it is of bitsandbytes' classes, which hold floats only until they are quantized."""
    return isinstance(parameter, bnb.nn.Params4bit | bnb.nn.Int8Params)


def has_4bit_state(parameter: object) -> bool:
    """Whether it may hold packed bytes, even if their dtype is a float."""
    return hasattr(parameter, "quant_state")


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


def saved_shape(layer: Any) -> Sequence[int] | None:
    """The shape that a freshly loaded layer's state gives, or None if it came without scales."""
    weight = layer.weight
    if is_4bit(layer):
        state = getattr(weight, "quant_state", None)
        return state and state.shape
    usable = layer.state.has_fp16_weights or isinstance(weight, bnb.nn.Int8Params)
    return weight.shape if usable else None


def dequantized_dtype(layer: Any) -> torch.dtype:
    """What bitsandbytes dequantizes a 4-bit layer to."""
    return layer.quant_state.dtype


def find_state(layer: Any, weight: Any) -> Any:
    """A 4-bit layer's state. Wrappers that rebuild the parameter leave only the module's."""
    state = getattr(weight, "quant_state", None)
    return layer.__dict__.get("quant_state") if state is None else state


def stated_kind(layer: Any) -> Any:
    """The format that a 4-bit layer's state names. Nothing is validated."""
    return getattr(find_state(layer, getattr(layer, "weight", None)), "quant_type", None)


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


def storage_of(layer: Any) -> torch.dtype:
    """The dtype that a 4-bit layer is meant to keep its packed bytes as."""
    storage = getattr(layer.weight, "quant_storage", layer.quant_storage)
    return storage if storage in STORAGES else torch.uint8


def sharers(model: nn.Module) -> dict[nn.Module, dict[str, nn.Module]]:
    """For each module whose `weight` other modules hold too: those modules, by name."""
    holders = defaultdict(list)
    for name, module in model.named_modules():
        for role, parameter in module._parameters.items():
            if parameter is not None and not nn.parameter.is_lazy(parameter):
                holders[_memory(parameter)].append((role, name, module))
    return {
        module: others
        for group in holders.values()
        for role, _, module in group
        if role == "weight" and (others := {n: m for _, n, m in group if m is not module})
    }


def _memory(parameter: torch.Tensor) -> Any:
    address = parameter.data_ptr()  # 0 on the meta device, and for shards
    return (parameter.device, address) if address else id(parameter)
