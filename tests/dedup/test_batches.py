"""Every kind of batch gives the ordinary loss and gradients."""

import functools
import random

import numpy as np
import pytest
import torch

import safeq
from safeq.dedup.tokens import Tokens
from tests.builders import relative_error
from tests.dedup.models import (
    assert_same,
    batch_of,
    counts,
    deduplicated,
    gradients,
    ragged,
    step,
    tiny,
)
from tests.experts.models import decoded, dense_model, load, with_adapter
from tests.layers.paths import assert_as_accurate


def random_batch(seed):
    """Rows that grow from each other's prefixes, with every kind of padding and of labels."""
    rng = random.Random(seed)
    length, rows = rng.randint(12, 20), []
    side, has_holes = rng.choice(["left", "right", "both"]), rng.random() < 0.3
    for _ in range(rng.choice([1, 2, 4, 6])):
        if rows and rng.random() < 0.7:
            row = rng.choice(rows)[: rng.choice([length, rng.randint(1, length)])]
        else:
            row = "." * (side != "right") * rng.randint(1, length // 2)
        end = length if side == "left" else rng.randint(length // 2 + 2, length - 2)
        letters = "abcdefgh" + ".." * has_holes
        row += "".join(rng.choices(letters, k=max(0, end - len(row) - 1))) + "z" * (end > len(row))
        rows.append(row.ljust(length, "."))
    batch = batch_of(*rows)
    ids, mask, labels = batch.values()
    if rng.random() < 0.4:
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0) * rng.choice([1, 2])
        batch["position_ids"][-1, rng.randrange(length) :] += rng.choice([0, 3])
    choice = rng.random()
    if choice < 0.3:  # on some of the padding too
        extra = torch.tensor([[rng.random() < 0.2 for _ in row] for row in rows])
        batch["labels"] = torch.where(extra, ids, labels)
    elif choice < 0.7:  # only where a real token predicts one
        labels[:, 1:][mask[:, :-1] == 0] = -100
    return batch | dict(use_cache=rng.random() < 0.5)


@functools.cache
def pair(name, attention):
    model = tiny(name, attention)
    return model, deduplicated(model)


@pytest.mark.parametrize(
    ("name", "attention", "seeds"),
    [
        ("llama", "sdpa", 60),
        ("mistral", "sdpa", 40),
        ("llama", "eager", 30),
        ("gpt_oss", "eager", 15),
        ("qwen3_5_text", "sdpa", 15),
    ],
)
def test_random_batches(name, attention, seeds):
    stock, model = pair(name, attention)
    for seed in range(seeds):
        assert_same(step(model, random_batch(seed)), step(stock, random_batch(seed)))
    assert counts(model).calls > 0.6 * seeds
    assert counts(model).ordinary.keys() <= {
        "the batch has little padding and repetition",
        "a single row has padding before a token",
    }


@pytest.mark.parametrize("dora", [False, True])
def test_a_quantized_model_is_as_accurate_as_stock_peft(tmp_path, dora):
    """The reference is float64 on the dequantized weights, and both others are bfloat16."""
    (dense := dense_model("llama", intermediate_size=128)).save_pretrained(tmp_path)
    lora = dict(target_modules="all-linear", target_parameters=None, use_dora=dora)
    base = load(tmp_path)
    stock, exact = (with_adapter(decoded(dense, base), **lora) for _ in range(2))
    model, exact = with_adapter(base, **lora), exact.double()
    safeq.patch(model)
    results = []
    for seed in range(8):
        with torch.autocast("cpu", torch.bfloat16):
            results.append([step(each, random_batch(seed)) for each in (model, stock, exact)])
    for steps in results:
        for ours, theirs, reference in zip(*steps, strict=True):
            assert_as_accurate(ours, theirs, reference)
    assert counts(model).calls >= 6


def test_the_count_is_that_of_the_distinct_prefixes():
    for seed in range(100):
        batch = random_batch(seed)
        ids, real = batch["input_ids"].numpy(), batch["attention_mask"].numpy() != 0
        tokens = Tokens(real, ids, np.zeros_like(ids)[None], np.zeros_like(real))
        names = {(row, n): ids[row, : n + 1].tobytes() for row, n in np.argwhere(real)}
        assert len(tokens) - 1 == len(set(names.values()))
        for place, name in names.items():
            assert names[divmod(tokens.kept[tokens.source[place]], ids.shape[1])] == name


def test_equal_rows_without_a_mask_are_computed_once():
    stock, model = pair("qwen3", None)
    batch = batch_of(*["abcdefgh"] * 4) | dict(attention_mask=None)
    assert_same(step(model, batch), step(stock, batch))
    assert (counts(model).distinct, counts(model).total) == (8, 32)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_loss_from_the_logits_may_predict_a_rows_first_token(attention):
    stock = tiny("llama", attention)
    model, batch = deduplicated(stock), batch_of("...abcdef", "...abcdxy", "pqrs.....")
    read = batch.pop("labels")[:, 1:] != -100
    ours, theirs = (each(**batch).logits for each in (model, stock))
    assert relative_error(ours[:, :-1][read], theirs[:, :-1][read]) < 1e-5
    assert ours.isfinite().all() and counts(model).calls == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reads_padding", [False, True])
def test_a_loop_with_its_own_loss_is_right_from_the_first_step(reads_padding):
    stock = tiny().train()
    model, (ids, mask, _) = deduplicated(stock), ragged().values()

    def own_step(each):
        each.zero_grad()
        loss = (each(ids, mask).logits.logsumexp(-1) * (mask | reads_padding)).mean()
        loss.backward()
        return loss, gradients(each)

    for _ in range(3):
        assert_same(own_step(model), own_step(stock))
    assert (counts(model).calls, counts(model).distinct) == (2, 2 * (26 + 6 * reads_padding))


def test_a_loss_that_reads_more_padding_than_its_labels_is_noticed():
    stock = tiny()
    model, batch = deduplicated(stock), ragged()
    model(**batch).logits.square().mean().backward()
    with pytest.warns(UserWarning, match="reads padded positions"):
        logits = model(**batch).logits
    assert relative_error(logits, stock(**batch).logits) < 1e-5
    assert counts(model).calls == 2


def test_shift_labels_say_which_padding_is_read():
    stock = tiny()
    model, batch = deduplicated(stock), ragged()
    batch["shift_labels"] = batch["input_ids"].roll(-1, 1)
    assert_same(step(model, batch), step(stock, batch))
    assert counts(model).distinct == 26 + 6


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_masks_of_other_dtypes(dtype):
    stock = tiny()
    model, batch = deduplicated(stock), ragged()
    batch["attention_mask"] = batch["attention_mask"].to(dtype)
    assert_same(step(model, batch), step(stock, batch))
    assert counts(model).distinct == 26


def test_embeddings_share_nothing_and_get_their_gradients():
    stock = tiny()
    model, batch = deduplicated(stock), batch_of("abcdefgh", "abc.....", "abcd....")
    embeds = torch.randn(*batch.pop("input_ids").shape, 64, requires_grad=True)
    losses = (each(inputs_embeds=embeds, **batch).loss for each in (model, stock))
    assert_same(*((loss, *torch.autograd.grad(loss, embeds)) for loss in losses))
    assert counts(model).distinct == 15


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_sees_the_length_of_the_batch(kind):
    """No real token is beyond position 16, but the padding is."""
    rope = dict(rope_type=kind, rope_theta=100.0, factor=4.0)
    if kind == "longrope":
        factors = dict(short_factor=[1.0] * 8, long_factor=[4.0] * 8)
        rope |= factors | dict(original_max_position_embeddings=16)
    stock = tiny(rope_parameters=rope, max_position_embeddings=16 if kind == "dynamic" else 64)
    model = deduplicated(stock)
    for width, cache in (40, True), (24, False), (12, False):  # the second brings a new check
        batch = batch_of("abcdefghij".ljust(width, "."), "abcxyz".ljust(width, "."))
        assert_same(step(model, batch, use_cache=cache), step(stock, batch, use_cache=cache))
    assert counts(model).calls == 3
