"""Remembering the validated operands of a layer, or of layers that share a launch.

peft and users edit layers in place, without notice, so every call must look for changes. A record
lists the dictionaries and tensors that the validation read. A few short loops then show that
none of them has changed, which is quicker than validating.
"""

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safeq.backends.device import tracer
from safeq.nn.hooks import Attached, intercepted
from safeq.ops.linear import Layer, described
from safeq.options import Matmul
from safeq.private.accelerate import HOOK
from safeq.private.dynamo import dict_version, dict_versions_work
from safeq.private.torch import CALL_HOOKS, no_subclass_overrides
from safeq.weights import current_weight
from safeq.weights.bnb.tracking import WATCH, signed_objects

CALLS_BEFORE_RECORD = 8
# A record costs what it saves in so many calls. If it lasts for fewer, as when DPO switches the
# adapter off in every step, the next one waits for longer.
_WORTHWHILE_USES, _PAUSE = 16, 120


class Operands(NamedTuple):
    """What `ops.shared_linear` takes beside the input."""

    layers: Sequence[Layer]
    compute_dtype: torch.dtype | None
    matmul: Matmul | None
    move_to: torch.device | None  # where accelerate's skipped hooks would put the input


def recall(modules: Sequence[nn.Module], first_base: nn.Module) -> Operands | None:
    """What `remember` was given, if validating these modules would give the same again."""
    watch = first_base.__dict__.get(WATCH)
    if watch is None or (record := watch.records.get(key := (*map(id, modules),))) is None:
        return None
    try:
        if record.holds():
            record.uses += 1
            return record.operands
    except RuntimeError:  # from a tensor that has no storage or no version any more
        pass
    watch.records.pop(key, None)
    watch.calls = 0 if record.uses >= _WORTHWHILE_USES else -_PAUSE
    return None


def is_due(first_base: nn.Module) -> bool:
    """Counts a call that was validated, and says whether to `remember` its operands."""
    watch = first_base.__dict__[WATCH]
    watch.calls += 1
    return watch.calls >= CALLS_BEFORE_RECORD and dict_versions_work() and not tracer()


def remember(modules: Sequence[nn.Module], bases: Sequence[Any], operands: Operands) -> None:
    """For operands that have just been validated, and that are the modules' own tensors."""
    watch = vars(bases[0])[WATCH]
    records, key = watch.records, (*map(id, modules),)
    try:
        records[key] = _Record(modules, bases, operands, lambda _: records.pop(key, None))
        watch.calls = 0
    except _Unrecordable:
        watch.calls = -_PAUSE


class _Unrecordable(Exception):
    """Something could change without a trace in a dictionary or a tensor."""


class _Record:
    """It is dropped along with any module or view of a weight, so it keeps no memory from them."""

    __slots__ = (
        "_classes", "_empty", "_factors", "_forwards", "_leases", "_lists", "_packed", "_scales",
        "_sentinels", "_tables", "_versions", "operands", "uses",
    )  # fmt: skip

    def __init__(
        self, modules: Sequence[Any], bases: Sequence[Any], operands: Operands, drop: Any
    ) -> None:
        parts, containers, scales = list(modules), list[Any](), list[Tensor]()
        for module, base in zip(modules, bases, strict=True):
            if module is not base:
                adapter_parts, tables = module.read_for_adapters()
                parts += base, *adapter_parts
                containers += tables
            tables, tensors = _read_for_weight(base)
            containers += tables
            scales += tensors
        containers += (table for part in parts for table in _read_for_call(part))
        if not set(map(type, containers)) <= {dict, OrderedDict, list, tuple}:
            raise _Unrecordable

        # `update` can fill an empty dictionary and leave its version as it is.
        self._empty = [each for each in containers if not each]
        self._tables = [each for each in containers if each and isinstance(each, dict)]
        self._versions = sum(map(dict_version, self._tables))  # they only ever rise
        self._lists = [(each, each[:]) for each in containers if each and isinstance(each, list)]
        self._classes = [(weakref.ref(part, drop), type(part)) for part in parts]
        self._forwards = [(cls, cls.forward) for cls in set[Any](map(type, modules))]

        watches = [vars(base)[WATCH] for base in bases]
        self._leases = [weakref.ref(watch.lease, drop) for watch in watches]
        self._sentinels = [
            (weakref.ref(base), watch.weight)
            for base, watch in zip(bases, watches, strict=True)
            if watch.sentinel
        ]
        packed = [(base._parameters, base.weight) for base in bases]
        self._packed = [(table, t.data_ptr(), t._version, t.nbytes) for table, t in packed]
        self._scales = [(t, t.data_ptr(), t._version) for t in scales]

        layers = described(operands.layers)
        self.operands, self.uses = operands._replace(layers=layers or operands.layers), 0
        self._factors = [
            (t, (type(t), t.data_ptr(), t.shape, t.dtype, t.device, t.is_contiguous()))
            for t in (layers.trained if layers else ())
            if t is not None
        ]

    def holds(self) -> bool:
        if any(self._empty) or sum(map(dict_version, self._tables)) != self._versions:
            return False
        for each, copy in self._lists:
            if each != copy:
                return False
        for module, cls in self._classes:
            if type(module()) is not cls:
                return False
        for cls, forward in self._forwards:
            if cls.forward is not forward:
                return False
        with no_subclass_overrides():  # with the dictionaries, this covers a weight's `signature`
            for table, address, edits, size in self._packed:
                t = table["weight"]
                if t.data_ptr() != address or t._version != edits or t.nbytes != size:
                    return False
        for t, address, edits in self._scales:
            if t.data_ptr() != address or t._version != edits:
                return False
        for t, seen in self._factors:
            if (type(t), t.data_ptr(), t.shape, t.dtype, t.device, t.is_contiguous()) != seen:
                return False
        for base, weight in self._sentinels:
            if current_weight(base()) is not weight:
                return False
        return not intercepted()


def _read_for_call(module: nn.Module) -> list[Any]:
    """The dictionaries that hold a module's attributes, its tensors and its hooks."""
    state = vars(module)
    if isinstance(state.get("forward"), Attached):
        raise _Unrecordable
    tables = [state, *(state[name] for name in CALL_HOOKS)]
    if isinstance(module, nn.Linear):
        # Any other tensor is lent for one call, or computed in each.
        for name in "weight", "bias":
            if not isinstance(module._parameters.get(name, ...), nn.Parameter | None):
                raise _Unrecordable
        tables.append(module._parameters)
    return [*tables, vars(state[HOOK])] if HOOK in state else tables


def _read_for_weight(base: Any) -> tuple[list[Any], list[Tensor]]:
    """The dictionaries and the tensors of a layer's quantization state."""
    state, packed = vars(base), base._parameters.get("weight")
    if packed is None or state[WATCH].signature is None:
        raise _Unrecordable
    tables, tensors = [vars(packed)], []
    for part in state.get("state"), *signed_objects(base):
        if isinstance(part, Tensor):
            tensors.append(part)
        elif isinstance(part, list):  # the oldest form of a state
            raise _Unrecordable
        elif hasattr(part, "__dict__"):
            tables.append(vars(part))
    if any(tensor.is_inference() for tensor in (packed, *tensors)):  # it counts no edits
        raise _Unrecordable
    return tables, tensors
