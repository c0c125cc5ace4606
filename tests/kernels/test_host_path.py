"""Python's share of a warm call, which decides short batches."""

import sys
from pathlib import Path

import pytest
import torch

import safeq
from safeq import backends, ops
from safeq.backends.adapter import Adapter
from safeq.nn.records import CALLS_BEFORE_RECORD
from tests.builders import lora_model
from tests.kernels.oracle import Case

PACKAGE = str(Path(safeq.__file__).parent)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_a_warm_call_makes_few_python_calls(device, kind, training):
    compiled = "cpu" if device.type == "cpu" else "cuda"
    if reason := backends.availability(device)[compiled]:
        pytest.skip(reason)
    model = lora_model(kind, device, bias=True).train(training)
    safeq.patch(model)
    layer, x = model.base_model.model.proj, torch.randn(2, 128, device=device).bfloat16()
    calls = []

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls.append(frame.f_code.co_name)

    with torch.set_grad_enabled(training), backends.record() as launched:
        for _ in range(CALLS_BEFORE_RECORD):
            layer(x)
        sys.setprofile(note)
        try:
            layer(x)
        finally:
            sys.setprofile(None)
    assert launched == [("matmul", compiled)] * (CALLS_BEFORE_RECORD + 1)
    assert len(calls) <= 15, calls


CHANGES = {
    "the input": lambda x, bias, A, B: (x[:, :64], bias, A, B),
    "the bias": lambda x, bias, A, B: (x, bias[:-1], A, B),
    "A": lambda x, bias, A, B: (x, bias, A[:, :64], B),
    "B": lambda x, bias, A, B: (x, bias, A, B[:, :-1]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_warm_call_is_checked_like_the_first(device, name):
    case = Case("nf4", device, bias=True)
    good = case.input(2), case.bias, case.A, case.B

    def call(x, bias, A, B):
        return ops.linear(x, case.weight, bias, Adapter(A, B, 1.0), None)

    call(*good)
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        call(*CHANGES[name](*good))
    for other, error in (torch.float64, TypeError), ("meta", ValueError):
        with pytest.raises(error, match=f"^{name} is"):
            call(*(t.to(other) if n == name else t for n, t in zip(CHANGES, good, strict=True)))
