"""Whole-model pickles, as `torch.save(model)` writes them.

tests/data/pickles holds those of release 0.2.0, each with an input and the output that it gave.
"""

import gzip
import io
from pathlib import Path

import pytest
import torch

import safeq
from tests.layers.paths import operations

STORED = Path(__file__).parents[1] / "data" / "pickles"
LAYERS = ["nf4", "nf4_merged", "nf4_unloaded", "int8", "int8_merged"]


def stored(name):
    content = gzip.decompress((STORED / f"{name}.pt.gz").read_bytes())
    saved = torch.load(io.BytesIO(content), weights_only=False)
    return saved["model"], saved["inputs"], saved["outputs"]


@pytest.mark.parametrize("name", LAYERS)
def test_layers_pickled_by_0_2_0_run_unmerge_and_merge(name):
    model, x, y = stored(name)
    with operations() as seen:
        torch.testing.assert_close(model(x), y)
    assert seen.count("fused") == 2
    assert safeq.patch(model).ok
    if name.endswith("_merged"):
        model.unmerge_adapter()
        unmerged = stored(name.removesuffix("_merged"))[0].state_dict()
        torch.testing.assert_close(model.state_dict(), unmerged, rtol=0, atol=0)
        torch.testing.assert_close(model(x), y)
    torch.testing.assert_close(safeq.merge(model)(x), y)


def test_a_model_with_graphs_pickled_by_0_2_0_trains_generates_and_unpatches():
    model, ids, logits = stored("graphs")
    torch.testing.assert_close(model(input_ids=ids).logits, logits)
    tokens = model.generate(input_ids=ids, max_new_tokens=1, do_sample=False)
    assert torch.equal(tokens[:, -1], logits[:, -1].argmax(-1))
    with operations() as seen:
        model.train()(input_ids=ids, labels=ids).loss.backward()
    assert seen.count("fused") == 4  # each of the two is recomputed
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    assert safeq.patch(model, graphs=True).ok
    safeq.unpatch(model)
    torch.save(model, file := io.BytesIO())
    assert b"safeq" not in file.getvalue()
