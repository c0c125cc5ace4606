"""Keeping a layer's validated view current while its tensors are replaced, moved and edited."""

import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from safeq.errors import QuantStateError
from safeq.private.torch import is_sharded
from safeq.weights.faults import naming
from safeq.weights.fields import Reading, Sample
from safeq.weights.floats import keep_dense
from safeq.weights.history import checksum, refuse_mismatch
from safeq.weights.live import (
    find_state,
    holds_floats,
    is_partitioned,
    is_writable,
    keeps_floats,
    plain_torch,
    read_layer,
)
from safeq.weights.quantized import QuantizedWeight
from safeq.weights.sentinels import Sentinel, sentinel_for
from safeq.weights.signatures import Signature, signature, signed_objects
from safeq.weights.stock import write
from safeq.weights.tables import share_tables

WATCH = "_safeq_watch"  # the layer's attribute


class Watch:
    """What was last validated in one layer."""

    def __init__(self, name: str = "", sample: Sample | None = None, guards: bool = False) -> None:
        self.name = name
        self.sample = sample
        self.guards = guards  # whether this is one of the model's layers that have a sentinel
        self.sentinel: Sentinel | None = None
        self.signature: Signature | None = None  # of `weight`; None once its parameter is gone
        self.weight: QuantizedWeight | None = None
        self.validated: Signature | None = None  # when the values were last read
        self.pinned: list[Any] = []
        self.parameter: weakref.ref[torch.Tensor] | None = None
        self.reusable: tuple[Any, ...] | None = None  # what a view of lent bytes is made from

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the layer validates its own tensors.
        return Watch, (self.name, self.sample, self.guards)

    def let_go(self, _: object = None) -> None:
        """Stop holding the packed bytes, so that offloading frees them."""
        self.signature = self.weight = self.sentinel = None

    def hold(self, layer: Any, weight: QuantizedWeight | None, signed: Signature) -> None:
        if is_partitioned(layer):  # the parameter lives on, but its gathered bytes must not
            return self.let_go()
        self.sentinel = None
        self.parameter = weakref.ref(layer.weight, self.let_go)
        self.weight = weight
        self.signature = signed


def current_weight(layer: Any) -> QuantizedWeight | None:
    """The layer's validated weight, or None if it is a float matrix that stays dense.

    While nothing changes this returns the same object and waits for no device. After a change
    it validates again, repairs what it can, and raises `QuantStateError` otherwise.
    """
    signed = signature(layer)
    watch = layer.__dict__.get(WATCH)
    if watch is not None and watch.signature == signed:
        if (sentinel := watch.sentinel) is None:
            return watch.weight
        sentinel.calls_left -= 1
        if not sentinel.calls_left:
            sentinel.refresh()
        if sentinel.expected == sentinel.seen or sentinel.in_capture():  # validating would wait
            return watch.weight
    watch = watch_of(layer)
    with plain_torch():
        if keeps_floats(layer):
            keep_dense(layer)
            watch.sample = watch.reusable = None
            watch.pinned = []
            watch.hold(layer, None, signature(layer))
            return None
        return _reuse(layer, watch, signed) or adopt(layer, examine(layer))


def final_weight(layer: Any) -> QuantizedWeight | None:
    """`current_weight` for saving or merging, after which no call would notice an edit."""
    if sentinel := getattr(layer.__dict__.get(WATCH), "sentinel", None):
        with plain_torch():
            sentinel.wait_for_copy()
    return current_weight(layer)


def last_weight(layer: Any) -> QuantizedWeight | None:
    """The view that was last validated, if any, whether or not it is still current."""
    watch = getattr(layer, WATCH, None)
    return None if watch is None else watch.weight


def watch_of(layer: Any) -> Watch:
    if WATCH not in layer.__dict__:
        layer.__dict__[WATCH] = Watch()
    return layer.__dict__[WATCH]


def examine(layer: Any, name: str = "") -> Reading:
    """Validate the layer, also against what it held before. Nothing changes."""
    watch = layer.__dict__.get(WATCH) or Watch()
    name = name or watch.name
    reading = _read(layer, name)
    if watch.sample is not None and not holds_floats(layer):
        with naming(name):
            refuse_mismatch(watch.sample, reading.sample, watch.validated, signature(layer))
    return reading


def adopt(layer: Any, reading: Reading) -> QuantizedWeight:
    """Write a reading's repairs into the layer, and remember it as the layer's weight."""
    watch = watch_of(layer)
    if reading.repairs and is_writable(layer):
        write(layer, reading.weight, reading.storage)
        reading = _read(layer, watch.name)
    weight, packed = QuantizedWeight.of(reading.weight), layer.weight
    if weight.tables is not None and not reading.repairs and getattr(layer, "shares_tables", False):
        share_tables(find_state(layer, packed), weight.tables)
    watch.sample = reading.sample
    watch.pinned = signed_objects(layer)
    watch.validated = signature(layer)
    watch.reusable = None
    watch.hold(layer, weight, watch.validated)
    if weight.data.data_ptr() == packed.data_ptr():
        watch.reusable = _outline(packed), weight.format, weight.scales, weight.tables
        if watch.guards and is_writable(layer):
            watch.sentinel = sentinel_for(weight.data)
    return weight


def settle(layer: Any) -> None:
    """Bring the view up to date if the layer has a sound one. Its next call reports damage."""
    if is_writable(layer) and not holds_floats(layer):
        with suppress(QuantStateError):
            current_weight(layer)


def edited_in_secret(layer: Any, reading: Reading) -> bool:
    """Whether the scales alone have changed under an unchanged signature, as through `.data`."""
    watch = layer.__dict__.get(WATCH)
    if watch is None or watch.weight is None or watch.signature != signature(layer):
        return False
    before, now = watch.sample, reading.sample
    return before.checksum == now.checksum and before.scales != now.scales


def _outline(packed: torch.Tensor) -> tuple[Any, ...]:
    return packed.dtype, packed.shape, packed.device, packed.is_contiguous()


def _reuse(layer: Any, watch: Watch, signed: Signature) -> QuantizedWeight | None:
    """A view of the bytes that FSDP or ZeRO-3 lends for this call, without a host sync."""
    packed = getattr(layer, "weight", None)
    if packed is None or watch.reusable is None or watch.validated is None:
        return None
    outline, form, scales, tables = watch.reusable
    lent = is_sharded(layer) or is_partitioned(layer) or not isinstance(packed, nn.Parameter)
    same_state = signed[1] == watch.validated[1]
    if not (lent and same_state and signed[0][0] and _outline(packed) == outline):
        return None
    data = packed.data.view(-1)
    if form.kind != "int8":
        data = data.view(torch.uint8)[: (form.out_features * form.in_features + 1) // 2]
    weight = QuantizedWeight.trusted(form, data, scales, tables)
    watch.hold(layer, weight, signed)
    return weight


def _read(layer: Any, name: str) -> Reading:
    reading = read_layer(layer, name)
    reading.sample = reading.sample._replace(checksum=checksum(reading.weight.data))
    return reading
