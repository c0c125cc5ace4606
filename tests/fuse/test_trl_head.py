"""On a CPU, TRL's own head scores only the labelled positions, and gives what it always does."""

import copy

import pytest
import torch

import safeq
from safeq.blocks.model import wrappers_in
from safeq.fuse.trl_head import TrlHead
from tests.builders import tiny_llama, with_lora
from tests.dedup.models import assert_same, batch_of, gradients, ragged, tiny
from tests.integration.test_training import TARGETS, make_trainer

trl = pytest.importorskip("trl.trainer.utils")
FIELDS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


def head_of(model):
    (wrapper,) = wrappers_in(model)
    return next(each for each in wrapper.optimizations if isinstance(each, TrlHead))


def answers():
    """Labels on the 22 real tokens after the system prompt."""
    batch = ragged()
    batch["labels"][:, :7] = -100
    return batch


def pair(stock, *, patch_first=True, **options):
    """Both with TRL's head, which the patched one has found."""
    model = copy.deepcopy(stock)
    if patch_first:
        safeq.patch(model, **options)
    for each in stock, model:
        base = each.get_base_model() if hasattr(each, "peft_config") else each
        trl.add_fused_lm_head(base, temperature=0.7, outputs=FIELDS)
    if not patch_first:
        safeq.patch(model, **options)
    model(**answers(), fused_lm_head=True)
    return stock, model


def assert_alike(stock, model, **arguments):
    results = []
    for each in model, stock:
        each.zero_grad()
        outputs = each(**arguments, fused_lm_head=True)
        # As DPO and GRPO do, the loss weighs each position differently.
        weights = torch.linspace(-1, 2, outputs.log_probs.numel()).view_as(outputs.log_probs)
        (outputs.loss + (weights * (outputs.log_probs + outputs.entropy)).sum()).backward()
        results.append(outputs)
    ours, theirs = results
    assert type(ours) is type(theirs)
    torch.testing.assert_close(dict(ours), dict(theirs))
    assert ours.log_probs is ours["log_probs"]
    assert_same([gradients(model)], [gradients(stock)])


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_moe"])
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("dedup", [True, False])
def test_only_labelled_positions_are_scored(name, patch_first, dedup, monkeypatch):
    stock, model = pair(tiny(name).train(), patch_first=patch_first, dedup=dedup)
    rows, score = [], trl._ChunkedLogProbFunction.apply
    monkeypatch.setattr(
        trl._ChunkedLogProbFunction,
        "apply",
        lambda x, *rest: rows.append(len(x)) or score(x, *rest),
    )
    routed = {"output_router_logits": True} if "moe" in name else {}
    assert_alike(stock, model, **answers(), **routed, num_items_in_batch=torch.tensor(40))
    assert rows == [22, 52]
    assert list(head_of(model).describe()) == ["TRL's head scored 22 of 52 positions in 1 call."]


@pytest.mark.parametrize("rows", [["abcdef"], ["..abcd", "abcdef"], ["ab....", "abcdef"]], ids=str)
def test_labels_on_padding_and_single_rows(rows):
    stock, model = pair(with_lora(tiny(), target_modules="all-linear", task_type="CAUSAL_LM"))
    batch = batch_of(*rows)
    assert_alike(stock, model, **batch | {"labels": batch["input_ids"]})
    assert head_of(model).calls == 1


@pytest.mark.parametrize("argument", ["shift_labels", "support_ids", "score_ids"])
def test_other_arguments_for_each_position_get_trls_own_way(argument):
    stock, model = pair(tiny())
    batch = answers()
    ids = batch["input_ids"]
    value = batch["labels"] if argument == "shift_labels" else torch.stack([ids, ids + 1], -1)
    assert_alike(stock, model, **batch, **{argument: value})
    assert head_of(model).calls == 0


def test_a_batch_without_a_label_has_no_loss():
    _, model = pair(tiny())
    batch = ragged()
    batch["labels"].fill_(-100)
    loss = model(**batch, fused_lm_head=True).loss
    loss.backward()
    assert loss == 0 and not gradients(model).any()


def test_a_hook_sees_the_whole_batch():
    stock, model = pair(tiny())
    seen = []
    model.model.register_forward_hook(lambda _, __, outputs: seen.append(outputs))
    assert_alike(stock, model, **answers())
    assert seen[0].last_hidden_state.shape[:2] == (4, 14) and head_of(model).calls == 1


def test_ordinary_calls_a_second_trainer_copies_and_unpatch():
    stock, model = pair(tiny())
    assert_same([model(**answers()).loss], [stock(**answers()).loss])
    for each in stock, model:
        trl.add_fused_lm_head(each, temperature=2.0, outputs=FIELDS)
    # A copy's first call installs its wrappers, and its second finds the head.
    for each, calls in (model, 2), (copy.deepcopy(model), 1):
        for _ in range(3):
            assert_alike(stock, each, **answers())
        assert head_of(each).calls == calls
    safeq.unpatch(model)
    assert vars(model)["forward"].__func__.__code__ is vars(stock)["forward"].__func__.__code__
    assert_alike(stock, model, **answers())


def test_fuse_turns_it_off():
    model = with_lora(tiny_llama("nf4", dtype=torch.float32), **TARGETS)
    safeq.patch(model, fuse=False)
    trl.add_fused_lm_head(model.get_base_model())
    forward = model.get_base_model().forward
    model(**answers(), fused_lm_head=True)
    assert model.get_base_model().forward is forward


@pytest.mark.parametrize(("name", "calls"), [("SFT", 3), ("DPO", 7)])
def test_trls_trainers_take_it_on_a_cpu_only(name, calls, device, tmp_path):
    trainer = make_trainer(name, "nf4", device, tmp_path, prepare=True, patch=True)
    trainer.train()
    assert head_of(trainer.model).calls == (calls if device.type == "cpu" else 0)
    assert "forward" not in vars(trainer.model.get_output_embeddings())
