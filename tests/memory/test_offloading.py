"""transformers' offloaded checkpointing, with `patch`'s defaults."""

import copy
import inspect

import pytest
import torch
import transformers

import safeq
from safeq.fuse import cross_entropy
from tests.builders import VOCABULARY, relative_error
from tests.graphs.models import SIZES, adapted, base_model, gradients, padded_batch

_ENABLE = getattr(transformers.PreTrainedModel, "activation_checkpointing_enable", id)
_OFFLOADS = "offload" in inspect.signature(_ENABLE).parameters
# Only a GPU has pinned memory.
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not _OFFLOADS, reason="transformers is too old")]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK", 16 * VOCABULARY)


def dense_model(device, **config):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | config)).to(device)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("build", [base_model, dense_model])
def test_every_default_runs_and_the_gradients_are_stocks(device, build, reentrant):
    model = adapted(build(device)).train()
    stock, report = copy.deepcopy(model), safeq.patch(model)
    safeq.patch(stock, dedup=False, fuse=False, graphs=False)
    model.activation_checkpointing_enable({"use_reentrant": reentrant}, offload=True)
    batch = padded_batch(device, (30, 17, 9))
    batch["input_ids"][:, :6] = 5
    for each in stock, model:
        for _ in range(2):
            each(**batch).loss.backward()
    assert relative_error(gradients(model), gradients(stock)) < 1e-5
    assert "Dedup computed" in str(report) and "without the logits in 2 calls" in str(report)
    assert safeq.check(model, batch).ok


def test_memory_leaves_offloaded_blocks_alone(device):
    model = adapted(base_model(device)).train()
    report = safeq.patch(model, memory=0.9)
    model.activation_checkpointing_enable(offload=True)
    model(**padded_batch(device, (30, 9))).loss.backward()
    assert "2 block calls had to be recomputed: checkpointing is selective, offl" in str(report)


def test_the_blocks_inputs_leave_the_gpu(device):
    model, held = adapted(dense_model(device, num_hidden_layers=4)).train(), []
    safeq.patch(model)
    for offload in False, False, True:  # the first step makes the gradients and the workspaces
        model.activation_checkpointing_enable(offload=offload)
        before = torch.cuda.memory_allocated()
        loss = model(**padded_batch(device, (64, 64))).loss
        held.append(torch.cuda.memory_allocated() - before)
        loss.backward()
        del loss
    assert held[1] - held[2] >= 3 * (2 * 64 * SIZES["hidden_size"] * 4)
