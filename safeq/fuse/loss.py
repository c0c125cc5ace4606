"""The loss without the logits.

In a call with labels, the head's linear layers return `DeferredLogits`, and the model's own code
goes on from there. So its scales, soft caps, shifts and further losses need no table.
"""

import contextlib
import inspect
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from safeq import ops
from safeq.backends.device import tracer
from safeq.fuse import cross_entropy
from safeq.fuse.formula import Product, announce
from safeq.fuse.logits import ForwardPass, LossCounts, deferred_linear
from safeq.nn import QuantizedLinear
from safeq.nn.hooks import forward_replaced
from safeq.nn.optimization import Method, Stacks
from safeq.private import torch as private
from safeq.private.accelerate import OLD_FORWARD
from safeq.report import counted
from safeq.weights import compute_dtype, current_weight

_PLAIN = (Tensor, nn.Parameter)
_FORWARDS = (nn.Linear.forward, QuantizedLinear.forward)
_NEEDED = "the model's code needs the logits themselves"
_HOOKED = "hooks on the logits wanted their gradient in two steps in a row"
_BYPASSED = "the head does not call its linear layer"
_OWN_LOSS = "the model has a loss_function of its own"

_running: ContextVar["_Call | None"] = ContextVar("running", default=None)


def is_deferring() -> bool:
    """Whether a head that is called now may leave its logits for later, and then announce them."""
    return _running.get() is not None


class _WholeLogits(Exception):
    """Says why a head computes its logits as usual."""


class _Call(ForwardPass):
    reason: str | None = None  # why it has no chunked loss, once the head has been called


class ChunkedLoss:
    def __init__(self, model: nn.Module, stacks: Stacks) -> None:
        self._models: list[Any] = list(filter(_has_head_and_loss, model.modules()))
        self.counts, self._reasons = LossCounts(), Counter[str]()
        self._latest = deque[_Call](maxlen=2)  # that had a chunked loss and gradients
        self._busy = threading.Lock()

    def methods(self) -> Iterable[Method]:
        return [Method(each, "forward", partial(self._forward, each)) for each in self._models]

    def describe(self) -> Iterator[str]:
        counts = self.counts
        if counts.losses:
            yield (
                f"The loss ran without the logits in {counted(counts.losses, 'call')}: "
                f"{counts.labelled:,} of {counts.positions:,} positions went through the head."
            )
        elif self._reasons:
            yield "The loss has not run without the logits."
        elif self._models:
            yield "The loss will run without the logits, in calls that pass labels."
        if counts.read_later:
            calls = counted(counts.read_later, "call")
            yield f"  The logits of {calls} were read, and so computed later."
        for reason, count in self._reasons.most_common():
            yield f"  {counted(count, 'call')} computed all logits: {reason}."

    def _forward(self, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A model within this one, or another thread, finds the head taken.
        if kwargs.get("labels") is None or not self._busy.acquire(blocking=False):
            return stock(*args, **kwargs)
        call = _Call(self.counts)
        is_always_hooked = [each.is_hooked for each in self._latest] == [True, True]
        with contextlib.ExitStack() as undo:
            undo.callback(self._busy.release)
            undo.callback(setattr, call, "is_running", False)
            # It may hand the logits to compiled code, which needs their memory.
            if not str(getattr(model.loss_function, "__module__", "")).startswith("transformers."):
                call.reason = _OWN_LOSS
            elif is_always_hooked and torch.is_grad_enabled():  # then chunks only add work
                call.reason = _HOOKED
            elif layers := _widest_layers(model.get_output_embeddings()):
                undo.callback(_running.reset, _running.set(call))
                for layer in layers:
                    undo.enter_context(_deferring(layer, call))
            else:
                call.reason = "the head is not a linear layer, or its forward is replaced"
            outputs = stock(*args, **kwargs)
        if call.has_loss and torch.is_grad_enabled():
            self._latest.append(call)
        has_logits = isinstance(outputs, dict) and "logits" in outputs  # TRL's own head has none
        if not call.has_loss and (call.reason or has_logits):
            self._reasons[call.reason or _BYPASSED] += 1
        return outputs


def _has_head_and_loss(module: nn.Module) -> bool:
    return (
        isinstance(module, PreTrainedModel)
        and "labels" in inspect.signature(type(module).forward).parameters
        and isinstance(module.get_output_embeddings(), nn.Module)
    )


def _widest_layers(head: Any) -> list[nn.Linear]:
    """The head, or in an adapted one all layers whose output is as wide as the vocabulary."""
    modules = head.modules() if isinstance(head, nn.Module) else ()
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    width = max(map(_width, layers), default=0)
    widest = [layer for layer in layers if _width(layer) == width]
    return [
        each for each in widest if type(each).forward in _FORWARDS and not forward_replaced(each)
    ]


def _width(layer: nn.Linear) -> int:
    """peft's copy of a tied head has its `in_features` and `out_features` the wrong way round."""
    is_whole = type(layer) is nn.Linear and layer.weight.ndim == 2
    return layer.weight.shape[0] if is_whole else layer.out_features


@contextlib.contextmanager
def _deferring(layer: nn.Linear, call: _Call) -> Iterator[None]:
    """For one call only, since peft and `resize_token_embeddings` replace a head at any time."""
    attributes = vars(layer)
    slot = OLD_FORWARD if OLD_FORWARD in attributes else "forward"  # within accelerate's hook
    previous = attributes.get(slot)
    attributes[slot] = partial(_linear, layer, call, getattr(layer, slot))
    try:
        yield
    finally:
        if previous is None:
            del attributes[slot]
        else:
            attributes[slot] = previous


def _linear(layer: Any, call: _Call, stock: Callable[..., Tensor], *args: Any, **named: Any) -> Any:
    if torch.compiler.is_compiling() or _running.get() is not call or named or len(args) != 1:
        return stock(*args, **named)
    [x] = args
    try:
        product, dtype = _product(layer, x)
    except _WholeLogits as reason:
        call.reason = str(reason)
        announce("logits", x.shape[:-1].numel())
        return stock(x)
    call.reason = call.reason or _NEEDED
    return deferred_linear(call, product, (*x.shape[:-1], len(product.weight))).to(dtype)


def _product(layer: Any, x: Tensor) -> tuple[Product, torch.dtype]:
    """The layer's operands as they are now, and the dtype of its output."""
    rows, kind = x.shape[:-1].numel(), x.device.type
    if kind not in ("cpu", "cuda"):
        raise _WholeLogits(f"the head is on {kind}")
    if kind == "cuda" and rows * _width(layer) <= cross_entropy.CHUNK:
        raise _WholeLogits("they fit in one chunk")  # finding the labelled rows would cost a wait
    if tracer() or (kind == "cuda" and torch.cuda.is_current_stream_capturing()):
        raise _WholeLogits("the call is being traced, transformed or captured")
    if private.saved_tensor_hooks():
        raise _WholeLogits("hooks on saved tensors checkpoint or offload the head")
    if layer._backward_hooks:
        raise _WholeLogits("the head has a backward hook")

    packed, weight, bias = None, layer.weight, layer.bias
    if isinstance(layer, QuantizedLinear) and (packed := current_weight(layer)) is not None:
        device, shape = packed.data.device, packed.shape
    elif type(weight) in _PLAIN and not hasattr(weight, "ds_id"):
        device, shape = weight.device, weight.shape
    else:
        raise _WholeLogits(f"the head's weight is a {type(weight).__name__} or partitioned")
    if getattr(layer, "merged_terms", ()):
        raise _WholeLogits("an adapter is merged into the quantized head")

    dtype = result = x.dtype
    if torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        result = result if packed is not None else dtype
    elif packed is not None:
        dtype = compute_dtype(layer, x) or dtype
    elif any(each is not None and each.dtype != dtype for each in (weight, bias)):
        raise _WholeLogits("the head's dtype is not its input's")
    if type(x) not in _PLAIN or not rows or (x.device, x.shape[-1:]) != (device, shape[1:]):
        raise _WholeLogits("the head's input is empty or unusual")

    # An optimizer changes a trained weight, and FSDP frees any, before the logits may be read.
    is_trained = packed is None and weight.requires_grad
    is_copied = is_trained or packed is not None or private.is_sharded(layer)
    if is_copied and rows < shape[1] // (1 if is_trained and torch.is_grad_enabled() else 4):
        raise _WholeLogits("they take less memory than the copies of the head that chunks need")
    if packed is not None:
        weight = ops.dequantize(packed, dtype).view(shape)
    else:
        weight = weight.to(dtype, copy=True) if is_copied else weight.detach()
    inputs = x.to(dtype, copy=True, memory_format=torch.contiguous_format).view(rows, -1)
    return Product(inputs, weight, None if bias is None else bias.to(dtype, copy=True)), result
