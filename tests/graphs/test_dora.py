"""Graphs of DoRA: a replay computes its norms from the adapter as it is now."""

import pytest
import torch
from transformers import LogitsProcessor, StoppingCriteria

from safeq.graphs.decode_step import DoraScales
from tests.graphs.models import (
    assert_replayed,
    assert_same_step,
    assert_same_text,
    generation_of,
    padded_batch,
    pair,
    prompt,
    training_of,
)

pytestmark = pytest.mark.gpu
DORA = dict(use_dora=True)


def edit(model):
    """In place and unseen by version counters, as a fused optimizer may."""
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.mul_(1.02 if "magnitude" in name else 1.5)


@pytest.fixture
def refreshes(monkeypatch):
    calls, refresh = [], DoraScales.refresh
    monkeypatch.setattr(DoraScales, "refresh", lambda self: (calls.append(1), refresh(self)))
    return calls


@pytest.mark.parametrize(
    ("kind", "dropout", "checkpointing"),
    [("nf4_nested", 0.0, True), ("int8", 0.0, False), ("nf4", 0.2, True)],
)
def test_training(device, repeatable, kind, dropout, checkpointing):
    lora = DORA | dict(lora_dropout=dropout)
    models = pair(device, kind=kind, lora=lora, checkpointing=checkpointing)
    for seed in range(3):
        assert_same_step(*models, padded_batch(device, (56, 9), seed=seed), tolerance=0)
        for model in models:
            edit(model)
    assert_replayed(training_of(models[1]), replayed=6, captured=2)


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_generation_computes_the_scales_once_a_call(device, kind, refreshes):
    models = [model.eval() for model in pair(device, kind=kind, lora=DORA)]
    assert_same_text(*models, prompt(device))
    for _ in range(2):
        for model in models:
            edit(model)
        refreshes.clear()
        assert_same_text(*models, prompt(device))
        assert len(refreshes) == 1
    assert_replayed(generation_of(models[1]), replayed=15, captured=1)


@pytest.mark.parametrize("option", ["logits_processor", "stopping_criteria"])
def test_generation_sees_what_a_callback_changes(device, option):
    class Processor(LogitsProcessor):
        def __call__(self, input_ids, scores):
            edit(model)
            return scores

    class Criterion(StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            edit(model)
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    logits = []
    for model in pair(device, lora=DORA):
        callback = Processor() if option == "logits_processor" else Criterion()
        options = dict(max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
        logits.append(
            model.eval().generate(**prompt(device), **options, **{option: [callback]}).logits
        )
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3)
    assert_replayed(generation_of(model), replayed=4)


def test_a_graph_that_comes_back_into_use_is_refreshed(device):
    models = [model.eval() for model in pair(device, lora=DORA)]
    for lengths in (5, 9), (7,), (5, 9):
        assert_same_text(*models, prompt(device, lengths))
        for model in models:
            edit(model)
    assert_replayed(generation_of(models[1]), replayed=15, captured=2)
