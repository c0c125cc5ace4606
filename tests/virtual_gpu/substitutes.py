"""CPU kernels for operators that have none, or that take fewer arguments there than on CUDA."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tests.virtual_gpu.device import operators

SUBSTITUTED: set[str] = set()
UNTOUCHED = torch.empty(0)  # leaves a result as the CUDA host code made it
_library = torch.library.Library("virtual_gpu", "DEF")
_philox: Any = (ctypes.c_int64 * 2).in_dll(operators, "virtual_gpu_philox")


def substitute(*names: str) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        for name in names:
            short, _, overload = name.partition(".")
            schema = torch._C._get_schema(f"aten::{short}", overload)
            _library.define(str(schema).removeprefix("aten::"))
            _library.impl(name, function, "CPU")
            SUBSTITUTED.add(f"aten::{name}")

    return register


@substitute("mm.dtype", "mm.dtype_out", "bmm.dtype", "bmm.dtype_out")
def _mm(a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    product = a.float() @ b.float()
    return product if out is None else out.copy_(product)


@substitute("addmm.dtype", "addmm.dtype_out")
def _addmm(
    start: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor | None = None,
    **factors: Any,
) -> Tensor:  # fmt: skip
    total = torch.addmm(start.float(), a.float(), b.float(), **factors)
    return total if out is None else out.copy_(total)


@substitute("_softmax")
def _softmax(x: Tensor, dim: int, widens: bool) -> Tensor:
    return x.to(torch.float32 if widens else x.dtype).softmax(dim)


@substitute("_log_softmax")
def _log_softmax(x: Tensor, dim: int, widens: bool) -> Tensor:
    return x.to(torch.float32 if widens else x.dtype).log_softmax(dim)


@substitute("_softmax_backward_data")
def _softmax_backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return torch._softmax_backward_data(dy, y, dim, y.dtype)


@substitute("_log_softmax_backward_data")
def _log_softmax_backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return torch._log_softmax_backward_data(dy, y, dim, y.dtype)


@substitute("log_sigmoid_backward")
def _log_sigmoid_backward(dy: Tensor, x: Tensor, unused: Tensor) -> Tensor:
    return dy * (-x).sigmoid()


@substitute("histc")
def _histc(x: Tensor, *bins: int) -> Tensor:
    return torch.histc(x.double(), *bins)


@substitute("_conv_depthwise2d")
def _depthwise(x: Tensor, weight: Tensor, size: Any, bias: Tensor | None, *rest: Any) -> Tensor:
    wide = None if bias is None else bias.float()
    stride, padding, dilation = rest
    return torch.conv2d(x.float(), weight.float(), wide, stride, padding, dilation, x.shape[1])


class Attention:
    """Flash attention's causal mask ends at the last key, and the efficient one's at the first."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, causal: bool,
        scale: float | None, random_state: Sequence[Any] | Tensor, *, flash: bool,
    ) -> None:  # fmt: skip
        self.key_heads, self.scale = k.shape[1], scale or q.shape[-1] ** -0.5
        self.q, self.k, self.v = (
            t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (q, k, v)
        )
        self.scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias)
        if causal:
            hidden = torch.ones(self.scores.shape[-2:], dtype=torch.bool)
            self.scores.masked_fill_(hidden.triu(1 + flash * (k.shape[2] - q.shape[2])), -torch.inf)
        self.kept: Tensor | int = 1
        if dropout:
            seed, offset = map(int, random_state)
            generator = torch.Generator().manual_seed((seed * 2654435761 + offset) % 2**63)
            draws = torch.rand(self.scores.shape, generator=generator)
            self.kept = (draws >= dropout) / (1 - dropout)

    def forward(self) -> tuple[Tensor, Tensor]:
        sums = self.scores.logsumexp(-1).nan_to_num(torch.nan, 0, 0)
        return ((self.scores - sums[..., None]).exp() * self.kept) @ self.v, sums

    def backward(self, dy: Tensor, y: Tensor, sums: Tensor) -> tuple[Tensor, ...]:
        """From the saved output and sums, as the real kernels do. The last is the bias's."""
        weights, dy = (self.scores - sums[..., : self.q.shape[2], None]).exp(), dy.float()
        ds = weights * (dy @ self.v.mT * self.kept - (dy * y).sum(-1, keepdim=True))
        shared = ds.mT @ self.q * self.scale, (weights * self.kept).mT @ dy
        dk, dv = (t.unflatten(1, (self.key_heads, -1)).sum(2) for t in shared)
        return ds @ self.k * self.scale, dk, dv, ds


@substitute("_scaled_dot_product_flash_attention")
def _flash(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0, causal: bool = False, debug: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    y, sums = Attention(q, k, v, None, dropout, causal, scale, _philox, flash=True).forward()
    return y, sums, UNTOUCHED, UNTOUCHED, 0, 0, torch.tensor(list(_philox)), UNTOUCHED, UNTOUCHED


@substitute("_scaled_dot_product_flash_attention_backward")
def _flash_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    dy, q, k, v, y, sums, *_, dropout, causal, state, _ = arguments
    state = state.view(torch.int64)
    attention = Attention(q, k, v, None, dropout, causal, scale, state, flash=True)
    return attention.backward(dy, y, sums)[:3]


@substitute("_scaled_dot_product_efficient_attention")
def _efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keeps_sums: bool, dropout: float = 0,
    causal: bool = False, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    y, sums = Attention(q, k, v, bias, dropout, causal, scale, _philox, flash=False).forward()
    return y, torch.nn.functional.pad(sums, (0, -q.shape[2] % 32)), *map(torch.tensor, _philox)


@substitute("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, y: Tensor, sums: Tensor,
    seed: Tensor, offset: Tensor, dropout: float, wanted: list[bool], causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    attention = Attention(q, k, v, bias, dropout, causal, scale, (seed, offset), flash=False)
    return attention.backward(dy, y, sums)
