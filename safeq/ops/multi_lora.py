"""Multi-LoRA: the adapters' terms in a batch whose sequences each name their own adapter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.device import tracer
from safeq.backends.dispatch import dispatcher
from safeq.backends.specs.multi_lora import MultiLoraSpec, multi_lora_terms
from safeq.ops.checks import FLOATS, dtypes_of, require, require_factors
from safeq.ops.linear import resolve


def add_multi_lora(
    y: Tensor, x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int],
    compute_dtype: torch.dtype | None,
) -> Tensor:  # fmt: skip
    """y, which `linear` has just made from x, plus `adapters[owners[i]]`'s term for each x[i].

    An owner of -1 adds nothing, and no adapter has dropout. It may write to y.
    """
    n, k, device = y.shape[-1], x.shape[-1], y.device
    in_torch = bool(tracer(x, y)) or y.requires_grad or not y.numel()
    differentiates, resolved, factor_dtype, biased = torch.is_grad_enabled(), [], None, False
    for adapter in adapters:
        A, B, scaling, _, bias, _, _ = adapter
        shape, dtype = A.shape, A.dtype
        # What is usual is tested without further calls, since each layer does it for each adapter.
        if not (
            type(A) is type(B) is torch.nn.Parameter
            and len(shape) == 2 and shape[0] and shape[1] == k and B.shape == (n, shape[0])
            and dtype is B.dtype and dtype in FLOATS and A.device == B.device == device
            and type(scaling) is float and A.is_contiguous() and B.is_contiguous()
        ):  # fmt: skip
            require_factors(adapter, n, k, device)
            A, B, scaling, *_ = resolve(adapter, x)
            adapter = Adapter(A.contiguous(), B.contiguous(), scaling)
            in_torch = in_torch or bool(tracer(A, B))
        if differentiates and (A.requires_grad or B.requires_grad):
            in_torch = True
        if factor_dtype is None or dtype is not torch.float16:  # `dtypes_of` asks whether all are
            factor_dtype = dtype
        biased = biased or bias is not None
        resolved.append(adapter)

    dtypes, _ = dtypes_of(
        x.dtype, compute_dtype, factor_dtype, "cuda" if x.is_cuda else device.type
    )
    if in_torch:
        dtype = torch.float32 if x.is_cpu else dtypes.adapter  # not all CPUs multiply 16 bits
        # A joined matmul's sums round more often than those of one narrow adapter.
        if dtypes.input == torch.float32 and (x.is_cpu or (x.is_cuda and differentiates)):
            dtype = torch.float64
        y = (y + multi_lora_terms(x, resolved, owners, dtype).view(y.shape)).to(y.dtype)
    else:
        spec = MultiLoraSpec(dispatcher.profile(device), n, y.dtype, dtypes.adapter)
        dispatcher.kernel(spec).run(y, x.contiguous(), resolved, owners)
    return _with_biases(y, adapters, owners) if biased else y


def _with_biases(y: Tensor, adapters: Sequence[Adapter], owners: Sequence[int]) -> Tensor:
    n = y.shape[-1]
    biases = [y.new_zeros(n, dtype=torch.float32)] * (len(adapters) + 1)  # the last is for -1
    for index, adapter in enumerate(adapters):
        if adapter.bias is not None:
            require("the bias of B", adapter.bias, (n,), y.device)
            biases[index] = adapter.bias.float() * adapter.scaling
    own = torch.stack([biases[owner] for owner in owners])
    return (y + own.view(len(owners), *[1] * (y.ndim - 2), n)).to(y.dtype)
