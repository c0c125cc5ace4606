"""`graphs=True` is harmless where nothing can be captured."""

import torch

import safeq
from tests.graphs.models import (
    assert_eager,
    assert_same_step,
    assert_same_text,
    generation_of,
    padded_batch,
    pair,
    prompt,
)


def test_the_report_says_so():
    device = torch.device("cpu")
    models = pair(device)
    report = safeq.patch(models[1], dedup=False, graphs=True)
    assert "are off in training, because the model is not on a CUDA device" in str(report)
    assert_same_step(*models, padded_batch(device, (20, 9)), tolerance=0)
    assert_same_text(*(model.eval() for model in models), prompt(device))
    assert "2 block calls ran without a graph: the model is on cpu" in str(report)
    assert_eager(generation_of(models[1]), "graphs need a CUDA device")
