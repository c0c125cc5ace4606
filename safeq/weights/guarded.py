"""The parts of `nn.Module` that must know about quantized state, for layers to inherit."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from safeq.errors import QuantStateError
from safeq.private.torch import is_sharded
from safeq.weights.fields import Sample
from safeq.weights.live import (
    find_scales,
    find_state,
    holds_floats,
    is_writable,
    plain_torch,
    storage_of,
)
from safeq.weights.loading import is_ordinary_load, read_incoming
from safeq.weights.moving import Conversion, carry, move_state
from safeq.weights.serialized import STATE_KEYS
from safeq.weights.stock import relink, stock_data, stock_state, write
from safeq.weights.view import WeightView
from safeq.weights.watch import WATCH, Watch, current_weight, final_weight, settle, watch_of


class GuardedLayer(nn.Module):
    """Keeps packed bytes and scales together through casts, moves, loads, saves and copies.

    List it before the bitsandbytes class: `class Linear4bit(GuardedLayer, bnb.nn.Linear4bit)`.
    """

    weight: Any
    shares_tables = True  # see tables.py; a stock layer would save the views as they are

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        if holds_floats(self):
            super()._apply(fn, recurse)  # bitsandbytes quantizes on the first move to a device
        elif is_sharded(self):
            packed: Any = self._parameters.get("weight")
            super()._apply(lambda t: carry(t, fn) if t is packed else fn(t), recurse)
            move_state(self, fn)
        else:
            settle(self)
            watch = watch_of(self)
            with _without_weight(self):
                super()._apply(fn, recurse)
            move_state(self, fn)
            watch.validated = None  # addresses have changed; the sample still holds
            if self.weight.is_meta:
                watch.let_go()
                watch.sample = None
        settle(self)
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
        if is_ordinary_load(self, state_dict, prefix) or _is_shard_load(self, state_dict, prefix):
            super()._load_from_state_dict(others, *arguments)
            return

        with plain_torch():
            reading = read_incoming(self, state_dict, prefix)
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
        settle(self)
        watch = watch_of(self)  # as plain data, so that a pickle names only public classes
        plain = watch.name, watch.sample and tuple(watch.sample), watch.guards
        return super().__getstate__() | {WATCH: plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get(WATCH), tuple):  # 0.2.0 pickled the `Watch` itself
            name, sample, *guards = state[WATCH]  # 0.4.0 had no sentinels
            state = state | {WATCH: Watch(name, sample and Sample(*sample), *guards)}
        super().__setstate__(state)
        relink(self)
        settle(self)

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


def replace_weight(layer: Any, weight: WeightView) -> None:
    """Give the layer another weight on purpose. Its old tensors are let go, not overwritten."""
    with plain_torch():
        write(layer, weight, torch.int8 if weight.format.kind == "int8" else storage_of(layer))
    _start_afresh(layer)


def _start_afresh(layer: Any) -> None:
    """Validate the layer without comparing it with its former weight."""
    former = watch_of(layer)
    former.parameter = None  # its callback is a cycle, which would keep the old bytes for a while
    layer.__dict__[WATCH] = Watch(former.name, guards=former.guards)
    settle(layer)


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
