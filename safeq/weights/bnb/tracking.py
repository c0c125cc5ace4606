"""Keeping a layer's validated view current while its tensors are replaced, moved and edited.

Each call compares the layer's `signature`. After a change, the new state is validated, and compared
with a sample of the old, which reveals bytes and scales that no longer belong together.
"""

import ctypes
import math
import statistics
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from safeq.errors import QuantStateError
from safeq.private.torch import (
    dispatch_modes,
    edit_count,
    is_sharded,
    no_subclass_overrides,
    transforms_active,
)
from safeq.weights.bnb.checks import Reading, Sample, fault, naming
from safeq.weights.bnb.layers import (
    find_scales,
    find_state,
    holds_floats,
    is_partitioned,
    is_writable,
    keeps_floats,
    plain_torch,
)
from safeq.weights.bnb.read import read_layer
from safeq.weights.bnb.write import keep_dense, share_tables, write
from safeq.weights.format import QuantizedWeight, checksum

Signature = tuple[tuple[Any, ...], tuple[Any, ...]]

WATCH = "_safeq_watch"  # the layer's attribute

# Averaging equal bytes as floats changes only those that read as NaN, about one word in 700.
_BYTES = 1 << 15
_CALLS_BETWEEN_COPIES = 4


class Lease:
    """Lives for as long as a view is current. Whoever keeps the view lets go when this dies."""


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
        self.lease = Lease()
        self.records: dict[Any, Any] = {}  # see `nn/records.py`
        self.calls = 0  # towards the next record

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the layer validates its own tensors.
        return Watch, (self.name, self.sample, self.guards)

    def let_go(self, _: object = None) -> None:
        """Stop holding the packed bytes, so that offloading frees them."""
        self.signature = self.weight = self.sentinel = None
        self.lease, self.calls = Lease(), 0

    def hold(self, layer: Any, weight: QuantizedWeight | None, signed: Signature) -> None:
        if is_partitioned(layer):  # the parameter lives on, but its gathered bytes must not
            return self.let_go()
        self.sentinel, self.lease, self.calls = None, Lease(), 0
        self.parameter = weakref.ref(layer.weight, self.let_go)
        self.weight = weight
        self.signature = signed


class Sentinel:
    """Notices arithmetic on packed bytes that raises no version counter.

    A moving average of all parameters does that: through `.data`, or with CUDA's `_foreach_lerp_`.
    It touches every layer, so a few layers of each model compare their first bytes with a copy.
    `expected == seen` while the bytes stay as they are, and comparing them calls no Python.

    On a CPU, `seen` is the weight's own memory. A GPU copies there, and nobody waits for it: a copy
    that has not arrived yet shows in a later call.
    """

    def __init__(self, data: torch.Tensor) -> None:
        self._head = self._host = data.view(torch.uint8)[:_BYTES]
        self.calls_left = math.inf
        if data.is_cuda:
            self._host = self._head.cpu().pin_memory()
            self.calls_left = _CALLS_BETWEEN_COPIES
        # Unlike `numpy()`, this leaves the storage resizable, as FSDP needs it.
        self.seen = (ctypes.c_char * len(self._host)).from_address(self._host.data_ptr())
        self.expected = bytearray(self.seen)

    def refresh(self) -> None:
        """Start the next copy, unless something would record it."""
        self.calls_left = _CALLS_BETWEEN_COPIES
        if not (self.in_capture() or dispatch_modes() or transforms_active()):
            self._host.copy_(self._head, non_blocking=True)

    def wait_for_copy(self) -> None:
        if self._head.is_cuda and not self.in_capture():
            self._host.copy_(self._head)

    def in_capture(self) -> bool:
        return self._head.is_cuda and torch.cuda.is_current_stream_capturing()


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
            _refuse_mismatch(watch.sample, reading.sample, watch.validated, signature(layer))
    return reading


def adopt(layer: Any, reading: Reading) -> QuantizedWeight:
    """Write a reading's repairs into the layer, and remember it as the layer's weight."""
    watch = watch_of(layer)
    if reading.repairs and is_writable(layer):
        write(layer, reading.weight, reading.storage)
        reading = _read(layer, watch.name)
    weight, packed = reading.weight, layer.weight
    if weight.tables is not None and not reading.repairs and getattr(layer, "shares_tables", False):
        share_tables(find_state(layer, packed), weight.tables)
    watch.sample = reading.sample
    watch.pinned = signed_objects(layer)
    watch.validated = signature(layer)
    watch.reusable = None
    watch.hold(layer, weight, watch.validated)
    if weight.data.data_ptr() == packed.data_ptr():
        watch.reusable = _outline(packed), weight.format, weight.scales, weight.tables
        if watch.guards and is_writable(layer) and (packed.is_cpu or packed.is_cuda):
            watch.sentinel = Sentinel(weight.data)
    return weight


def revalidate(layer: Any) -> None:
    """Bring the view up to date if the layer has a valid one. Its next call reports damage."""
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


def signature(layer: Any) -> Signature:
    """Identities, addresses and versions: one tuple for the packed bytes, one for their state.

    Each starts with the main tensor's address, then what counts edits in place.
    It reads no tensor values, so edits through `.data`, to inference tensors or by some of CUDA's
    `_foreach` operations leave it as it is: see `Sentinel`.
    Identities can be reused once their objects die: see `signed_objects`.
    A record in `nn/records.py` must cover all that this reads.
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


def _refuse_mismatch(
    before: Sample, now: Sample, then: Signature | None, signed: Signature
) -> None:
    """Raise if the bytes have changed without their scales, or the scales without their bytes.

    `then` is the signature that went with `before`, or None if a move or a copy lies in between.
    Scales that were edited in place, or all multiplied by one factor, are taken as meant.
    """
    same_address = then is None or then[0][0] == signed[0][0]
    same_bytes = then is None or then[0][:2] == signed[0][:2]
    same_scales = (then is None or then[1] == signed[1]) and before.scales == now.scales
    scales_edited = then is not None and then[1][0] == signed[1][0] and then[1][1] != signed[1][1]
    kept = sum(old == new for old, new in zip(before.data, now.data, strict=False))

    if same_bytes and before.data == now.data and not scales_edited:  # noqa: SIM102
        if not _proportional(before.scales, now.scales):
            found = "unrelated scales beside the same bytes, as from another layer"
            raise fault("foreign-state", "scales", "those the bytes were quantized with", found)
    if 2 * kept < len(before.data):
        if same_scales:
            found = "unrelated bytes beside the same scales, as from another layer"
            raise fault("foreign-state", "weight", "the bytes that the scales belong to", found)
        # A state dict holds the offset as text, so copying into its tensors leaves the old one.
        if same_address and now.offset and before.offset == now.offset:
            found = "the old one beside new bytes, as from another layer"
            raise fault("foreign-state", "nested_offset", "that of the new scales", found)
    elif same_scales and same_address and before.checksum not in (None, now.checksum):
        found = "some changed beside the same scales, as by a moving average of all parameters"
        raise fault("edited-in-place", "weight", "the packed bytes as quantized", found)


def _proportional(before: list[float], now: list[float]) -> bool:
    """Whether most scales are unchanged, but for rounding and one common factor."""
    ratios = [new / old for old, new in zip(before, now, strict=False) if old]
    if not ratios:
        return True
    factor = statistics.median(ratios)
    return 2 * sum(abs(ratio - factor) <= 0.02 * abs(factor) for ratio in ratios) >= len(ratios)
