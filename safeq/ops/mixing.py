"""The adapters' terms in a batch whose sequences each name their own adapter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.dispatch import dispatcher
from safeq.backends.torch_adapters import mixed_terms
from safeq.ops.checks import require, require_factors
from safeq.ops.linear import PLAIN, resolve
from safeq.ops.planning import Rows, plan_for
from safeq.ops.precision import dtypes_of
from safeq.ops.watching import watched


def mix(
    y: Tensor, x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int],
    compute_dtype: torch.dtype | None,
) -> Tensor:  # fmt: skip
    """y, which `linear` has just made from x, plus `adapters[owners[i]]`'s term for each x[i].

    An owner of -1 adds nothing, and no adapter has dropout. It may write to y.
    """
    n, k, device = y.shape[-1], x.shape[-1], y.device
    in_torch = watched(x, y) or y.requires_grad or not y.numel()
    differentiates, resolved, factor_dtype = torch.is_grad_enabled(), [], None
    for adapter in adapters:
        require_factors(adapter, n, k, device)
        A, B, dtype = adapter.A, adapter.B, adapter.A.dtype
        if not (type(adapter.scaling) is float and B.dtype == dtype):
            adapter = resolve(adapter, x)
            A, B = adapter.A, adapter.B
        if not (A.is_contiguous() and B.is_contiguous()):
            adapter = adapter._replace(A=A.contiguous(), B=B.contiguous())
        if type(A) not in PLAIN or type(B) not in PLAIN:
            in_torch = True
        elif differentiates:
            in_torch = in_torch or A.requires_grad or B.requires_grad
        if factor_dtype is None or dtype != torch.float16:  # `dtypes_of` asks whether all are
            factor_dtype = dtype
        resolved.append(adapter)

    math, _ = dtypes_of(x.dtype, compute_dtype, factor_dtype, "cuda" if x.is_cuda else device.type)
    if in_torch:
        dtype = math.adapter
        if x.is_cpu:  # not all multiply 16 bits, and a joined product's sums round more often
            dtype = torch.float64 if math.input == torch.float32 else torch.float32
        y = (y + mixed_terms(x, resolved, owners, dtype).view(y.shape)).to(y.dtype)
    else:
        request = Rows("mix", device, n, y.dtype, math.adapter)
        kernel = dispatcher.plans.get(request) or plan_for(request)
        kernel.launch(y, x.contiguous(), resolved, owners)
    for adapter in adapters:
        if adapter.bias is not None:
            return _with_biases(y, adapters, owners)
    return y


def _with_biases(y: Tensor, adapters: Sequence[Adapter], owners: Sequence[int]) -> Tensor:
    n = y.shape[-1]
    biases = [y.new_zeros(n, dtype=torch.float32)] * (len(adapters) + 1)  # the last is for -1
    for index, adapter in enumerate(adapters):
        if adapter.bias is not None:
            require("the bias of B", adapter.bias, (n,), y.device)
            biases[index] = adapter.bias.float() * adapter.scaling
    own = torch.stack([biases[owner] for owner in owners])
    return (y + own.view(len(owners), *[1] * (y.ndim - 2), n)).to(y.dtype)
