"""`patch`'s report, which describes the model as it is when the report is read."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from safeq import backends, experts, ops
from safeq.diagnosis.bypass import find_late_repairs
from safeq.diagnosis.other_kernels import taken_over
from safeq.diagnosis.structure import find_structural_faults
from safeq.nn import LoraLinear, QuantizedLinear, adoption
from safeq.nn.hooks import forward_replaced
from safeq.nn.matmul import describe_matmul
from safeq.nn.merge_steps import base_of
from safeq.report import Finding, Report
from safeq.weights import last_weight, quantized_layers
from safeq.weights.repairs import OFFLOADED, why_unread


class PatchReport(Report):
    """It does not keep the model alive, and afterwards shows what it saw last."""

    def __init__(self, model: nn.Module, repairs: list[Finding]) -> None:
        self._model, self._repairs = weakref.ref(model), repairs
        self.live = [backends.set_aside]
        self._findings: list[Finding] = []  # `patch` reads them at once
        self._routes = _routes(model)

    @property
    def findings(self) -> list[Finding]:  # type: ignore[override]
        if (model := self._model()) is not None:
            self._findings = _findings(model)
        return [*self._repairs, *self._findings]

    @property
    def routes(self) -> dict[str, list[str]]:  # type: ignore[override]
        if (model := self._model()) is not None:
            self._routes = _routes(model)
        return self._routes

    @property
    def notes(self) -> list[str]:
        if (model := self._model()) is None:
            return ["The model no longer exists; this is how it last ran.", *super().notes]
        return [*describe_matmul(model), *super().notes]

    def add_notes(self, method: Any) -> None:
        """Show the lines that a bound method returns, for as long as its object lives."""
        source = weakref.WeakMethod(method)
        self.live.append(lambda: (source() or list)())

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (self.findings, self.routes)


def layers_of(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """(name, the adapter layer around it or itself, bitsandbytes layer) for each of the latter."""
    quantized = {layer for _, layer in quantized_layers(model)}
    for name, module in model.named_modules():
        base = base_of(module)
        if base in quantized:
            quantized.remove(base)
            yield name, module, base


def _findings(model: nn.Module) -> list[Finding]:
    message = "The layer has a class or a forward of its own, which safeq leaves in charge."
    fix = "Use bitsandbytes' own class, and call safeq.patch before replacing any forward."
    names = [name for name, _, base in layers_of(model) if _runs_its_own_code(base)]
    left = [Finding("not-patched", name, message, fix, "warning") for name in names]
    return [*find_late_repairs(model), *left, *find_structural_faults(model)]


def _runs_its_own_code(base: nn.Module) -> bool:
    known = isinstance(base, QuantizedLinear) or type(base) in adoption.SWAP_IN
    return not known or forward_replaced(base)


def _routes(model: nn.Module) -> dict[str, list[str]]:
    routes: dict[str, list[str]] = {}
    taken = taken_over(model)
    for name, outer, base in layers_of(model):
        if _runs_its_own_code(base):
            continue
        route = "stock bitsandbytes, not patched"
        if base in taken:
            route = f"not on safeq: {taken[base]} reads the weight itself"
        elif isinstance(base, QuantizedLinear):
            route = f"{_adapter_route(outer, base)}; {_base_route(base)}"
        routes.setdefault(route, []).append(name)
    for name, stack, how in experts.describe(model):
        routes.setdefault(f"{how}; {_base_route(stack)}", []).append(name)
    return routes


def _base_route(base: Any) -> str:
    weight = last_weight(base)
    if reason := why_unread(base):
        return reason
    if weight is None:
        return OFFLOADED if base.weight.is_meta else "changed, and validated when it runs"
    holder, count = (base.owner, base.shape[0]) if isinstance(base, experts.Stack) else (base, 0)
    in_int8 = getattr(holder, "matmul", None) == "int8"
    kernels = ops.routes(weight, getattr(holder, "compute_dtype", None), count, in_int8)
    return f"{weight.format.describe()} on {kernels}"


def _adapter_route(outer: nn.Module, base: nn.Module) -> str:
    if outer is base:
        return "no adapter"
    if not isinstance(outer, LoraLinear):
        return f"adapter through peft ({type(outer).__module__}.{type(outer).__name__})"
    fused = "its forward is replaced" if forward_replaced(outer) else outer.fused_adapters()
    return f"adapter through peft ({fused})" if isinstance(fused, str) else "adapter fused"
