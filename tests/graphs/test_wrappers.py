"""Installing, removing and copying the wrappers, which needs no GPU."""

import copy
import pickle

import pytest
import torch
from torch.utils.hooks import RemovableHandle

import safeq
from safeq import blocks
from safeq.options import Options, take_options
from tests.graphs.models import generation_of, padded_batch, prompt, step, training_of, wrapper_of
from tests.memory.jobs import budget_counts_of, model_with

CPU = torch.device("cpu")
BOTH = Options(graphs=True, memory=0.9)
ALL_OFF = dict(dedup=False, fuse=False, graphs=False)
CALLS = []


def note_call(module, args):
    CALLS.append(module)


@pytest.fixture
def model():
    model = model_with(CPU, 0.9, graphs=True)
    model.disable_input_require_grads()  # transformers' hook cannot be pickled
    return model


def test_only_the_options_that_are_given_are_taken():
    keywords = dict(memory=1, dtype="auto")
    assert take_options(keywords) == dict(memory=1) and keywords == dict(dtype="auto")
    with pytest.raises(TypeError, match='graphs must be "auto", True or False'):
        take_options(dict(graphs="off"))


def test_a_pickle_keeps_the_users_hooks_and_methods(model, monkeypatch):
    inner = model.base_model.model
    safeq.patch(model, **ALL_OFF)
    inner.generate = inner.forward
    handle = inner.model.register_forward_pre_hook(note_call)
    safeq.patch(model, graphs=True, memory=0.9)
    twin = pickle.loads(pickle.dumps(model))
    monkeypatch.setattr(RemovableHandle, "next_id", handle.id)  # as in another process
    CALLS.clear()
    for _ in range(2):
        step(twin, padded_batch(CPU, (20, 9)))
    assert len(CALLS) == 2 and blocks.options_of(twin) == BOTH
    assert training_of(twin).eager.total() == budget_counts_of(twin).calls == 4
    safeq.unpatch(twin)
    assert twin.base_model.model.generate == twin.base_model.model.forward


def test_a_copy_of_the_stack_has_the_options_and_nothing_else_of_the_model(model):
    twin = copy.deepcopy(model.base_model.model.model)
    assert blocks.options_of(twin) == BOTH and set(wrapper_of(twin).hosts) == {twin}


def test_an_unused_copy_takes_other_options_and_compiles_whole(model):
    twin, ids = copy.deepcopy(model).eval(), padded_batch(CPU, (5, 5))["input_ids"]
    embedding = torch.compile(twin.get_input_embeddings(), backend="eager", fullgraph=True)
    assert torch.equal(embedding(ids), model.get_input_embeddings()(ids))
    safeq.patch(twin, memory=0.5)
    assert blocks.options_of(twin) == Options(memory=0.5) and blocks.options_of(model) == BOTH


@pytest.mark.parametrize("copied", [False, True])
def test_a_generate_that_another_library_has_wrapped_outlives_the_wrappers(model, copied):
    model = copy.deepcopy(model) if copied else model
    inner = model.eval().base_model.model
    inner.generate = lambda *args, ours=inner.generate, **kwargs: ours(*args, **kwargs)
    expected = model.generate(**prompt(CPU), max_new_tokens=3)
    safeq.patch(model, graphs=True)
    before = generation_of(model).eager.total()
    assert torch.equal(model.generate(**prompt(CPU), max_new_tokens=3), expected)
    assert generation_of(model).eager.total() == before + 1
    safeq.patch(model, **ALL_OFF)
    assert torch.equal(model.generate(**prompt(CPU), max_new_tokens=3), expected)
    assert not blocks.wrappers_in(model)


def test_a_pass_without_recomputation_goes_past_every_feature(model):
    batch = padded_batch(CPU, (20, 9))
    with blocks.without_recomputation(model):
        _, expected = step(model, batch)
    assert not training_of(model).eager and not budget_counts_of(model).calls
    assert torch.equal(step(model, batch)[1], expected)
    assert training_of(model).eager.total() == budget_counts_of(model).calls == 2


def test_the_options_that_would_take_effect(device):
    model = model_with(device, None)
    assert blocks.unused_options(model) == ["graphs"] * (device.type == "cuda") + ["memory"]
    safeq.patch(model, graphs=True)
    model.gradient_checkpointing_disable()
    assert blocks.unused_options(model) == []
