"""The option among a model's other changes, its report, and what it refuses."""

import copy
import functools
import gc
import pickle
import re
import types
import weakref

import pytest
import torch
import transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import safeq
from safeq.backends import memory as meters
from tests.builders import lora_model
from tests.graphs.models import (
    adapted,
    assert_replayed,
    assert_same_step,
    assert_same_text,
    base_model,
    blocks,
    generation_of,
    gradients,
    padded_batch,
    prompt,
    step,
    training_of,
)
from tests.integration.test_training import learned, make_trainer
from tests.memory.counting import FixedMeter, metered
from tests.memory.jobs import budget_counts_of, loss_of, model_with, train

DROPOUT = dict(lora=dict(lora_dropout=0.2), attention_dropout=0.1)
pytestmark = pytest.mark.usefixtures("repeatable")


@pytest.fixture
def repeatable():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield


@pytest.fixture(autouse=True)
def meter():
    with metered(FixedMeter(2**40)) as meter:
        yield meter


@pytest.mark.parametrize(
    ("value", "error"),
    [
        *((value, ValueError) for value in (0, -0.5, 1.5, 90, float("nan"), float("inf"))),
        *((value, TypeError) for value in (True, "0.9", "20GB", [0.9])),
    ],
)
def test_a_bad_share_is_refused_before_anything_changes(value, error):
    model = lora_model()
    with pytest.raises(error, match=r"memory is .* above 0 and at most 1"):
        safeq.patch(model, memory=value)
    assert not any(type(module).__module__.startswith("safeq") for module in model.modules())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_16_bits_with_dropout_equal_full_checkpointing_bit_for_bit(device, kind, reentrant):
    options = dict(kind=kind, dtype=torch.bfloat16, reentrant=reentrant, **DROPOUT)
    full, model = (model_with(device, memory, **options) for memory in (None, 0.9))
    for _ in range(2):
        assert_same_step(full, model, padded_batch(device, (20, 9)), 0, autocast=torch.bfloat16)
    assert (budget_counts_of(model).kept, budget_counts_of(model).calls) == (2, 4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_second_backward_pass_and_an_output_changed_in_place(device, reentrant):
    results = []
    for memory in (None, 0.9):
        model = model_with(device, memory, reentrant=reentrant, **DROPOUT)
        stack = model.base_model.model.model
        stack.norm.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
        torch.manual_seed(1)
        for _ in range(2):
            loss = loss_of(model, 20)
            loss.backward(retain_graph=True)
            loss.backward()
        results.append(gradients(model))
    assert torch.equal(*results) and budget_counts_of(model).kept


def test_blocks_that_share_keys_and_values(device):
    full, model = (model_with(device, memory, "gemma4_text") for memory in (None, 0.9))
    (_, expected), (recomputed, found) = (train(each, [20, 20]) for each in (full, model))
    assert torch.equal(found, expected) and recomputed == [4, 0]
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert train(model, [20, 20])[0] == [4, 4]
    assert "use_reentrant=False" in str(safeq.patch(model, memory=0.9))


def test_the_report_follows_the_steps(device, meter):
    model = model_with(device, None)
    report = safeq.patch(model, memory=0.9)
    assert "of 2 checkpointed blocks, those that fit in 90% of the memory will keep" in str(report)
    train(model, [20, 20])
    assert "2 of 2 blocks kept their activations in the last step (2 of 4 in all" in str(report)
    meter.room = -1
    assert train(model, [20])[0] == [2]
    assert "0 of 2 blocks kept their activations in the last step (2 of 6 in all" in str(report)
    safeq.patch(model)
    meter.room = 2**40
    assert "memory=0.9:" not in str(report) and train(model, [20, 20])[0] == [2, 2]


def test_without_checkpointing_it_warns_once(device):
    model = adapted(base_model(device)).train()
    assert "gradient checkpointing is off" in str(safeq.patch(model, memory=0.9))
    with pytest.warns(UserWarning, match="gradient_checkpointing_enable") as caught:
        train(model, [20, 20])
    assert sum("memory=0.9" in str(warning.message) for warning in caught) == 1


def test_what_it_cannot_keep_is_recomputed_with_the_reason(device):
    model = model_with(device, 0.9)
    report = safeq.patch(model, memory=0.9)
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    model.gradient_checkpointing_enable(dict(use_reentrant=False, context_fn=contexts))
    assert train(model, [20, 20])[0] == [2, 2]
    assert "4 block calls had to be recomputed: checkpointing is selective" in str(report)


def test_patched_before_peft_and_run_by_a_trainer(device, tmp_path):
    data = [{k: v[0] for k, v in padded_batch("cpu", [20], seed=n).items()} for n in range(6)]
    weights = []
    for memory in (None, 0.9):
        base = base_model(device)
        report = safeq.patch(base, memory=memory)
        model = adapted(base, dict(lora_dropout=0.1, modules_to_save=["embed_tokens", "lm_head"]))
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            num_train_epochs=1,
            eval_strategy="steps",
            eval_steps=1,
            save_steps=2,
            report_to=[],
            disable_tqdm=True,
            use_cpu=device.type == "cpu",
        )
        transformers.Trainer(model, arguments, None, data, data[:2]).train()
        weights.append(torch.cat([p.flatten() for p in model.parameters() if p.requires_grad]))
    assert torch.equal(*weights)
    assert "2 of 2 blocks kept their activations in the last step (10 of 12 in all" in str(report)
    model.disable_input_require_grads()
    safeq.unpatch(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_a_budget_of_its_own(device, duplicate):
    model = model_with(device, 0.9)
    model.disable_input_require_grads()  # transformers' hook cannot be pickled
    _, expected = train(model, [20, 20])
    model.zero_grad()
    twin = duplicate(model)
    named = set(re.findall(rb"safeq\.blocks[\w.]*\n\w+", pickle.dumps(model, protocol=2)))
    assert named == {b"safeq.blocks\nSavedOptions"}
    safeq.unpatch(model)
    recomputed, found = train(twin, [20, 20])
    assert (
        torch.equal(found, expected) and recomputed == [2, 0] and budget_counts_of(twin).calls == 4
    )


@pytest.mark.parametrize("finish", [safeq.unpatch, safeq.merge])
def test_unpatch_and_merge_leave_no_trace(device, finish):
    model = model_with(device, 0.9, graphs=True)
    train(model, [20, 20])
    model.disable_input_require_grads()
    model = finish(model) or model
    assert not re.search(rb"safeq\.|_safeq_wrapper", pickle.dumps(model))


def test_the_history_does_not_keep_a_model_alive(device):
    model, other = model_with(device, 0.9), model_with(device, 0.9)
    for each in model, other:
        train(each, [20, 20])
    del each
    block = weakref.ref(blocks(model)[0])
    del model
    gc.collect()
    assert block() is None


def test_check_tries_a_step_through_the_budget(device):
    model = model_with(device, 0.9)
    assert safeq.check(model, padded_batch(device, (20, 9))).ok
    assert train(model, [20, 20])[0][1] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_graphs(device, meter, reentrant):
    full, model = (
        model_with(device, memory, graphs=True, reentrant=reentrant, **DROPOUT)
        for memory in (None, 0.9)
    )
    results = []
    for each in (full, model):
        torch.manual_seed(1)
        for room in (2**40, 2**40, -1):  # to measure, to keep, and to drop what was kept
            meter.room = 2**40
            loss = loss_of(each, 40) + loss_of(each, 30)
            meter.room = room
            loss.backward()
        results.append(gradients(each))
    assert torch.equal(*results)
    assert (budget_counts_of(model).kept, budget_counts_of(model).calls) == (4, 12)
    assert_replayed(training_of(model), replayed=12, captured=2)
    assert_same_text(full.eval(), model.eval(), prompt(device), max_new_tokens=2)
    assert_replayed(generation_of(model), replayed=1)


def test_blocks_that_graphs_refuse_are_still_kept(device, monkeypatch):
    monkeypatch.setattr("safeq.graphs.training.GPU_BOUND", 0)
    model = model_with(device, 0.9, graphs=True)
    assert train(model, [20, 20])[0] == [2, 0]
    safeq.patch(model, memory=0.9, graphs=False)
    assert train(model, [20])[0] == [0]
    safeq.patch(model, memory=0.9, graphs=True)
    assert train(model, [20])[0] == [0] and training_of(model).eager.total() == 2


def test_a_device_without_a_meter_recomputes(device, monkeypatch):
    def refuse(device):
        raise meters.Unmetered("no meter here")

    monkeypatch.setattr(meters, "meter_for", refuse)
    model = model_with(device, 0.9)
    step(model, padded_batch(device, (20, 9)))
    assert budget_counts_of(model).refused == {"no meter here": 2}


def as_a_trainers(module, wrapper, wrapped):
    """`wrapper` as if that module had defined it, under `functools.wraps`."""
    twin = types.FunctionType(wrapper.__code__, {"__name__": module}, closure=wrapper.__closure__)
    return functools.wraps(wrapped)(twin)


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_trainers_that_wrap_torchs_checkpoint(device, graphs):
    plain = torch.utils.checkpoint.checkpoint

    def always_reentrant(*args, **options):
        return plain(*args, use_reentrant=True)

    forced = as_a_trainers("swift.trainers.mixin", always_reentrant, plain)
    chosen = functools.partial(forced, use_reentrant=False)

    def finding_the_block(call, *args):
        assert (call.args or [call.func.__self__])[0].training
        return chosen(call, *args)

    trainers = as_a_trainers(
        "llamafactory.model.model_utils.checkpointing", finding_the_block, chosen
    )
    full, model = model_with(device, None, reentrant=True), model_with(device, 0.9, graphs=graphs)
    for block in blocks(model):
        block._gradient_checkpointing_func = trainers
    for _ in range(2):
        assert_same_step(full, model, padded_batch(device, (56, 9)), tolerance=0)
    assert budget_counts_of(model).kept == 2
    assert not graphs or training_of(model).replayed == 4


def test_a_dropped_block_that_would_be_recomputed_differently_raises(device, meter):
    model = model_with(device, 0.9)
    train(model, [20])
    loss = loss_of(model, 20)
    meter.room = -1
    with model.disable_adapter(), pytest.raises(torch.utils.checkpoint.CheckpointError):
        loss.backward()


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_trls_trainers(device, tmp_path, name):
    trainers = []
    for memory in (None, 0.9):
        trainer = make_trainer(
            name, "nf4", device, tmp_path / str(memory), prepare=True, patch=True
        )
        safeq.patch(trainer.model, memory=memory)
        trainer.train()
        trainers.append(trainer)
    assert torch.equal(*map(learned, trainers))
    # The first batch with dedup, the first with a mask and the first with neither each measure.
    assert budget_counts_of(trainer.model).kept >= 2 and not budget_counts_of(trainer.model).refused
