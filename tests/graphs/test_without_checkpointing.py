"""Without checkpointing, blocks are replayed too, and nothing is computed twice."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.utils.checkpoint import checkpoint

import safeq
from safeq.graphs import capture
from safeq.graphs.block import BlockGraphs
from tests.builders import relative_error
from tests.graphs.models import (
    ROUNDING,
    adapted,
    assert_eager,
    assert_replayed,
    assert_same_step,
    base_model,
    blocks,
    gradients,
    padded_batch,
    pair,
    step,
    training_of,
)
from tests.graphs.test_fallbacks import Smuggling

pytestmark = pytest.mark.gpu


def one_block(device, family="llama", **options):
    return pair(device, family, checkpointing=False, **{"num_hidden_layers": 1} | options)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt2"])
def test_lengths_share_a_bucket_and_the_cache_is_filled(device, family):
    models = pair(device, family, checkpointing=False)
    assert_same_step(*models, padded_batch(device, (40, 23)))
    caches = [model(**padded_batch(device, (17, 17))).past_key_values for model in models]
    for theirs, ours in zip(*(cache.layers for cache in caches), strict=True):
        assert relative_error(ours.keys, theirs.keys) <= ROUNDING
        assert relative_error(ours.values, theirs.values) <= ROUNDING
    assert_replayed(training_of(models[1]), replayed=4)


@pytest.mark.parametrize("use_cache", [False, True])
def test_gradients_equal_eager_bit_for_bit_with_dropout(device, repeatable, use_cache):
    options = dict(dtype=torch.bfloat16, lora=dict(lora_dropout=0.3), attention_dropout=0.1)
    models = pair(device, checkpointing=False, **options)
    for seed in range(2):
        batch = padded_batch(device, (56, 30), seed=seed)
        assert_same_step(*models, batch, 0, autocast=torch.bfloat16, use_cache=use_cache)
    assert_replayed(training_of(models[1]), replayed=4, captured=2)


def test_each_graph_runs_once_in_a_step(device, monkeypatch):
    recorder, replays = capture.Recorder, []

    class Counted:
        def __init__(self, *args, original=recorder.capture):
            self.graph = original(*args)

        def replay(self):
            replays.append(self)
            self.graph.replay()

    monkeypatch.setattr(recorder, "capture", lambda *args: Counted(*args))
    _, model = one_block(device)
    for _ in range(2):
        replays.clear()
        step(model, padded_batch(device, (20, 9)))
    assert len(replays) == len(set(replays)) == 2


def test_passes_accumulate_and_interleave(device, repeatable):
    batches = [padded_batch(device, n, seed=n[1]) for n in ((56, 9), (128, 30), (56, 31))]
    results = []
    for model in one_block(device, lora=dict(lora_dropout=0.2)):
        torch.manual_seed(1)
        losses = [model(**batch).loss for batch in batches]
        losses[0].backward(retain_graph=True)
        sum(losses).backward()
        model(**batches[1]).loss.backward()
        results.append(gradients(model))
    assert torch.equal(*results)
    assert_replayed(training_of(model), replayed=4, captured=2)


def test_activations_last_from_the_forward_to_the_backward_pass(device, monkeypatch):
    _, model = one_block(device)
    batch, held, forward = padded_batch(device, (20, 9)), [], BlockGraphs.forward
    step(model, batch)

    def watched(*args):
        results, activations = forward(*args)
        held.append(weakref.ref(activations.untyped_storage()))
        return results, activations

    monkeypatch.setattr(BlockGraphs, "forward", watched)
    gc.disable()
    try:
        first, second = model(**batch), model(**batch)
        assert [storage() is not None for storage in held] == [True, True]
        first.loss.backward()
        assert [storage() is not None for storage in held] == [False, True]
        del second
        assert held[1]() is None
    finally:
        gc.enable()


def test_a_gradient_flows_back_through_the_cache(device):
    results = []
    for model in one_block(device):
        cache = model(input_ids=padded_batch(device, (20, 20))["input_ids"]).past_key_values
        more = padded_batch(device, (5, 5), seed=1)["input_ids"]
        model(input_ids=more, labels=more, past_key_values=cache).loss.backward()
        results.append(gradients(model))
    assert relative_error(*results) <= ROUNDING
    assert training_of(model).replayed == 1
    assert_eager(training_of(model), "already holds keys and values")


def test_adapters_may_be_switched_before_the_backward_pass_but_not_updated(device):
    batch, results = padded_batch(device, (20, 9)), []
    for model in one_block(device):
        loss = model(**batch).loss
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.scale_layer(3)
        loss.backward()
        results.append(gradients(model))
        loss = model(**batch).loss
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert relative_error(*results) <= ROUNDING
    assert_replayed(training_of(model), replayed=2)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_gradient_can_be_differentiated(device, repeatable, checkpointing):
    results = []
    for model in pair(device, checkpointing=checkpointing):
        trained = [p for p in model.parameters() if p.requires_grad]
        loss = model(**padded_batch(device, (20, 9))).loss
        sum(
            g.square().sum() for g in torch.autograd.grad(loss, trained, create_graph=True)
        ).backward()
        results.append(gradients(model))
    assert relative_error(*results) <= ROUNDING
    assert_replayed(training_of(model), replayed=2)


def test_checkpointing_may_be_switched_and_mixed(device):
    models, batch = pair(device), padded_batch(device, (20, 9))
    for flags in ((True, False), (False, True)):
        for model in models:
            for block, flag in zip(blocks(model), flags, strict=True):
                block.gradient_checkpointing = flag
        assert_same_step(*models, batch)
    assert_replayed(training_of(model), replayed=4, captured=4)


def test_a_checkpoint_of_the_users_own_runs_eagerly(device):
    batch, results = padded_batch(device, (20, 9)), []
    for model in one_block(device):
        checkpoint(lambda m=model: m(**batch).loss, use_reentrant=False).backward()
        results.append(gradients(model))
    assert relative_error(*results) <= ROUNDING
    assert_eager(training_of(model), "hooks on saved tensors")


def test_a_tensor_kept_outside_the_saved_activations_is_found(device):
    models = one_block(device)
    for model in models:
        blocks(model)[0].mlp.act_fn.forward = Smuggling.apply
    assert_same_step(*models, padded_batch(device, (20, 9)))
    assert_eager(training_of(model), "disagreed with the eager call")


def test_blocks_are_left_as_they_were_found(device):
    models, batch = one_block(device), padded_batch(device, (20, 9))
    block = blocks(models[1])[0]
    step(models[1], batch)
    assert "forward" not in vars(block)
    add_hook_to_module(block, AlignDevicesHook(batch["labels"].device))
    accelerates = block.forward
    assert_same_step(*models, batch, use_cache=False)
    assert block.forward is accelerates
    assert_replayed(training_of(models[1]), replayed=2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_pass_that_never_reached_its_blocks_does_no_harm(device, duplicate):
    (eager, model), batch = one_block(device), padded_batch(device, (20, 9))
    model.get_input_embeddings()(batch["input_ids"])
    twin = duplicate(model)
    assert_same_step(eager, twin, batch)
    assert_replayed(training_of(twin), replayed=1)
    safeq.unpatch(model)
    assert "forward" not in vars(blocks(model)[0])


def test_an_embedding_that_peft_copies_does_not_take_the_model_along(device):
    base = base_model(device)
    safeq.patch(base, graphs=True)
    model = adapted(base, dict(modules_to_save=["embed_tokens"])).train()
    assert len(pickle.dumps(model.get_input_embeddings().modules_to_save)) < 2 * 128 * 64 * 4
    step(model, padded_batch(device, (20, 9)))
    assert_replayed(training_of(model), replayed=2)
    safeq.unpatch(model)
    assert b"safeq" not in pickle.dumps(model)
