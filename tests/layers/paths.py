"""Which path a call took, and the tolerance rule."""

import sys
from contextlib import contextmanager
from unittest import mock

import torch

from safeq import backends, ops
from tests.builders import relative_error


@contextmanager
def operations():
    """Collect "fused" or "base" for each product of a patched layer, and require real kernels."""
    seen, shared_linear = [], ops.shared_linear

    def spy(x, layers, *options):
        if len(options) < 5:  # and not its own second call, with the adapters resolved
            seen.extend("base" if adapter is None else "fused" for _, _, adapter in layers)
        return shared_linear(x, layers, *options)

    with (
        mock.patch.object(ops, "shared_linear", spy),
        mock.patch.object(sys.modules[shared_linear.__module__], "shared_linear", spy),
        backends.record() as kernels,
    ):
        yield seen
    assert bool(kernels) == bool(seen)


def run(model, x, expected, **kwargs):
    """`model(x)`, which must take exactly the `expected` paths."""
    with operations() as seen:
        y = model(x, **kwargs)
    assert seen == expected
    return y


def assert_as_accurate(got, stock, exact, dtype=torch.bfloat16):
    """At most 1.5 times stock's error against float64, or the compute dtype's epsilon."""
    limit = max(1.5 * relative_error(stock, exact), torch.finfo(dtype).eps)
    assert relative_error(got, exact) <= limit


def assert_exact(got, exact, dtype=torch.bfloat16):
    assert relative_error(got, exact) <= torch.finfo(dtype).eps


def inputs(device, dtype=torch.bfloat16, shape=(2, 8, 128)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3)).to(device, dtype)


def projection(model):
    return model.base_model.model.proj


def randomize(model, adapter, scale=0.02):
    rng = torch.Generator().manual_seed(len(adapter))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if f"lora_B.{adapter}." in name or f"lora_A.{adapter}." in name:
                parameter.copy_(scale * torch.randn(parameter.shape, generator=rng))
