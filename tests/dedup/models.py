"""Tiny models and ragged batches, and a comparison of a model with and without `dedup`."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from safeq import blocks
from safeq.blocks.model import wrappers_in
from safeq.dedup import Dedup
from safeq.options import Options
from tests.builders import VOCABULARY, relative_error
from tests.experts.architectures import SPECIAL, TINY

ONLY_DEDUP = dict(fuse=False, graphs=False)
_HYBRID = dict(layer_types=["linear_attention", "full_attention"])
_SIZES = TINY | dict(
    sliding_window=6, initializer_range=0.1, n_embd=64, n_layer=2, n_head=4, d_model=64,
    num_layers=2, ffn_dim=48, word_embed_proj_dim=64, rotary_dim=8, n_layers=2, n_heads=4,
    decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=48,
)  # fmt: skip
_SPECIAL = SPECIAL | {
    "llama": dict(num_key_value_heads=2),
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "gemma3_text": dict(layer_types=["sliding_attention", "full_attention"]),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
}


def tiny_config(name, **changes):
    cls = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name]).config_class
    fields = {field.name for field in dataclasses.fields(cls)}
    sizes = {key: size for key, size in _SIZES.items() if key in fields}
    return cls(**sizes | _SPECIAL.get(name, {}) | changes)


def tiny(name="llama", attention=None, **changes):
    """In float32, with every weight trained and without dropout."""
    config = tiny_config(name, **changes)
    options = dict(dtype=torch.float32, attn_implementation=attention)
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def deduplicated(model):
    """A copy with nothing else of safeq's on it."""
    model = copy.deepcopy(model)
    blocks.install(model, Options(**ONLY_DEDUP))
    return model


def dedup_of(model):
    (wrapper,) = wrappers_in(model)
    return next(each for each in wrapper.optimizations if isinstance(each, Dedup))


def counts(model):
    return dedup_of(model).counts


def batch_of(*rows, device="cpu"):
    """A letter is a token, and a dot is padding. Labels are on the real tokens."""
    letters = torch.tensor([list(map(ord, row)) for row in rows], device=device)
    mask = (letters != ord(".")).long()
    ids = letters % VOCABULARY * mask
    return dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))


def ragged(device="cpu"):
    """26 of its 56 positions are distinct."""
    rows = "systemAbcdefgh", "systemAbcXY...", "systemQrstuvw.", "systemQrsZ12.."
    return batch_of(*rows, device=device)


def step(model, batch, **options):
    """The loss, and all gradients in one vector."""
    model.zero_grad()
    loss = model(**batch, **options).loss
    loss.backward()
    return loss.detach(), gradients(model)


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_same(actual, expected):
    """For float32, where the two passes differ only in the order of their sums."""
    for a, e in zip(actual, expected, strict=True):
        assert relative_error(a, e) < 2e-5
