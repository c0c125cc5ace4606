"""Validating a whole model before anything in it is changed, and then repairing it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import bitsandbytes as bnb
from torch import nn

from safeq.errors import QuantStateError
from safeq.private import accelerate
from safeq.private.torch import is_sharded
from safeq.report import Finding
from safeq.weights.bnb.checks import Reading, fault, naming
from safeq.weights.bnb.layers import (
    LAYER_TYPES,
    find_state,
    has_fp16_weights,
    holds_floats,
    is_partitioned,
    keeps_floats,
    layers_and_stacks,
    plain_torch,
    sharers,
)
from safeq.weights.bnb.tracking import WATCH, adopt, current_weight, examine, revalidate, watch_of
from safeq.weights.bnb.write import keep_dense, relink, unshare_tables
from safeq.weights.format import Format

Outcome = Reading | QuantStateError | str  # a string says why there is nothing to read
OFFLOADED = "offloaded, and validated when it runs"
DENSE = "dense float weights"

_QUANTIZED = (*LAYER_TYPES, bnb.nn.Embedding4bit, bnb.nn.Embedding8bit)


def scan(model: nn.Module) -> Iterator[tuple[str, Any, Outcome]]:
    """Validate each bitsandbytes layer in turn, changing nothing."""
    offloaded = {
        inner
        for module in model.modules()
        for hook in _hooks(module)
        if getattr(hook, "offload", False)
        for inner in module.modules()
    }
    owners: dict[int, tuple[str, Reading]] = {}
    shared = sharers(model)
    for name, layer in layers_and_stacks(model):
        outcome: Outcome
        holder = vars(layer).get("owner", layer)  # a stack's is its module of experts
        if holder in offloaded and not is_sharded(layer) and layer.weight.is_meta:
            outcome = _offloaded(name, layer)
        elif reason := why_unread(layer):
            outcome = reason
        elif layer in shared and holds_floats(layer):
            outcome = DENSE
        else:
            try:
                _refuse_tied(name, shared.get(layer, {}))
                outcome = examine(layer, name)
                _refuse_shared_scales(name, outcome, owners)
            except QuantStateError as error:
                outcome = error
        yield name, layer, outcome


def why_unread(layer: Any) -> str | None:
    """Why the layer has no quantized weight to validate now, if it has none."""
    if is_sharded(layer):
        return "sharded by FSDP, and validated when it runs"
    if is_partitioned(layer):
        return "partitioned by ZeRO-3, and validated when it runs"
    if layer.weight.is_meta and holds_floats(layer):
        return "not loaded yet, and validated when it runs"
    if has_fp16_weights(layer):
        return "float weights (has_fp16_weights)"
    return DENSE if keeps_floats(layer) else None


@dataclass
class RepairPlan:
    """The repairs that a model needs, all known to be possible."""

    findings: list[Finding] = field(default_factory=list)
    formats: dict[str, Format | str] = field(default_factory=dict)
    _steps: list[tuple[str, Any, Reading | None]] = field(default_factory=list)

    def apply(self) -> None:
        packed = [name for name, form in self.formats.items() if isinstance(form, Format)]
        guards = {*packed[:1], *packed[len(packed) // 2 :][:1], *packed[-1:]}
        with plain_torch():
            for name, layer, reading in self._steps:
                watch = watch_of(layer)
                watch.name, watch.guards = name, name in guards
                if isinstance(self.formats[name], Format):
                    adopt(layer, reading or examine(layer))
                    relink(layer)
                elif self.formats[name] == DENSE:
                    keep_dense(layer)
                    current_weight(layer)
        self._steps.clear()


def plan_repairs(model: nn.Module) -> RepairPlan:
    """Validate every layer, and raise the first `QuantStateError` before anything has changed."""
    plan = RepairPlan()
    for name, layer, outcome in scan(model):
        if isinstance(outcome, QuantStateError):
            raise outcome
        if isinstance(outcome, str):
            plan.formats[name] = outcome
            plan._steps.append((name, layer, None))
            continue
        plan.formats[name] = outcome.weight.format._replace(layout="row")
        plan.findings += [
            Finding(repair.code, name, repair.message, "safeq.patch repaired it.", "repaired")
            for repair in outcome.repairs
        ]
        # A repaired weight may be a copy. Reading it again later keeps one alive at a time.
        plan._steps.append((name, layer, None if outcome.repairs else outcome))
    return plan


def release(layer: Any) -> None:
    """Leave the layer as stock bitsandbytes needs it, and forget it."""
    watch_of(layer).let_go()  # a cleared CB matters to stock alone, and is not in the signature
    revalidate(layer)
    with plain_torch():
        unshare_tables(find_state(layer, getattr(layer, "weight", None)))
    del layer.__dict__[WATCH]


def _offloaded(name: str, layer: Any) -> QuantStateError | str:
    """accelerate brings back an int8 layer's scales with its weight, but not a 4-bit layer's."""
    scales = getattr(find_state(layer, layer.weight), "absmax", None)
    if not getattr(scales, "is_meta", False):
        return OFFLOADED
    remedy = (
        "Keep 4-bit layers on a device, or load with a device_map and "
        "llm_int8_enable_fp32_cpu_offload=True, which leaves offloaded blocks dense."
    )
    found = "scales that offloading has discarded"
    return QuantStateError(name, "absmax", "values", found, remedy, "on-meta")


def _hooks(module: nn.Module) -> tuple[Any, ...]:
    hook = module.__dict__.get(accelerate.HOOK)
    return getattr(hook, "hooks", (hook,))


def _refuse_tied(name: str, others: dict[str, nn.Module]) -> None:
    """transformers ties an embedding to the quantized head if the file holds only the head."""
    for other, module in others.items():
        if isinstance(module, nn.Embedding | nn.Linear) and not isinstance(module, _QUANTIZED):
            with naming(name):
                expected = f"floats, since {other} shares it"
                raise fault("tied-and-quantized", "weight", expected, "quantized data")


def _refuse_shared_scales(
    name: str, reading: Reading, owners: dict[int, tuple[str, Reading]]
) -> None:
    if reading.repairs:
        return
    owner, other = owners.setdefault(reading.weight.scales.data_ptr(), (name, reading))
    if other.sample.data != reading.sample.data:
        found = f"the very tensor that {owner} uses for other bytes"
        with naming(name):
            raise fault("foreign-state", "scales", "the layer's own", found)
