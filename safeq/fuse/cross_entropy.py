"""Cross-entropy over the rows that have a label, a chunk at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

from safeq.fuse.formula import Formula, Product, announce, flatten, unflatten
from safeq.private.torch import is_batched_gradient

CHUNK = 2**26  # logits at a time. Each takes 8 bytes at the peak
_TILE = 128  # rows. A matmul that reads the whole head should fill its tiles
# A loss scale is not known until the backward pass. This stands in for it, so that probabilities
# down to 1e-6 stay normal numbers in float16, and a soft cap's factor does not overflow.
_FLOAT16_SCALE = 64.0


class Plan(NamedTuple):
    formula: Formula
    rows: Tensor  # those that have a label
    labels: Tensor  # of these rows
    ignored: int  # the label that the others have
    divisor: int
    is_watched: Callable[[], bool]  # whether anybody wants the logits' own gradient


def chunked_cross_entropy(logits: Tensor, plan: Plan, products: Sequence[Product]) -> Tensor:
    """`logits` is never read. It is an input so that its hooks run, as FSDP's must."""
    announce("loss", min(len(plan.rows), _rows_per_chunk(products)))
    if not (torch.is_grad_enabled() and logits.requires_grad):
        operands = flatten(products)
        return _in_chunks(plan, products, [False] * len(operands), 1.0)[0] / plan.divisor
    return _CrossEntropy.apply(plan, logits, *flatten(products))


class _CrossEntropy(torch.autograd.Function):
    """The forward pass takes each chunk's gradient too, which spares computing its logits again."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, logits: Tensor, *operands: Tensor | None) -> Tensor:
        products, wanted = unflatten(operands), ctx.needs_input_grad[2:]
        in_float16 = any(product.inputs.dtype == torch.float16 for product in products)
        ctx.plan, ctx.scale = plan, _FLOAT16_SCALE if in_float16 else 1.0
        # A weight's gradient sums over rows, so only the scaler can keep it in float16's range.
        ctx.later = in_float16 and any(map(_is_trained, products))
        now = [False] * len(wanted) if ctx.later else wanted
        total, gradients = _in_chunks(plan, products, now, ctx.scale)
        ctx.save_for_backward(*operands, *gradients)
        return total / plan.divisor

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        plan, saved, wanted = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad[2:]
        operands, gradients = saved[: len(wanted)], saved[len(wanted) :]
        is_unusual = torch.is_grad_enabled() or is_batched_gradient(factor)
        # With no label the loss is 0 / 0, and yet its gradients are zero.
        factor = factor / plan.divisor if len(plan.rows) else torch.zeros_like(factor)
        if is_unusual or plan.is_watched():
            return None, _logits_gradient(plan, unflatten(operands), factor), *[None] * len(wanted)
        if ctx.later:
            return None, None, *_in_chunks(plan, unflatten(operands), wanted, factor)[1]
        factor = (factor / ctx.scale).view(1)  # a scalar would be rounded to the other's dtype
        scaled = [
            None if gradient is None
            else torch.mul(gradient, factor.to(gradient.device), out=torch.empty_like(operand))
            for operand, gradient in zip(operands, gradients, strict=True)
        ]  # fmt: skip
        return None, None, *scaled


def _in_chunks(
    plan: Plan, products: Sequence[Product], wanted: Sequence[bool], scale: float | Tensor
) -> tuple[Tensor, list[Tensor | None]]:
    """The sum of the rows' losses, and `scale` times its gradient for each `wanted` operand."""
    size, losses = _rows_per_chunk(products), []
    whole = unflatten([None if each is None else each.detach() for each in flatten(products)])
    whole = [product.cast() for product in whole]
    places = [place for place, is_wanted in enumerate(wanted) if is_wanted]
    sums: list[Any] = [None] * len(wanted)
    for rows, labels in zip(plan.rows.split(size), plan.labels.split(size), strict=True):
        chunk = [product.select(rows) for product in whole]
        operands = flatten(chunk)
        leaves = [operands[place].requires_grad_() for place in places]
        with torch.set_grad_enabled(bool(leaves)):
            logits = plan.formula.evaluate(chunk)
        edge = get_gradient_edge(logits) if leaves else None
        logits = logits.detach().log_softmax(-1, _at_least_float32(logits.dtype))
        losses.append(F.nll_loss(logits, labels, ignore_index=plan.ignored, reduction="sum"))
        if edge is not None:
            _subtract_labels(logits.exp_(), labels)
            if isinstance(scale, Tensor) or scale != 1:
                logits.mul_(scale)
            found = torch.autograd.grad([edge], leaves, [logits])
            for place, gradient in zip(places, found, strict=True):
                sums[place] = _add(sums[place], gradient, place, rows, products)
            del found, gradient
        del logits, edge  # before the next chunk's exist
    return torch.stack(losses).sum(), sums


def _add(
    total: Tensor | None, gradient: Tensor, place: int, rows: Tensor, products: Sequence[Product]
) -> Tensor:
    """A chunk has its own rows of an input's gradient, and a term of a weight's or a bias's."""
    index, field = divmod(place, len(Product._fields))
    if Product._fields[field] == "inputs":
        total = torch.zeros_like(products[index].inputs) if total is None else total
        return total.index_copy_(0, rows.to(total.device), gradient)
    return gradient.to(_at_least_float32(gradient.dtype)) if total is None else total.add_(gradient)


def _logits_gradient(plan: Plan, products: Sequence[Product], factor: Tensor) -> Tensor:
    """All of it at once, as ordinary operators give it, so that it can be differentiated again."""
    count = len(products[0].inputs)
    announce("logits", count)
    logits = plan.formula.evaluate([product.select(plan.rows) for product in products])
    probabilities = logits.softmax(-1, _at_least_float32(logits.dtype))
    gradient = (_subtract_labels(probabilities.clone(), plan.labels) * factor).to(logits.dtype)
    return logits.new_zeros(count, logits.shape[1]).index_copy(0, plan.rows, gradient)


def _subtract_labels(probabilities: Tensor, labels: Tensor) -> Tensor:
    ones = probabilities.new_full((len(labels), 1), -1)
    return probabilities.scatter_add_(1, labels[:, None], ones)


def _rows_per_chunk(products: Sequence[Product]) -> int:
    rows = CHUNK // len(products[0].weight)
    # Each chunk adds to the whole gradient of a trained weight, so it gets as much memory as that.
    rows = max([rows, 1, *(each.weight.shape[1] // 2 for each in products if _is_trained(each))])
    return rows // _TILE * _TILE or rows


def _is_trained(product: Product) -> bool:
    return product.weight.requires_grad or (product.bias is not None and product.bias.requires_grad)


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
