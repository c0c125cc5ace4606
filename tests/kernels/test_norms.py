"""DoRA's norms in every backend that has them, at the edges of their tiles."""

import pytest
import torch

import safeq
from safeq import backends, ops
from safeq.backends import oracle
from safeq.backends.oracle import Samples
from safeq.backends.specs import ComputeDtypes
from safeq.backends.specs.dora import norms_in_torch
from safeq.backends.specs.weight import WeightSpec
from safeq.weights import Format
from tests.builders import relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = [
    Format("nf4", 70, 320, FP16, 64, 256),
    Format("fp4", 33, 101, FP32, 64),  # blocks and bytes straddle rows
    Format("custom", 5, 192, FP16, 128),
    Format("int8", 37, 192, FP32),
    Format("int8", 40, 70, FP32, layout="col_ampere"),
]


def norms_and_exact(form, dtype, rank, device, change=lambda adapter, weight: adapter):
    spec = WeightSpec("norms", None, form, ComputeDtypes.uniform(form.dtype), rank, FP32)
    found = []
    for samples in Samples(device), Samples(torch.device("cpu")):
        weight, adapter = samples.operands(spec)
        found.append((weight, change(adapter, weight)))
    (weight, adapter), on_cpu = found
    adapter = adapter._replace(magnitude=torch.ones(form.out_features, device=device))
    return 1 / ops.dora_scale(weight, adapter, ComputeDtypes.uniform(dtype)), oracle.reference(
        spec, *on_cpu
    )


@pytest.mark.parametrize(
    ("dtype", "rank", "limit"), [(FP16, 3, torch.finfo(FP16).eps), (FP32, 40, 2e-7)], ids=str
)
@pytest.mark.parametrize("form", FORMATS, ids=Format.describe)
@pytest.mark.parametrize("name", ["triton", "bitsandbytes", "torch"])
def test_against_the_oracle(device, name, form, dtype, rank, limit):
    with safeq.use_backend(name), backends.record() as launched:
        assert relative_error(*norms_and_exact(form, dtype, rank, device)) < limit
    takes_it = name != "bitsandbytes" or form.kind == "nf4"
    assert not takes_it or launched == [("norms", name)]


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_an_adapter_that_all_but_cancels_the_weight(cpu_kernels, name):
    def cancelling(adapter, weight):
        dense = oracle.dequantize(weight)
        return adapter._replace(A=dense, B=-0.9 * torch.eye(len(dense)), scaling=1.0)

    with safeq.use_backend(name):
        form = Format("nf4", 16, 256, BF16, 64)
        found = norms_and_exact(form, BF16, 16, torch.device("cpu"), cancelling)
    assert relative_error(*found) < torch.finfo(BF16).eps


def test_no_dense_weight_is_made_in_torch(monkeypatch):
    monkeypatch.setattr(backends.device, "CPU_CHUNK", 2**12)
    form = Format("nf4", 300, 256, FP32, 64, 256)
    operands = Samples(torch.device("cpu")).operands(
        spec := WeightSpec("norms", backends.dispatcher.profile(torch.device("cpu")), form,
                           ComputeDtypes.uniform(FP32), 4, FP32)
    )  # fmt: skip
    with torch.profiler.profile(profile_memory=True) as profile:
        norms = norms_in_torch(spec, *operands)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 2**12
    assert relative_error(norms, oracle.reference(spec, *operands)) < 2e-7
