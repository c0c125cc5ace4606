"""Tiny quantized models in pairs, one eager and one replayed, and ways to compare them."""

import copy
import functools
import tempfile

import torch
import transformers

import safeq
from safeq.blocks import wrappers_in
from tests.builders import TINY_SIZES, VOCABULARY, quantization_config, relative_error, with_lora

SIZES = TINY_SIZES | dict(
    head_dim=16,
    max_position_embeddings=1024,
    initializer_range=0.1,
    bos_token_id=1,
    eos_token_id=None,
)
MIXED = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
FAMILIES = {
    "llama": {},
    "mistral": dict(sliding_window=8),
    "qwen2": dict(use_sliding_window=True, **MIXED),
    "qwen3": {},
    "gemma": {},
    "gemma2": dict(attn_implementation="eager", **MIXED),
    "gemma3_text": MIXED,
    "phi3": {},
    "gpt2": dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
}
# Its blocks take an embedding of their own, and hand keys and values on to later ones.
GEMMA_4 = dict(
    num_hidden_layers=4,
    num_kv_shared_layers=2,
    layer_types=2 * MIXED["layer_types"],
    sliding_window=8,
    global_head_dim=32,
    hidden_size_per_layer_input=64,
    vocab_size_per_layer_input=VOCABULARY,
)
# float32 results that differ only in the order of their sums.
ROUNDING = 1e-4


@functools.cache
def _quantized(family, device, kind, dtype, options):
    settings = SIZES | (FAMILIES | {"gemma4_text": GEMMA_4}).get(family, {}) | dict(options)
    attention = settings.pop("attn_implementation", "sdpa")
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as folder:
        torch.default_generator.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
        dense = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        dense.save_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map={"": device},
            attn_implementation=attention,
            quantization_config=quantization_config(kind, dtype),
        )


def base_model(device, family="llama", *, kind="nf4_nested", dtype=torch.float32, **config):
    return copy.deepcopy(_quantized(family, device, kind, dtype, tuple(config.items())))


def adapted(base, lora=None):
    torch.manual_seed(0)
    return with_lora(
        base, **dict(target_modules="all-linear", task_type="CAUSAL_LM") | (lora or {})
    )


def pair(
    device, family="llama", *, lora=None, checkpointing=True, dedup=False, graphs=True, **config
):
    """Two equal patched models in training mode. The second has graphs."""
    models = []
    for replayed in (False, graphs):
        model = adapted(base_model(device, family, **config), lora)
        safeq.patch(model, dedup=dedup, graphs=replayed)
        if checkpointing:  # afterwards, as Trainer does
            model.gradient_checkpointing_enable({"use_reentrant": False})
        models.append(model.train())
    return models


def padded_batch(device, lengths, *, left=False, seed=0):
    shape = len(lengths), max(lengths)
    ids = torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    batch = dict(input_ids=ids * mask, attention_mask=mask.long(), labels=ids.where(mask, -100))
    return {name: tensor.to(device) for name, tensor in batch.items()}


def prompt(device, lengths=(5, 9), seed=0):
    batch = padded_batch(device, lengths, left=True, seed=seed)
    del batch["labels"]
    return batch


def gradients(model):
    return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.grad is not None])


def step(model, batch, autocast=None, **options):
    """The logits and the gradients of one pass."""
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(batch["input_ids"].device.type, autocast, enabled=autocast is not None):
        output = model(**batch, **options)
    output.loss.backward()
    return output.logits.detach(), gradients(model)


def assert_same_step(eager, replayed, batch, tolerance=ROUNDING, **options):
    results = zip(step(replayed, batch, **options), step(eager, batch, **options), strict=True)
    for ours, theirs in results:
        assert relative_error(ours, theirs) <= tolerance


def assert_same_text(eager, replayed, inputs, **options):
    options = dict(max_new_tokens=6, output_logits=True, return_dict_in_generate=True) | options
    results = []
    for model in (replayed, eager):
        torch.manual_seed(1)
        results.append(model.generate(**inputs, **options))
    ours, theirs = results
    assert torch.equal(ours.sequences, theirs.sequences)
    assert relative_error(torch.stack(ours.logits), torch.stack(theirs.logits)) <= ROUNDING
    return ours, theirs


def wrapper_of(model):
    [wrapper] = wrappers_in(model)
    return wrapper


def training_of(model):
    return wrapper_of(model).features.counters.training


def generation_of(model):
    return wrapper_of(model).features.counters.generation


def assert_replayed(counts, replayed, captured=None):
    assert not counts.eager, counts
    assert counts.replayed == replayed, counts
    assert captured is None or counts.captured == captured, counts


def assert_eager(counts, reason):
    assert counts.eager and all(reason in given for given in counts.eager), counts


def blocks(model):
    return model.base_model.model.model.layers
