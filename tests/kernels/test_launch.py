"""A launch of several weights gives each the result of a launch of its own."""

import pytest
import torch

from safeq import ops
from safeq.backends.adapter import Adapter
from safeq.backends.launch import Launch, Segment
from safeq.backends.specs import ComputeDtypes
from safeq.ops.planning import run_matmul
from tests.kernels.oracle import SCALING, Case


@pytest.mark.parametrize("epilogue", [None, "dora_scale"])
@torch.no_grad()
def test_weights_of_different_formats_share_an_input(device, epilogue):
    cases = Case("nf4_nested", device, bias=True), Case("int8", device, shape=(64, 192), rank=4)
    x, segments = cases[0].input(6)[::2], []
    for case in cases:
        n = case.weight.format.out_features
        magnitude = torch.rand(n, device=device) if epilogue else None
        adapter = Adapter(case.A, case.B, SCALING, magnitude=magnitude)
        segments.append(Segment(x.new_zeros(3, n), case.weight, case.bias, adapter))
    dtypes = ComputeDtypes.uniform(x.dtype, torch.float32)
    run_matmul(Launch(x, tuple(segments), epilogue=epilogue), dtypes)
    for out, weight, bias, adapter, _ in segments:
        assert torch.equal(out, ops.linear(x, weight, bias, adapter, None))
