"""Tiny checkpoints, and the ways in which a finding reaches a user."""

import warnings
from contextlib import contextmanager

import torch
import transformers

import safeq
from tests.builders import TINY_SIZES, quantization_config, token_batch


def checkpoint(folder, kind="llama", cls=transformers.AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(kind, **TINY_SIZES | settings)
    cls.from_config(config).save_pretrained(folder)
    return folder


def load(folder, cls=transformers.AutoModelForCausalLM, *, stock=False, skip=None, **options):
    config = quantization_config("nf4", options.setdefault("dtype", torch.float32))
    config.llm_int8_skip_modules = skip
    options |= dict(quantization_config=config, device_map="cpu")
    if stock:
        return cls.from_pretrained(folder, **options)
    return safeq.load(folder, model_class=cls, **options)


def findings(model, batch=None):
    """By code. `patch` must report the same as `check` does without a batch."""
    found = [f for f in safeq.check(model, batch).findings if f.code != "data-parallel"]
    if batch is None:
        with said():
            patched = [f for f in safeq.patch(model).findings if f.severity != "repaired"]
        assert patched == [f for f in found if f.code != "nothing-trainable"]
    return {f.code: f for f in found if f.code != "nothing-trainable"}


@contextmanager
def said():
    """The texts of safeq's Python warnings, once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(w.message) for w in caught if str(w.message).startswith("safeq:")]


def said_in_training(model, batch=None):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3)
    with said() as texts:
        for _ in range(2):
            model.train()(**batch or token_batch()).loss.backward()
            optimizer.step()
    return texts
