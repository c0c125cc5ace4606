"""Logits that are computed when they are first read.

To autograd they are an ordinary tensor, with the graph that the head and the model's code after it
would have made. Below autograd, an elementwise operator only extends their formula, and any other
gets their values. So whatever the model does with them is right, and the usual things are free.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from safeq.fuse.cross_entropy import Plan, chunked_cross_entropy
from safeq.fuse.formula import Formula, Product, announce, linear_gradients
from safeq.private import torch as private
from safeq.private.torch_subclasses import make_wrapper, refuse_address

aten = torch.ops.aten
_ARITHMETIC = {
    aten.tanh.default,
    aten.add.Tensor,
    aten.sub.Tensor,
    aten.mul.Tensor,
    aten.div.Tensor,
}
_COPIES = {private.copy_operator, aten.clone.default}  # accelerate and DDP make these of outputs
_VIEWS = {aten.view.default, aten.detach.default, aten.alias.default}
_COMPOSITES = {aten.to, aten.contiguous, aten.reshape}  # only inference mode leaves them whole
# These methods read memory without an operator.
_RAW = (
    *("numpy", "tolist", "data_ptr", "const_data_ptr", "storage", "untyped_storage"),
    *("apply_", "share_memory_", "is_shared", "__array__", "__dlpack__", "__repr__", "__format__"),
    *("__reduce_ex__", "__deepcopy__"),
)
_UNKNOWN = object()


@dataclasses.dataclass
class LossCounts:
    """What has become of a model's deferred logits."""

    losses: int = 0
    positions: int = 0
    labelled: int = 0
    read_later: int = 0


class ForwardPass:
    """What the logits of one call of a model share. It keeps none of them alive."""

    def __init__(self, counts: LossCounts) -> None:
        self.counts, self.is_running = counts, True
        self.has_loss = self.was_read = self.is_hooked = False
        self.members: list[weakref.ref[Tensor]] = []

    def is_watched(self) -> bool:
        """Whether anybody wants the gradient of the logits themselves."""
        alive = (member() for member in self.members)
        return self.is_hooked or any(each is not None and each.retains_grad for each in alive)

    def note_read(self) -> None:
        self.counts.read_later += self.has_loss and not (self.is_running or self.was_read)
        self.was_read = True


class _Values:
    """The [rows, vocabulary] matrix that a tensor and its views share."""

    def __init__(self, formula: Formula, products: list[Product], edits: list[int]) -> None:
        self.formula, self.products, self.edits = formula, products, edits
        self.matrix: Tensor | None = None

    def are_stale(self) -> bool:
        return self.edits != [private.edit_count(product.weight) for product in self.products]

    def compute(self) -> None:
        if self.are_stale():
            raise RuntimeError(
                "safeq computes outputs.logits when they are first read, but the output head's "
                "frozen weight has been changed in place since the forward pass. Read them before "
                "the change, or call safeq.patch(model, fuse=False)."
            )
        announce("logits", len(self.products[0].inputs))
        with torch.no_grad():
            self.matrix = self.formula.evaluate(self.products)
        self.products = []


class DeferredLogits(Tensor):
    contents: _Values
    source: ForwardPass
    node: Any  # its `grad_fn`, for as long as that is known to differentiate its formula

    @staticmethod
    def __new__(
        cls: Any, contents: _Values, source: ForwardPass, shape: Iterable[int],
        dtype: torch.dtype, device: torch.device,
    ) -> "DeferredLogits":  # fmt: skip
        self = make_wrapper(cls, tuple(shape), dtype=dtype, device=device)
        self.contents, self.source, self.node = contents, source, _UNKNOWN
        with private.no_subclass_overrides():
            refuse_address(self)
        source.members.append(weakref.ref(self))
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.no_subclass_overrides():
            if func is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
                return loss
            if func is Tensor.register_hook and not _is_fsdps(args[1]):
                args[0].source.is_hooked = True
            elif func is torch.autograd.grad:
                for logits in _deferred_in((args, kwargs)):
                    logits.source.is_hooked = True
            result = func(*args, **kwargs)
            if type(result) is cls and result.node is _UNKNOWN and result.source.is_running:
                # Not after `detach`, under `no_grad` or within an autograd function of the model's.
                parents = _deferred_in((args, kwargs))
                is_tracked = any(parent.grad_fn is not None for parent in parents)
                if all(map(_follows_formula, parents)) and is_tracked == bool(result.grad_fn):
                    result.node = result.grad_fn
            return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with private.no_subclass_overrides():
            if func.overloadpacket in _COMPOSITES:
                return func.decompose(*args, **kwargs)
            if (result := _deferred(func, args, kwargs)) is not None:
                return result
            leaves, structure = private.tree_flatten((args, kwargs))
            leaves = [_read(leaf) if type(leaf) is cls else leaf for leaf in leaves]
            plain_args, plain_kwargs = private.tree_unflatten(leaves, structure)
            if torch.Tag.inplace_view in func.tags and type(args[0]) is cls:  # such as `squeeze_`
                plain = func(*plain_args, **plain_kwargs)
                if plain.untyped_storage() is not _read(args[0]).untyped_storage():
                    raise RuntimeError(f"safeq's logits do not support {func}. Clone them first.")
                with private.no_dispatch_modes():
                    aten.as_strided_(args[0], plain.shape, plain.stride(), plain.storage_offset())
                return args[0]
            return func(*plain_args, **plain_kwargs)

    def detach(self) -> Tensor:
        """A read, since callers keep the result. Autograd's own detaching is not."""
        _read(self)
        return super().detach()


def _on_values(name: str) -> Callable[..., Any]:
    def method(self: DeferredLogits, *args: Any, **kwargs: Any) -> Any:
        return getattr(_read(self).requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


for _name in _RAW:
    setattr(DeferredLogits, _name, _on_values(_name))


def deferred_linear(source: ForwardPass, product: Product, shape: Iterable[int]) -> Tensor:
    """The product's logits, in that shape. Only its weight may be shared with others."""
    logits = _Linear.apply(source, product, shape, *product)
    logits.node = logits.grad_fn
    return logits


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: ForwardPass, product: Product, shape: Any, *_: Any) -> Tensor:
        inputs, weight, _bias = product
        ctx.set_materialize_grads(False)  # the loss goes around this node
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        contents = _Values(Formula(), [product], [private.edit_count(weight)])
        return DeferredLogits(contents, source, shape, inputs.dtype, inputs.device)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if dy is None:
            return (None,) * 6
        (inputs, weight), dy = ctx.saved_tensors, dy.reshape(-1, dy.shape[-1])
        return None, None, None, *linear_gradients(dy, inputs, weight, ctx.needs_input_grad[3:])


def _read(logits: DeferredLogits) -> Tensor:
    """A plain tensor on the memory that all its reads share, outside autograd."""
    contents = logits.contents
    if contents.matrix is None:
        with torch.inference_mode(logits.is_inference()):
            contents.compute()
        logits.source.note_read()
    assert contents.matrix is not None
    return contents.matrix.as_strided(logits.shape, logits.stride(), logits.storage_offset()).data


def _deferred(func: Any, args: Any, kwargs: dict[str, Any]) -> DeferredLogits | None:
    """The operator's result, if that can be had without the values."""
    if not (func in _VIEWS or func in _COPIES or func in _ARITHMETIC):
        return None
    operands: list[Any] = [arg for arg in args if isinstance(arg, Tensor)]
    if not all(type(each) is DeferredLogits and each.contents.matrix is None for each in operands):
        return None
    first = operands[0]
    if func in _VIEWS:
        shape = func(torch.empty(first.shape, device="meta"), *args[1:]).shape
        if shape[-1:] != first.shape[-1:]:
            return None
        with torch.inference_mode(first.is_inference()):  # a view is of its base's kind
            return DeferredLogits(first.contents, first.source, shape, first.dtype, first.device)

    if func in _ARITHMETIC and not first.source.is_running:
        return None  # the caller's own arithmetic, whose results would each compute the product
    if any((each.shape, each.source) != (first.shape, first.source) for each in operands):
        return None
    layouts = None, torch.preserve_format, torch.contiguous_format
    device = kwargs.get("device") or first.device
    if device.type != first.device.type or kwargs.get("memory_format") not in layouts:
        return None
    empty = func(*(_like(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
    if not empty.is_floating_point():
        return None
    parts: list[Any] = [getattr(arg, "contents", None) for arg in args]
    terms = tuple(part.formula if part else arg for part, arg in zip(parts, args, strict=True))
    products = [product for part in parts if part for product in part.products]
    edits = [count for part in parts if part for count in part.edits]
    contents = _Values(Formula(func, terms, kwargs), products, edits)
    return DeferredLogits(contents, first.source, first.shape, empty.dtype, empty.device)


def _cross_entropy(
    logits: Any, target: Any, weight: Any = None, size_average: Any = None,
    ignore_index: int = -100, reduce: Any = None, reduction: str = "mean",
    label_smoothing: float = 0.0, **unknown: Any,
) -> Tensor | None:  # fmt: skip
    """`F.cross_entropy`, if this is the plain kind, within the model's own forward pass."""
    if not (
        type(logits) is DeferredLogits
        and logits.source.is_running
        and logits.contents.matrix is None
        and _follows_formula(logits)
        and not logits.contents.are_stale()
        and type(target) is Tensor
        and (logits.dim(), target.shape) == (2, logits.shape[:1])
        and (target.dtype, target.device) == (torch.int64, logits.device)
        and all(option is None for option in (weight, size_average, reduce))
        and reduction in ("mean", "sum")
        and not (label_smoothing or unknown or private.saved_tensor_hooks())
    ):
        return None
    source, contents = logits.source, logits.contents
    rows = (target != ignore_index).nonzero().view(-1)  # the one wait for the device
    divisor = len(rows) if reduction == "mean" else 1
    labels = target.index_select(0, rows)
    plan = Plan(contents.formula, rows, labels, ignore_index, divisor, source.is_watched)
    loss = chunked_cross_entropy(logits, plan, contents.products)
    source.has_loss = True
    source.counts.losses += 1
    source.counts.positions += len(target)
    source.counts.labelled += len(rows)
    return loss if torch.is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)


def _follows_formula(logits: DeferredLogits) -> bool:
    return logits.node is logits.grad_fn and logits.requires_grad == (logits.node is not None)


def _deferred_in(arguments: Any) -> list[DeferredLogits]:
    return [leaf for leaf in private.tree_flatten(arguments)[0] if type(leaf) is DeferredLogits]


def _like(logits: Tensor) -> Tensor:
    return torch.empty(0, dtype=logits.dtype, device=logits.device)


def _is_fsdps(hook: Any) -> bool:
    """Its hooks on a module's outputs only mark the start of the backward pass."""
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")
