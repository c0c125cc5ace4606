"""Under a hard limit on live bytes, a budget never fails where full checkpointing would not."""

import pytest
import torch

import safeq
from safeq.blocks import describe, options_of
from safeq.fuse import cross_entropy
from tests.builders import with_lora
from tests.experts.models import STACKS, dense_model, load
from tests.graphs.models import gradients, padded_batch
from tests.memory.counting import CountingMeter, metered
from tests.memory.jobs import budget_counts_of, loss_of, model_with, train

BLOCKS = 6
# Eager attention saves the square of the length.
SQUARE = dict(
    num_hidden_layers=BLOCKS,
    attn_implementation="eager",
    lora=dict(lora_dropout=0.1, target_modules=["q_proj", "down_proj"]),
)


def under_limits(make, job, *factors, turnover=True):
    """What `job` returns under each limit, a multiple of the peak of full checkpointing."""
    model = make(None)
    with metered(CountingMeter()) as full:
        _, expected = job(model)
    for factor in factors:
        model = make(1.0)
        with metered(CountingMeter(int(factor * full.peak), turnover)):
            seen, found = job(model)
        assert torch.equal(found, expected)
        yield seen


def squares(device, **options):
    return lambda memory: model_with(device, memory, **SQUARE | options)


@pytest.mark.parametrize(("reentrant", "turnover"), [(False, True), (True, False)])
def test_lengths_that_vary_twentyfold(device, reentrant, turnover):
    def job(model):  # gradients accumulate throughout
        return train(model, [10, 10, 200, 200, 60, 10])

    make = squares(device, reentrant=reentrant)
    tight, roomy = under_limits(make, job, 1, 3, turnover=turnover)
    assert tight[:4] == [BLOCKS, 0, BLOCKS, BLOCKS] and tight[-1] == 0
    assert 0 < roomy[3] < BLOCKS and roomy[4:] == [0, 0]


def test_a_long_second_pass_takes_back_what_the_first_kept(device):
    def job(model):
        return train(model, [(60, 60), (60, 60), (60, 200), (60, 200), (200, 10)])

    tight, roomy = under_limits(squares(device), job, 1, 3)
    assert tight[1] < 2 * BLOCKS and tight[2:] == 3 * [2 * BLOCKS]
    assert roomy[1] == 0 and 0 < roomy[3] < 2 * BLOCKS


def test_a_reference_pass_that_comes_after_the_policys(device):
    def job(model):
        torch.manual_seed(1)
        kept = []
        for length in (20, 20, 20, 400):
            loss = loss_of(model, 80)
            with torch.no_grad(), model.disable_adapter():
                reference = loss_of(model, length)
            (loss - reference).sigmoid().backward()
            kept.append(budget_counts_of(model).last_kept if options_of(model).memory else 0)
        return kept, gradients(model)

    [kept] = under_limits(squares(device), job, 1)
    assert kept == [0, BLOCKS, BLOCKS, 0]


def test_a_head_that_sees_more_of_the_same_tokens(device):
    def job(model):
        torch.manual_seed(1)
        kept, ids = [], padded_batch(device, (60, 60))["input_ids"]
        for count in (2, 2, 60):  # as in GRPO, where only the completion has logits
            model(input_ids=ids, logits_to_keep=count).logits.log_softmax(-1).mean().backward()
            kept.append(budget_counts_of(model).last_kept if options_of(model).memory else 0)
        return kept, gradients(model)

    [kept] = under_limits(squares(device, vocab_size=4096), job, 1)
    assert kept == [0, BLOCKS, 0]


@pytest.mark.parametrize("change", ["more labels", "a read", "no labels"])
def test_a_loss_that_needs_more_than_the_last_one(device, change, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK", 100 * 8192)

    def job(model):
        torch.manual_seed(1)
        kept, batch = [], padded_batch(device, (60, 60))
        few = batch["labels"].where(torch.arange(60, device=device) == 9, -100)
        for now in (None, None, change):
            labels = {"more labels": batch["labels"], "no labels": None}.get(now, few)
            outputs = model(**batch | dict(labels=labels))
            reads = now in ("a read", "no labels")
            (outputs.logits.log_softmax(-1).mean() if reads else outputs.loss).backward()
            kept.append(budget_counts_of(model).last_kept if options_of(model).memory else 0)
        return kept, gradients(model)

    [kept] = under_limits(squares(device, vocab_size=8192), job, 1)
    assert kept == [0, BLOCKS, 0]


def test_as_many_distinct_tokens_in_fewer_and_longer_rows(device):
    """Eager attention runs on the whole batch, whose size the row of distinct tokens hides."""

    def job(model):
        torch.manual_seed(1)
        kept = []
        for lengths in ([30] + [10] * 11, [30] + [10] * 11, [130, 5, 5]):
            model(**padded_batch(device, lengths)).loss.backward()
            kept.append(budget_counts_of(model).last_kept if options_of(model).memory else 0)
        assert "3 calls ran attention on the whole batch" in "".join(describe(model))
        return kept, gradients(model)

    [kept] = under_limits(squares(device, family="gemma2", layer_types=None), job, 2)
    assert kept[1] > 0 and kept[2] == 0


def test_an_optimizers_state_that_appears_after_the_first_step(device):
    def job(model, ballast):
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-3)
        optimizer.register_step_post_hook(
            lambda o, *_: o.state["more"] or o.state["more"].update(m=torch.empty(ballast))
        )
        return train(model, [60, 60, 60], optimizer)

    model = model_with(device, 1.0, **SQUARE)
    with metered(CountingMeter()) as everything:
        assert job(model, 0)[0] == [BLOCKS, 0, 0]
    # Alone, every block would fit under the limit that this state makes.
    [recomputed] = under_limits(squares(device), lambda m: job(m, everything.peak // 4), 1.3)
    assert 0 < recomputed[-1] < BLOCKS


def test_nothing_stays_kept_for_a_loss_that_gets_no_backward_pass(device):
    model = model_with(device, 1.0, **SQUARE)
    with metered(CountingMeter()) as meter:
        train(model, [(60, 60)])
        start = meter.used
        unused, loss = loss_of(model, 60), loss_of(model, 60)
        held = meter.used - start
        loss.backward()
        assert meter.used - start < held / 8
        unused.backward()
        assert meter.used - start < held / 20  # each loss holds its embedded input
        loss_of(model, 60)
        assert meter.used - start < held / 20


def test_a_step_that_runs_out_of_memory_spoils_no_later_one(device):
    model = model_with(device, 1.0, **SQUARE)
    with metered(CountingMeter()) as meter:
        train(model, [20])
        loss = loss_of(model, 20)
        loss.backward(inputs=[next(p for p in model.parameters() if p.requires_grad)])
        limit, meter.limit = meter.limit, meter.used + 2**20
        with pytest.raises(torch.OutOfMemoryError):
            loss_of(model, 200).backward()
        meter.limit = limit
        assert train(model, [20])[0] == [0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_experts(device, tmp_path, reentrant):
    dense_model(num_hidden_layers=4, num_local_experts=4).save_pretrained(tmp_path)

    def make(memory):
        torch.manual_seed(0)
        base = load(tmp_path, device_map={"": device})
        model = with_lora(base, target_modules=["q_proj"], target_parameters=STACKS)
        safeq.patch(model, memory=memory)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model.train()

    [recomputed] = under_limits(make, lambda model: train(model, [10, 10, 200, 200]), 3)
    assert recomputed[1] == 0 and 0 < recomputed[3] < 4
