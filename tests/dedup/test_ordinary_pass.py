"""The calls that must not be deduplicated, and what the check of a model must leave alone."""

import copy
import json
import pickle
from functools import partial

import peft
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations.neftune import neftune_post_forward_hook
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import safeq
from safeq import blocks
from safeq.dedup import contents, stack
from safeq.options import Options
from tests.builders import tiny_llama, with_lora
from tests.dedup.models import (
    ONLY_DEDUP,
    assert_same,
    batch_of,
    counts,
    dedup_of,
    deduplicated,
    ragged,
    step,
    tiny,
)


def assert_ordinary(stock, model, batch, reason):
    assert torch.equal(model(**batch).logits, stock(**batch).logits)
    assert counts(model).calls == 0
    (line,) = [line for line in dedup_of(model).describe() if "took the ordinary pass" in line]
    assert reason in line


def packed():
    positions = torch.tensor([[0, 1, 2, 0, 1, 2]] * 2)
    ids = batch_of("abcdef", "abcdef")["input_ids"]
    return dict(input_ids=ids, position_ids=positions, use_cache=False)


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        (batch_of("abcdefgh", "ijklmnop"), "little padding and repetition"),
        (packed(), "packed"),
        (ragged() | dict(attention_mask=torch.zeros(4, 1, 14, 14)), "not a 2D padding mask"),
        (ragged() | dict(attention_mask=2 * ragged()["attention_mask"]), "not a 2D padding mask"),
        (ragged() | dict(output_attentions=True), "attention weights"),
        (ragged() | dict(is_causal=False), "the argument is_causal"),
        (ragged() | dict(seq_idx=torch.zeros(4, 14)), "the argument seq_idx"),
    ],
)
def test_other_calls(batch, reason):
    stock = tiny(attention="eager")
    assert_ordinary(stock, deduplicated(stock), batch, reason)


def test_a_full_batch_is_not_checked_and_a_lone_row_is_not_even_read(monkeypatch):
    model = deduplicated(tiny())
    monkeypatch.delattr(stack, "Contents")
    model(**batch_of("abcdefgh", "ijklmnop"))
    monkeypatch.delattr(stack.StackDedup, "_to_host")
    model(input_ids=batch_of("abcdefgh")["input_ids"])
    assert counts(model).ordinary.total() == 2


def test_a_model_that_turns_bidirectional_after_its_check():
    stock = tiny()
    model = deduplicated(stock)
    model(**ragged())
    counts(model).calls = 0
    stock.config.is_causal = model.config.is_causal = False
    assert_ordinary(stock, model, ragged(), "neither causal nor")


@pytest.mark.parametrize("use_cache", [False, True])
def test_generation_is_untouched(use_cache):
    stock, (ids, mask, _) = tiny(), ragged().values()
    model = deduplicated(stock)
    options = dict(attention_mask=mask, max_new_tokens=3, do_sample=False, use_cache=use_cache)
    assert torch.equal(model.generate(ids, **options), stock.generate(ids, **options))
    assert counts(model).calls == 0


def test_a_users_hook_sees_the_batch_and_nothing_else():
    stock, seen = tiny(), []
    model = deduplicated(stock)
    mlp = model.model.layers[1].mlp
    with mlp.register_forward_hook(lambda module, args, y: seen.append(y.shape)):
        assert_ordinary(stock, model, ragged(), "has the hook")
    model(**ragged())
    assert seen == [(4, 14, 64)] and counts(model).calls == 1


def test_a_users_module_may_depend_on_the_shape():
    class SteerLastToken(nn.Module):
        def forward(self, x):
            return torch.cat([x[:, :-1], x[:, -1:] + 1], 1)

    stock = tiny()
    stock.model.layers[0].mlp = nn.Sequential(stock.model.layers[0].mlp, SteerLastToken())
    assert_ordinary(stock, deduplicated(stock), ragged(), "SteerLastToken.forward")


def test_a_mixer_whose_forward_is_overwritten_after_the_check():
    stock = tiny("qwen3_5_text")
    mixer = stock.model.layers[0].linear_attn
    mixer.forward = mixer.forward
    model = deduplicated(stock)
    model(**ragged())
    mixer, counts(model).calls = model.model.layers[0].linear_attn, 0
    mixer.forward = mixer.forward.previous
    assert_ordinary(stock, model, ragged(), "takes its attention mask apart")


def test_a_kernel_from_the_hub_is_not_a_users_code():
    code = {"__name__": "activation_1a2b", "__file__": "/hub/build/torch-cuda/layers.py"}
    exec("def forward(self, x): return x * x.sigmoid()", code)
    stock = tiny()
    activation = (model := deduplicated(stock)).model.layers[0].mlp.act_fn
    activation.forward = code["forward"].__get__(activation)
    assert_same(step(model, ragged()), step(stock, ragged()))
    assert counts(model).calls == 1


@pytest.mark.parametrize("in_place", [False, True])
def test_a_block_that_is_compiled_after_the_check(in_place):
    stock = tiny()
    model = deduplicated(stock)
    model(**ragged())
    layers, counts(model).calls = model.model.layers, 0
    if in_place:
        layers[0].compile(backend="eager")
    else:
        layers[0] = torch.compile(layers[0], backend="eager")
    assert_ordinary(stock, model, ragged() | dict(use_cache=False), "is compiled")


def test_sequence_parallelisms_attention_function(monkeypatch):
    stock, plain = tiny(), ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", lambda *a, **k: plain(*a, **k))
    assert_ordinary(stock, deduplicated(stock), ragged(), "has been replaced")


def shifting(plain, self, x):
    return plain(self, x + 0.2 * nn.functional.pad(x, (0, 0, 1, -1)))


def numbering(plain, self, hidden_states, **options):
    far = torch.arange(hidden_states.shape[1])[:, None] > 10_000
    return plain(self, hidden_states * (1 + far), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("cls", "change", "reason"),
    [
        (modeling_llama.LlamaMLP, shifting, "gives other results"),
        (modeling_llama.LlamaAttention, numbering, "numbers the tokens"),
    ],
)
def test_the_check_finds_code_that_depends_on_the_order(monkeypatch, dtype, cls, change, reason):
    plain = cls.forward

    def forward(self, hidden_states, attention_mask=None, **options):
        masks = {} if attention_mask is None else dict(attention_mask=attention_mask)
        return change(plain, self, hidden_states, **options, **masks)

    monkeypatch.setattr(cls, "forward", forward)
    monkeypatch.setattr(contents, "_is_foreign", lambda function: False)
    stock = tiny(initializer_range=0.02).to(dtype)
    assert_ordinary(stock, deduplicated(stock), ragged(), reason)


def test_the_check_leaves_no_trace():
    stock = tiny(attention_dropout=0.1).train()
    model, steps = deduplicated(stock), []
    model.enable_input_require_grads()
    for _ in range(2):  # only the first one checks
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            steps.append((*step(model, ragged()), torch.rand(1)))
    assert all(map(torch.equal, *steps)) and counts(model).calls == 2
    assert all(module.training for module in model.modules())
    assert sum(len(module._forward_hooks) for module in model.modules()) == 1


def test_noise_on_the_embeddings_is_drawn_for_the_whole_batch():
    stock = tiny().train()
    stock.model.embed_tokens.neftune_noise_alpha = 5.0
    stock.model.embed_tokens.register_forward_hook(neftune_post_forward_hook)
    model, steps = deduplicated(stock), []
    for each in model, stock:
        torch.manual_seed(0)
        steps.append(step(each, batch_of("abcdefgh", "abc.....", "abcd....")))
    assert_same(*steps)
    assert counts(model).distinct == 15


def test_each_row_keeps_its_own_adapter():
    stock = with_lora(tiny(), task_type="CAUSAL_LM").eval()
    batch = ragged() | dict(adapter_names=["default", "__base__"] * 2)
    assert_ordinary(stock, deduplicated(stock), batch, "adapter_names")


def test_an_activated_lora_keeps_its_offsets():
    stock = with_lora(tiny(), task_type="CAUSAL_LM", alora_invocation_tokens=[ord("s")]).eval()
    assert_ordinary(stock, deduplicated(stock), ragged(), "alora_offsets")


def test_prompt_tuning_drops_only_the_padding():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    stock = peft.get_peft_model(tiny(), config).eval()
    model, batch = deduplicated(stock), batch_of("abcdefgh", "abc.....", "abcd....")
    assert_same(step(model, batch), step(stock, batch))
    assert counts(model).distinct == 15 + 3 * 2


def test_the_config_never_changes(tmp_path):
    model = tiny()
    blocks.install(model, Options(**ONLY_DEDUP))
    config, before = model.config, copy.deepcopy(vars(model.config))
    other = AutoModelForCausalLM.from_config(config).eval()
    expected, during = other(**ragged()).logits, []

    class Spy(torch.autograd.graph.saved_tensors_hooks):
        def __init__(self):
            super().__init__(lambda t: (during.append(dict(vars(config))), t)[1], lambda t: t)

    with Spy():
        model(**ragged())
    assert counts(model).calls == 1 and all(seen == before for seen in during)
    assert all(vars(module).get("config", config) is config for module in model.modules())
    assert torch.equal(other(**ragged()).logits, expected)
    model.save_pretrained(tmp_path)
    assert "safeq" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_deduplicate_and_unpatch_stops_it(duplicate):
    model = tiny_llama("nf4")
    report = safeq.patch(model)
    logits = partial(lambda each: each(**ragged()).logits)
    expected = logits(model)
    assert "Dedup computed 26 of 56 tokens (46%) in 1 call." in str(report)
    twin = duplicate(model)
    assert torch.equal(logits(twin), expected) and counts(twin).calls == counts(model).calls == 1
    safeq.unpatch(model)
    assert not any("forward" in vars(module) for module in model.modules())
