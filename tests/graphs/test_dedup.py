"""Blocks that run on a batch's distinct tokens are replayed, whatever the rows look like."""

import pytest
import torch

import safeq
from safeq.graphs.auto import BLOCK_CALLS
from tests.builders import relative_error
from tests.dedup.models import batch_of, counts, step
from tests.graphs.models import ROUNDING, assert_replayed, pair, training_of

pytestmark = pytest.mark.gpu

BATCHES = [
    ("systemAbcdefgh", "systemAbcXY...", "systemQrstuvw.", "systemQrsZ12.."),
    ("promptAbcdefghij", "promptZ.........", "promptAbcdeXYZ..", "promptAbc12....."),
]


def deduplicating(device, *args, graphs=True, **options):
    """An eager model without `dedup`, and one with both."""
    models = pair(device, *args, num_hidden_layers=1, **options)
    safeq.patch(models[1], graphs=graphs)
    return models


@pytest.mark.parametrize("checkpointing", [True, False])
def test_batches_with_as_many_distinct_tokens_share_a_graph(device, checkpointing):
    eager, model = deduplicating(device, checkpointing=checkpointing)
    for rows in BATCHES:
        batch = batch_of(*rows, device=device)
        for ours, theirs in zip(step(model, batch), step(eager, batch), strict=True):
            assert relative_error(ours, theirs) <= ROUNDING
    assert counts(model).calls == 2 and not counts(model).ordinary
    assert_replayed(training_of(model), replayed=2, captured=1)


def test_the_defaults_in_16_bits_are_as_close_to_float32_as_eager(device):
    exact, _ = pair(device, num_hidden_layers=1)
    eager, model = deduplicating(device, graphs="auto", dtype=torch.float16)
    for index in range(BLOCK_CALLS + 2):
        batch = batch_of(*BATCHES[index % 2], device=device)
        _, ours = step(model, batch)
    truth, theirs = (step(each, batch)[1] for each in (exact, eager))
    assert relative_error(ours, truth) <= 1.5 * relative_error(theirs, truth)
    assert counts(model).calls == BLOCK_CALLS + 2
    assert_replayed(training_of(model), replayed=2, captured=1)
