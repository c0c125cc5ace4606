"""A forward pass with a hook on every module, which shows where values go wrong.

Hooks take layers off their fused path, so this is a pass of its own, apart from the trial step.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from safeq import experts
from safeq.diagnosis.bypass import bypassed_adapter, other_kernels, skip_it, taken_over
from safeq.diagnosis.parents import Read
from safeq.errors import let_interrupts_through
from safeq.nn.swap import base_of
from safeq.private.torch import is_sharded
from safeq.report import Finding
from safeq.weights import LAYER_TYPES, holds_floats, quantized_layers
from safeq.weights.bnb.tracking import signed_objects

_FLOAT16_MAX = torch.finfo(torch.float16).max
_CASTS = ("to", "type")
# These take only a tensor's shape, dtype and device.
READ_NO_VALUES = (
    *(getattr(torch.Tensor, name) for name in dir(torch.Tensor) if name.startswith("new_")),
    *(function for name, function in vars(torch).items() if name.endswith("_like")),
)


class Observation(TorchFunctionMode):
    """What one pass did: the layers' outputs, and who else touched their weights."""

    def __init__(self, model: nn.Module, forward: Callable[[], object]) -> None:
        super().__init__()
        self._model = model
        self._names = {module: name for name, module in model.named_modules()}
        self._running: list[nn.Module] = []
        self.ran: set[nn.Module] = set()
        self._finite: list[tuple[nn.Module, torch.Tensor]] = []  # for each output, in order
        self._peaks: list[tuple[nn.Module, torch.Tensor]] = []  # of linear layers' ins and outs
        self._experts = set(filter(experts.is_supported, self._names))
        layers = [m for _, m in quantized_layers(model) if not (is_sharded(m) or holds_floats(m))]
        # Layers by the addresses of their tensors.
        self._bytes = {address: m for m in layers for address in _addresses([m.weight])}
        self._scales = {address: m for m in layers for address in _addresses(signed_objects(m))}
        self._packed = set(layers)
        adapted = (base_of(module) for module in self._names if isinstance(module, BaseTunerLayer))
        dense = [m for m in adapted if isinstance(m, nn.Linear) and m not in self._packed]
        self._floats = {address: m for m in dense for address in _addresses([m.weight])}
        self._readers: dict[nn.Module, str] = {}  # who used a layer's weight outside its call
        self._asked: Any = None  # the layer whose packed dtype was taken last
        self._casters: dict[nn.Module, str] = {}  # who cast floats to a layer's packed dtype
        self.dequantized: set[nn.Module] = set()  # the layers whose scales were used there too
        with ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            try:
                with self:
                    forward()
            except Exception as error:  # the real call reports it; what led to it is wanted
                let_interrupts_through(error)

    def first_not_finite(self) -> str | None:
        return next((self._names[module] for module, finite in self._finite if not finite), None)

    def misreads(self) -> list[Read]:
        """The quantized layers whose bytes were taken for floats, or their dtype for a float's."""
        called = set(map(base_of, self.ran))
        reads = {m: Read(m, who, False, True) for m, who in self._casters.items()}
        for layer, who in self._readers.items():
            if layer in self._packed and layer not in self.dequantized:
                reads[layer] = Read(layer, who, True, layer not in called)
        return list(reads.values())

    def findings(self, without_gradient: set[nn.Module]) -> Iterator[Finding]:
        """`without_gradient` holds the adapter layers that the trial step did not train."""
        for read in self.misreads():
            name = self._names[read.layer]
            message = f"{read.reader} cast floats to the integer dtype of this layer's .weight."
            if read.values:
                message = (
                    f"{read.reader} computed with this layer's packed .weight, without its scales."
                )
            yield Finding("weight-read", name, message, skip_it(name))
        used, called = self.ran | set(self._readers), set(map(base_of, self.ran))
        # The known frameworks have a finding already, with a better remedy.
        own_kernels = (
            self.dequantized.intersection(self._readers) - called - {*taken_over(self._model)}
        )
        for module, name in self._names.items():
            base = base_of(module)
            if module in without_gradient and module not in self.ran and base in used:
                finding = bypassed_adapter(
                    name, "The model used this layer's base without calling it"
                )
                quantized = isinstance(base, LAYER_TYPES)
                yield finding if quantized else replace(finding, severity="warning")
            elif base is not module and base in own_kernels:
                yield other_kernels(name, self._readers[base])
        yield from self._overflow()

    def _overflow(self) -> Iterator[Finding]:
        for module, peak in self._peaks:
            if _FLOAT16_MAX < (value := float(peak)) < float("inf"):
                message = (
                    f"Activations reach {value:.3g} here. float16 ends at {_FLOAT16_MAX:.0f}, so "
                    "under Trainer's fp16=True they would overflow."
                )
                fix = "Train with bf16=True, or in float32."
                yield Finding("float16-overflow", self._names[module], message, fix, "warning")
                return

    def _enter(self, module: nn.Module, _: Any) -> None:
        self._running.append(module)
        self.ran.add(module)

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if _is_float(output):
            self._finite.append((module, output.isfinite().all()))
        # Autocast narrows both sides of these.
        if isinstance(module, nn.Linear | Conv1D) or module in self._experts:
            sides = filter(_is_float, (*inputs[:1], output))
            self._peaks += [(module, side.abs().max()) for side in sides]
        if self._running and self._running[-1] is module:
            self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ == "mul" and self._experts.intersection(self._running[-1:]):
            gated = func(*args, **kwargs)  # the down projection's input, which no hook sees
            if _is_float(gated):
                self._peaks.append((self._running[-1], gated.abs().max()))
            return gated
        if any(isinstance(module, (*LAYER_TYPES, BaseTunerLayer)) for module in self._running):
            return func(*args, **kwargs)
        reader = type(self._running[-1] if self._running else self._model).__name__
        used = set() if func in READ_NO_VALUES else _addresses([*args, *kwargs.values()])
        try:
            result = func(*args, **kwargs)
            self._follow_dtype(func, args, result, reader)
            made = _addresses([result])
            used = used - made if made else set()  # a view or a size computes nothing
            return result
        finally:
            for weights in self._bytes, self._floats:
                self._readers.update((weights[a], reader) for a in used if a in weights)
            self.dequantized.update(self._scales[a] for a in used if a in self._scales)

    def _follow_dtype(self, func: Any, args: Any, result: Any, reader: str) -> None:
        if isinstance(result, torch.dtype) and not result.is_floating_point:
            for address in _addresses(args) & self._bytes.keys():
                self._asked = self._bytes[address]
        elif self._asked is not None and func.__name__ in _CASTS:
            packed = self._asked.weight.dtype
            if _is_float(args[0]) and getattr(result, "dtype", None) == packed:
                self._casters[self._asked] = reader


def _is_float(value: Any) -> bool:
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return dense and value.is_floating_point() and value.numel() > 0


def _addresses(values: Iterable[Any]) -> set[int]:
    """Of the dense tensors among the values, and in lists of them."""
    flat = (v for value in values for v in (value if isinstance(value, list | tuple) else [value]))
    tensors = (t for t in flat if isinstance(t, torch.Tensor) and t.layout == torch.strided)
    return {tensor.data_ptr() for tensor in tensors} - {0}
