"""Python's share of a warm call, which decides short batches."""

import sys
from pathlib import Path

import pytest
import torch

import safeq
from safeq import backends
from tests.builders import lora_model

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
        layer(x)
        sys.setprofile(note)
        try:
            layer(x)
        finally:
            sys.setprofile(None)
    assert launched == [("matmul", compiled)] * 2
    assert len(calls) <= 16, calls
