"""A step must learn: its gradients are right, and its updates survive their dtype."""

import pytest
import torch
import transformers

import safeq
from safeq.fuse import cross_entropy
from safeq.private.transformers import CHECKPOINT_FUNCTION
from tests.builders import token_batch, with_lora
from tests.diagnosis.setups import checkpoint, findings, load, said, said_in_training

SHARED_KEYS = dict(
    num_hidden_layers=4,
    num_kv_shared_layers=2,
    layer_types=["sliding_attention", "full_attention"] * 2,
    vocab_size_per_layer_input=128,
    hidden_size_per_layer_input=16,
    head_dim=16,
    global_head_dim=16,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("base"), attention_dropout=0.1)


def checkpointing(model, **options):
    with said():  # later releases of transformers prefer another name
        model.gradient_checkpointing_enable(options)
    return model


@pytest.mark.skipif(not hasattr(transformers, "Gemma4TextConfig"), reason="no Gemma 4")
@pytest.mark.parametrize("reentrant", [False, True])
def test_shared_keys_under_checkpointing(reentrant, tmp_path):
    model = with_lora(
        load(checkpoint(tmp_path, "gemma4_text", **SHARED_KEYS)), target_modules=["v_proj"]
    )
    checkpointing(model, use_reentrant=reentrant)
    assert ["wrong-gradient" in text for text in said_in_training(model)] == [True] * reentrant
    assert set(findings(model)) == ({"wrong-gradient"} if reentrant else set())
    measured = [f for f in safeq.check(model, token_batch()).findings if "plain pass" in f.message]
    assert ["use_reentrant=False" in f.fix for f in measured] == [True] * reentrant


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reentrant", [False, True])
def test_sound_checkpointing_agrees_with_a_plain_pass(reentrant, dtype, base):
    model = with_lora(load(base, dtype=dtype), target_modules="all-linear", lora_dropout=0.3)
    block = checkpointing(model, use_reentrant=reentrant).base_model.model.model.layers[0]
    function, calls = vars(block)[CHECKPOINT_FUNCTION], []
    block.input_layernorm.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    assert not findings(model, token_batch())
    # The step and its recomputation, the observed pass, and one without checkpointing. Then,
    # without dropout, the step again and the plain pass.
    assert calls == [not reentrant, True, False, True, not reentrant, True, True]
    assert vars(block)[CHECKPOINT_FUNCTION] is function


def test_the_plain_pass_leaves_a_memory_budget_checkpointing(base):
    model, calls = checkpointing(with_lora(load(base)), use_reentrant=False), []
    report = safeq.patch(model, memory=1e-9)
    assert not findings(model, token_batch()) and "custom function" not in str(report)
    norm = model.base_model.model.model.layers[0].input_layernorm
    norm.register_forward_hook(lambda *_: calls.append(1))
    model.train()(**token_batch()).loss.backward()
    assert len(calls) == 2


def test_a_recomputation_that_draws_other_masks(base):
    model = with_lora(load(base), lora_dropout=0.3)
    checkpointing(model, use_reentrant=False, preserve_rng_state=False)
    assert not findings(model)
    assert "preserve_rng_state" in findings(model, token_batch())["wrong-gradient"].fix


@pytest.mark.parametrize("checkpoints", [False, True])
def test_an_option_that_changes_the_gradients(base, checkpoints, monkeypatch):
    model = with_lora(load(base), lora_dropout=0.3)
    model = checkpointing(model, use_reentrant=False) if checkpoints else model
    assert not findings(model, token_batch())
    monkeypatch.setattr(cross_entropy, "_subtract_labels", lambda probabilities, _: probabilities)
    assert "fuse=False" in findings(model, token_batch())["wrong-gradient"].fix


def test_a_plain_pass_that_does_not_fit(base):
    model, calls = checkpointing(with_lora(load(base)), use_reentrant=False), []

    def run_out(*_):
        calls.append(torch.is_grad_enabled())
        if sum(calls) == 2:
            raise torch.OutOfMemoryError

    model.base_model.model.model.norm.register_forward_hook(run_out)
    assert findings(model, token_batch())["gradients-not-compared"].severity == "warning"


@pytest.mark.parametrize(
    ("config", "stuck"),
    [({}, None), (dict(use_dora=True), "magnitude"), (dict(modules_to_save=["norm"]), ".norm.")],
)
def test_updates_that_bfloat16_rounds_away(config, stuck, tmp_path):
    model = with_lora(load(checkpoint(tmp_path, hidden_size=256), dtype=torch.bfloat16), **config)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for parameter in trainable.values():
        parameter.data = parameter.data.bfloat16()
    assert ["rounded-updates" in text for text in said_in_training(model)] == [True] * bool(stuck)
    if stuck:
        name = findings(model)["rounded-updates"].where
        assert stuck in name and torch.equal(trainable[name] + 2e-4, trainable[name])
        model.float()
    assert not findings(model)
