"""One LoRA layer three ways: on safeq, on stock peft + bitsandbytes, and in float64."""

import torch

from safeq import QuantizedWeight, ops
from safeq.backends.adapter import Adapter
from tests.builders import exact_weight, lora_model, relative_error

SCALING = 2.0
MANY = 520 if torch.cuda.is_available() else 150  # rows: past every fused kernel


class Case:
    def __init__(
        self,
        kind,
        device,
        *,
        shape=(128, 192),
        rank=16,
        dtype=torch.float16,
        adapter_dtype=torch.float32,
        **options,
    ):
        lora = dict(r=rank, lora_alpha=SCALING * rank)
        self.layer = lora_model(
            kind, device, shape=shape, dtype=dtype, lora=lora, **options
        ).base_model.model.proj
        base = self.layer.base_layer
        self.A = self.layer.lora_A["default"].to(adapter_dtype).weight
        self.B = self.layer.lora_B["default"].to(adapter_dtype).weight
        self.bias, self.compute_dtype = base.bias, getattr(base, "compute_dtype", None)
        self.weight, self.dense = QuantizedWeight.from_layer(base), exact_weight(base)
        self.device, self.dtype = device, dtype

    def input(self, *leading, dtype=None):
        return (
            torch.randn(*leading, self.dense.shape[1])
            .to(self.device, dtype or self.dtype)
            .requires_grad_()
        )

    def ours(self, x, dropout=0.0, matmul=None):
        adapter = Adapter(self.A, self.B, SCALING, dropout)
        return ops.linear(x, self.weight, self.bias, adapter, self.compute_dtype, matmul)

    def results(self, function, x, dy=None):
        y = function(x)
        if dy is None:
            dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(3)).to(y)
        return y, *torch.autograd.grad(y, (x, self.A, self.B), dy), dy

    def exact(self, x, dy, keep=1.0):
        """y, dX, dA and dB. `keep` is the dropout mask over 1 - p."""
        x, A, B = (t.detach().double().requires_grad_() for t in (x, self.A, self.B))
        y = x @ self.dense.T + SCALING * (x * keep) @ A.T @ B.T
        if self.bias is not None:
            y = y + self.bias.detach().double()
        return y, *torch.autograd.grad(y, (x, A, B), dy.double())

    def assert_accurate(self, x, autocast=None, dy=None):
        """Errors are at most 1.5 times stock's, or the compute dtype's epsilon if larger."""
        within = torch.autocast(self.device.type, autocast, enabled=autocast is not None)
        *ours, dy = self.results(within(self.ours), x, dy)
        *stock, _ = self.results(within(self.layer), x, dy)
        epsilon = torch.finfo(autocast or self.compute_dtype or x.dtype).eps
        for name, got, theirs, exact in zip(
            ("y", "dX", "dA", "dB"), ours, stock, self.exact(x, dy), strict=True
        ):
            assert got.dtype == theirs.dtype, name
            assert relative_error(got, exact) <= max(
                1.5 * relative_error(theirs, exact), epsilon
            ), name


def on_the_cpu(weight):
    """For safeq's own oracle, which runs only there."""
    tensors = weight.data, weight.scales, weight.tables
    return QuantizedWeight(weight.format, *(t if t is None else t.cpu() for t in tensors))
