"""`patch`'s report, which describes the model as it is whenever the report is read."""

import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.nn.parameter import is_lazy

from safeq import backends, blocks, experts, ops
from safeq.diagnosis import find_structural_faults
from safeq.diagnosis.adapters import adapter_parameters, is_whole, read_together
from safeq.diagnosis.bypass import find_late_repairs, taken_over
from safeq.diagnosis.checkpointing import checkpointed, is_reentrant
from safeq.diagnosis.layers import NOT_PATCHED, find_missing_quantization
from safeq.diagnosis.loaded import unplaced_keys
from safeq.experts.lora import ParamWrapper
from safeq.nn import LoraLinear, QuantizedLinear, swap
from safeq.nn.hooks import forward_replaced
from safeq.nn.swap import base_of
from safeq.private.torch import edit_count
from safeq.report import Finding, Report
from safeq.weights import last_weight, layers_and_stacks, quantized_layers, signature
from safeq.weights.bnb.repair import OFFLOADED, why_unread

# `matmul` changes results, and a default is off only by choice, so neither gets a tip.
_TIP = (
    "Tip: with memory=0.9 among safeq.patch's options, checkpointed blocks keep their "
    "activations in up to 90% of the device's memory, and recompute only the rest."
)
_DENSE = "The model has no bitsandbytes layers, so its linear layers run as they did before."
_SCALARS = frozenset({bool, int, float, str, type(None)})
_DEPTH = 5  # reaches an entry of a list in an adapter's config


class PatchReport(Report):
    """It does not keep the model alive, and afterwards shows what it saw last."""

    def __init__(self, model: nn.Module, repairs: list[Finding]) -> None:
        self._model, self._repairs = weakref.ref(model), repairs
        self.live = [backends.disabled]
        self._findings: list[Finding] = []  # `patch` reads them at once
        self._fingerprint: object = None  # of the model that they describe
        self._routes = _routes(model)

    @property
    def findings(self) -> list[Finding]:  # type: ignore[override]
        model = self._model()
        if model is not None and (now := _fingerprint(model)) != self._fingerprint:
            self._findings, self._fingerprint = _findings(model), now
        return [*self._repairs, *self._findings]

    @property
    def routes(self) -> dict[str, list[str]]:  # type: ignore[override]
        if (model := self._model()) is not None:
            self._routes = _routes(model)
        return self._routes

    @property
    def notes(self) -> list[str]:
        if (model := self._model()) is None:
            return ["The model no longer exists. This is how it last ran.", *super().notes]
        dense = [] if any(layers_and_stacks(model)) else [_DENSE]
        return [*dense, *blocks.describe(model), *super().notes]

    @property
    def tip(self) -> str:
        model = self._model()
        return _TIP if model is not None and "memory" in blocks.unused_options(model) else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (self.findings, self.routes)


def _layers_of(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """(name, the adapter layer around it or itself, bitsandbytes layer) for each of the latter."""
    quantized = {layer for _, layer in quantized_layers(model)}
    for name, module in model.named_modules():
        base = base_of(module)
        if base in quantized:
            quantized.remove(base)
            yield name, module, base


def _fingerprint(model: nn.Module) -> list[Any]:
    """A value that changes whenever the findings could, and keeps no module alive.

    It covers every attribute of every module, so a new kind of finding needs no entry here.
    """
    modules = list(model.modules())
    return [
        [(id(m), type(m), _summary(vars(m)), _summary(unplaced_keys.get(m))) for m in modules],
        [signature(layer) for _, layer in quantized_layers(model)],
        [is_reentrant(block) for block in checkpointed(model).values()],
        _trained_values(model, modules),
    ]


def _summary(value: Any, depth: int = _DEPTH) -> Any:
    """Containers and the libraries' configs by their contents, and other objects by identity."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, str):
        return value
    if isinstance(value, torch.Tensor):
        shape = None if is_lazy(value) else value.shape
        return id(value), kind, shape, value.dtype, value.device, value.requires_grad
    if depth and isinstance(value, dict):
        return [
            (key if type(key) in _SCALARS else id(key), _summary(item, depth - 1))
            for key, item in value.items()
        ]
    if depth and isinstance(value, list | tuple | set):
        return [_summary(item, depth - 1) for item in value]
    from_library = kind.__module__.startswith(("peft.", "transformers."))
    if depth and from_library and not isinstance(value, nn.Module):
        return kind, _summary(getattr(value, "__dict__", None), depth - 1)
    return id(value), kind


def _trained_values(model: nn.Module, modules: list[nn.Module]) -> object:
    """An edit through `.data`, as some optimizers make, raises no version counter."""
    layers = [module for module in modules if isinstance(module, BaseTunerLayer)]
    trained = {id(p): p for layer in layers for _, p in adapter_parameters(layer)}
    trained |= {id(p): p for p in model.parameters() if layers and p.requires_grad}
    whole = [p for p in trained.values() if is_whole(p) and p.is_floating_point()]
    bounds = {(id(p), i): bound for p in whole for i, bound in enumerate(p.detach().aminmax())}
    return read_together(bounds), [edit_count(p) for p in whole]


def _findings(model: nn.Module) -> list[Finding]:
    message = "The layer has a class or a forward of its own, which safeq leaves in charge."
    fix = "Use bitsandbytes' own class, and call safeq.patch before replacing any forward."
    names = [name for name, _, base in _layers_of(model) if _runs_its_own_code(base)]
    left = [Finding("not-patched", name, message, fix, "warning") for name in names]
    left += find_missing_quantization(model)
    return [*find_late_repairs(model), *left, *find_structural_faults(model)]


def _runs_its_own_code(base: nn.Module) -> bool:
    known = isinstance(base, QuantizedLinear) or type(base) in swap.SWAP_IN
    return not known or forward_replaced(base)


def _routes(model: nn.Module) -> dict[str, list[str]]:
    routes: dict[str, list[str]] = {}
    taken = taken_over(model)
    kernels: dict[Hashable, str] = {}  # most layers are like others, and planning is slow
    for name, outer, base in _layers_of(model):
        if _runs_its_own_code(base):
            continue
        route = NOT_PATCHED
        if base in taken:
            route = f"{taken[base]} reads the weight itself, so safeq does not run there"
        elif isinstance(base, QuantizedLinear):
            route = f"{_who_runs(outer, base)}. {_weight_and_kernels(base, kernels)}"
        routes.setdefault(route, []).append(name)
    adapted = {m.stack() for m in model.modules() if isinstance(m, ParamWrapper)}
    for name, stack in experts.stacks(model):
        route = "safeq runs the experts, which have no adapter"
        if forward_replaced(stack.owner):
            route = "the experts' forward is replaced by other code"
        elif stack in adapted:
            route = "safeq runs the experts with their adapter fused in"
        routes.setdefault(f"{route}. {_weight_and_kernels(stack, kernels)}", []).append(name)
    return routes


def _who_runs(outer: nn.Module, base: nn.Module) -> str:
    if outer is base:
        return "safeq runs the weight, which has no adapter"
    reason: object = f"{type(outer).__module__}.{type(outer).__name__}"
    if isinstance(outer, LoraLinear):
        reason = "its forward is replaced" if forward_replaced(outer) else outer.fused_adapters()
    if isinstance(reason, str):
        return f"safeq runs the weight, and the adapter goes through peft ({reason})"
    return "safeq runs the weight with its adapter fused in"


def _weight_and_kernels(base: Any, kernels: dict[Hashable, str]) -> str:
    weight = last_weight(base)
    if reason := why_unread(base):
        return f"Weight: {reason}"
    if weight is None:
        changed = "changed since its last call, and validated again on its next"
        return f"Weight: {OFFLOADED if base.weight.is_meta else changed}"
    holder, count = (base.owner, base.shape[0]) if isinstance(base, experts.Stack) else (base, 0)
    in_int8 = getattr(holder, "matmul", None) == "int8"
    options = getattr(holder, "compute_dtype", None), count, in_int8
    if (key := (weight.format, weight.data.device, *options)) not in kernels:
        kernels[key] = ops.describe_plans(weight, *options)
    return f"Weight: {weight.format.describe()}. Kernels: {kernels[key]}"
