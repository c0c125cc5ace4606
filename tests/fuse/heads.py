"""Tiny models with every kind of head: patched, stock, and in float64."""

import copy
import functools

import pytest
import torch
import transformers

import safeq
from safeq.blocks import wrappers_in
from safeq.fuse import cross_entropy
from safeq.fuse.loss import ChunkedLoss
from tests.builders import TINY_SIZES, VOCABULARY, relative_error, with_lora
from tests.graphs.models import padded_batch

LENGTHS = 40, 23  # more positions than the width, below which a trained head keeps its logits
HEADS = {
    "frozen": ("llama", {}, {}),
    "tied": ("llama", dict(tie_word_embeddings=True), None),
    "biased": ("phi", {}, None),
    "saved": ("llama", {}, dict(modules_to_save=["lm_head"])),
    "saved and tied": (
        "llama",
        dict(tie_word_embeddings=True),
        dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    ),
    "adapted": ("llama", {}, dict(target_modules=["v_proj", "lm_head"])),
    "capped": ("gemma2", dict(head_dim=16, final_logit_softcapping=0.7), {}),
    "scaled": ("granite", dict(logits_scaling=0.3), {}),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK", 9 * VOCABULARY)


@functools.cache
def _built(head):
    family, settings, lora = HEADS[head]
    sizes = TINY_SIZES | dict(num_hidden_layers=1, initializer_range=0.1)
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        if model.lm_head.bias is not None:
            model.lm_head.bias.data.normal_()
        if lora is not None:
            model = with_lora(model, **dict(target_modules=["v_proj"]) | lora)
    return model.train()


def patched(model):
    safeq.patch(model, dedup=False, graphs=False)
    return model


def pair(device, head="frozen", dtype=torch.float32):
    """The stock model, and an equal one that is patched."""
    stock = copy.deepcopy(_built(head)).to(device, dtype)
    return stock, patched(copy.deepcopy(stock))


def batch_for(device, seed=0):
    batch = padded_batch(device, LENGTHS, seed=seed)
    batch["labels"][:, :5] = -100
    return batch


def chunked_loss_of(model):
    [wrapper] = wrappers_in(model)
    return next(each for each in wrapper.optimizations if isinstance(each, ChunkedLoss))


def counts_of(model):
    return chunked_loss_of(model).counts


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gradients(model):
    return [parameter.grad for parameter in trained(model)]


def loss_and_gradients(model, batch, **options):
    loss = model(**batch, **options).loss
    loss.backward()
    return [loss, *gradients(model)]


def assert_same(job, stock, model, *, losses=1, read=0):
    """`job` gives the same tensors on both, and the patched one has taken these paths."""
    results = []
    for each in stock, model:
        torch.manual_seed(1)
        results.append(job(each))
    for expected, found in zip(*results, strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5, equal_nan=True)
    assert (counts_of(model).losses, counts_of(model).read_later) == (losses, read)


def assert_as_exact(found, stock, exact, dtype):
    """The project's rule, for a loss and for all gradients together."""
    for part in slice(1), slice(1, None):
        ours, theirs, truth = (
            torch.cat([tensor.flatten().double().cpu() for tensor in each[part]])
            for each in (found, stock, exact)
        )
        allowed = max(1.5 * relative_error(theirs, truth), torch.finfo(dtype).eps)
        assert relative_error(ours, truth) <= allowed
