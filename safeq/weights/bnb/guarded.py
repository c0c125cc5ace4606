"""The parts of `nn.Module` that must know about quantized state, for layers to inherit."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from safeq.errors import QuantStateError
from safeq.private.torch import is_sharded
from safeq.weights.bnb.checks import Reading, Sample, fault, naming, require_tensor
from safeq.weights.bnb.layers import (
    find_scales,
    find_state,
    holds_floats,
    is_4bit,
    is_writable,
    layer_shape,
    plain_torch,
    stated_kind,
    storage_of,
)
from safeq.weights.bnb.read import quantize_for, read_layer
from safeq.weights.bnb.state_dict import STATE_KEYS, read_state_dict
from safeq.weights.bnb.tracking import (
    WATCH,
    Watch,
    current_weight,
    final_weight,
    revalidate,
    watch_of,
)
from safeq.weights.bnb.write import (
    Conversion,
    carry,
    move_state,
    relink,
    stock_data,
    stock_state,
    write,
)
from safeq.weights.format import PUBLISHED, QuantizedWeight, dequantize
from safeq.weights.quantize import keeping_merge


class GuardedLayer(nn.Module):
    """Keeps packed bytes and scales together through casts, moves, loads, saves and copies.

    List it before the bitsandbytes class: `class Linear4bit(GuardedLayer, bnb.nn.Linear4bit)`.
    """

    weight: Any
    shares_tables = True  # see `share_tables`; a stock layer would save the views as they are

    @property
    def W_q(self) -> torch.Tensor:
        """peft asks a layer with this attribute to `dequantize` itself, as DoRA does at its start.

        Otherwise it asks bitsandbytes, which lacks the published formats.
        """
        if stated_kind(self) not in PUBLISHED:
            raise AttributeError("W_q")
        return self.weight

    def dequantize(self) -> torch.Tensor:
        weight = read_layer(self).weight
        return dequantize(weight, weight.format.dtype)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        if holds_floats(self):
            super()._apply(fn, recurse)  # bitsandbytes quantizes on the first move to a device
        elif is_sharded(self):
            packed: Any = self._parameters.get("weight")
            super()._apply(lambda t: carry(t, fn) if t is packed else fn(t), recurse)
            move_state(self, fn)
        else:
            revalidate(self)
            watch = watch_of(self)
            with _without_weight(self):
                super()._apply(fn, recurse)
            move_state(self, fn)
            watch.validated = None  # addresses have changed; the sample still holds
            if self.weight.is_meta:
                watch.let_go()
                watch.sample = None
        revalidate(self)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if is_writable(self) and not holds_floats(self) and not self.weight.is_meta:
            try:
                final_weight(self)
            except QuantStateError as error:
                # Raising would also keep the adapter, which may be hours of work, from being saved.
                warnings.warn(f"Saving a damaged layer without its scales. {error}", stacklevel=2)
                nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
                return
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + "weight.quant_map", prefix + "weight.nested_absmax"):
            if key in destination:  # views of the tables, which safetensors would refuse
                destination[key] = destination[key].clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        arguments = prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        state_keys = {prefix + key for key in STATE_KEYS}
        others = {key: value for key, value in state_dict.items() if key not in state_keys}
        if _is_ordinary_load(self, state_dict, prefix) or _is_shard_load(self, state_dict, prefix):
            super()._load_from_state_dict(others, *arguments)
            return

        with plain_torch():
            reading = _read_incoming(self, state_dict, prefix)
        del others[prefix + "weight"]
        errors = len(error_msgs)
        with _without_weight(self):
            super()._load_from_state_dict(others, *arguments)
        if len(error_msgs) > errors:
            return
        with plain_torch():
            if is_sharded(self):
                _fill_gathered(self, reading)
            else:
                write(self, reading.weight, reading.storage)
        _start_afresh(self)

    def __getstate__(self) -> dict[str, Any]:
        revalidate(self)
        watch = watch_of(self)  # as plain data, so that a pickle names only public classes
        plain = watch.name, watch.sample and tuple(watch.sample), watch.guards
        return super().__getstate__() | {WATCH: plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get(WATCH), tuple):  # 0.2.0 pickled the `Watch` itself
            name, sample, *guards = state[WATCH]  # 0.4.0 had no sentinels
            state = state | {WATCH: Watch(name, sample and Sample(*sample), *guards)}
        super().__setstate__(state)
        relink(self)
        revalidate(self)

    def __copy__(self) -> "GuardedLayer":
        twin = self.__new__(type(self))  # without __setstate__, which would take over the parameter
        twin.__dict__.update(self.__dict__)
        return twin

    def _replicate_for_data_parallel(self) -> Any:
        # A replica gets the weight as a plain tensor, so its state must be found on the module.
        if not holds_floats(self):
            current_weight(self)
        replica = super()._replicate_for_data_parallel()
        replica.__dict__[WATCH] = Watch(watch_of(self).name)
        if "state" in self.__dict__:
            replica.state = copy.copy(self.state)
            replica.state.SCB = find_scales(self, self.weight)
        else:
            replica.quant_state = find_state(self, self.weight)
        return replica


def replace_weight(layer: Any, weight: QuantizedWeight) -> None:
    """Give the layer another weight on purpose. Its old tensors are let go, not overwritten."""
    with plain_torch():
        write(layer, weight, storage_of(layer) if is_4bit(layer) else torch.int8)
    _start_afresh(layer)


def _start_afresh(layer: Any) -> None:
    """Validate the layer without comparing it with its former weight."""
    former = watch_of(layer)
    former.parameter = None  # its callback is a cycle, which would keep the old bytes for a while
    layer.__dict__[WATCH] = Watch(former.name, guards=former.guards)
    revalidate(layer)


@contextmanager
def _without_weight(layer: nn.Module) -> Iterator[None]:
    """Hide the weight from torch, which skips parameters that are None."""
    if "weight" not in layer._parameters:
        yield
        return
    weight, layer._parameters["weight"] = layer._parameters["weight"], None
    try:
        yield
    finally:
        layer._parameters["weight"] = weight


def _is_shard_load(layer: Any, tensors: dict[str, Any], prefix: str) -> bool:
    """FSDP's own checkpoints hold shards, or gathered bytes without state. It loads those."""
    if not is_sharded(layer):
        return False
    stateless = not any(prefix + key in tensors for key in STATE_KEYS)
    return stateless or hasattr(tensors.get(prefix + "weight"), "device_mesh")


def _fill_gathered(layer: Any, reading: Any) -> None:
    """Load in place into the weight that FSDP has gathered, and will shard again."""
    layer.weight.data.copy_(stock_data(reading.weight, layer.weight.dtype))
    if "state" in layer.__dict__:
        layer.state.SCB = layer.weight.SCB = reading.weight.scales
    else:
        layer.quant_state = stock_state(reading.weight)
        if "quant_state" in vars(layer.weight):
            layer.weight.quant_state = layer.quant_state


def _is_ordinary_load(layer: Any, tensors: Mapping[str, Any], prefix: str) -> bool:
    """Whether nothing quantized is involved, so that torch's own loading is right."""
    if any(prefix + key in tensors for key in STATE_KEYS):
        return False
    return prefix + "weight" not in tensors or (
        holds_floats(layer) and _is_float_matrix(tensors[prefix + "weight"], layer)
    )


def _read_incoming(layer: Any, tensors: Mapping[str, Any], prefix: str) -> Reading:
    """What `tensors` would make the layer's weight: validated, on its device, and not shared."""
    with naming(prefix.removesuffix(".") or type(layer).__name__):
        incoming = require_tensor(tensors.get(prefix + "weight"), "weight")
        device = incoming.device if layer.weight.is_meta else layer.weight.device
        if not any(prefix + key in tensors for key in STATE_KEYS):
            if _is_float_matrix(incoming, layer):
                floats = incoming.to(device)
                reading = quantize_for(layer, floats)
                weight = keeping_merge(reading.weight, [floats], floats.dtype)
                return replace(reading, weight=weight)
            if _same_bytes(incoming, layer.weight):  # the layer's own scales still belong to them
                return read_layer(layer)

        reading = read_state_dict(tensors, prefix, layer_shape(layer))
        weight = reading.weight
        four_bit = is_4bit(layer)
        if four_bit == (weight.format.bits == 8):
            expected = "a 4-bit weight" if four_bit else "an int8 weight"
            raise fault("invalid-state", "weight", expected, weight.format.kind)
    data, scales = (part.to(device, copy=True) for part in (weight.data, weight.scales))
    tables = None if weight.tables is None else weight.tables.to(device)
    storage = storage_of(layer) if four_bit else reading.storage
    return replace(
        reading,
        weight=QuantizedWeight.trusted(weight.format, data, scales, tables),
        storage=storage,
    )


def _is_float_matrix(value: Any, layer: Any) -> bool:
    floats = isinstance(value, torch.Tensor) and value.is_floating_point()
    return floats and value.shape == layer_shape(layer)


def _same_bytes(incoming: torch.Tensor, held: torch.Tensor) -> bool:
    if held.is_meta:
        return False
    first, second = (t.data.reshape(-1).contiguous().view(torch.uint8) for t in (incoming, held))
    return torch.equal(first.to(second.device), second)
