"""Generation with a cache that also holds recurrent state, which each step overwrites."""

import pytest
import torch
import transformers

from safeq.graphs import recurrent
from safeq.graphs.decode_step import StepGraph
from tests.graphs.models import (
    FAMILIES,
    assert_eager,
    assert_replayed,
    assert_same_text,
    generation_of,
    prompt,
)
from tests.graphs.test_generation import cache_of, evaluating

pytestmark = pytest.mark.gpu

DELTA_NET = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
MAMBA = dict(mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=16)
HYBRIDS = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | dict(mlp_only_layers=[0, 1]),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "granitemoehybrid": MAMBA
    | dict(layer_types=["mamba", "attention"], num_local_experts=0, shared_intermediate_size=64),
    "nemotron_h": dict(
        num_hidden_layers=3,
        layers_block_type=["mamba", "mlp", "attention"],
        mamba_num_heads=4,
        mamba_head_dim=16,
        ssm_state_size=8,
        n_groups=1,
        chunk_size=16,
    ),
    "falcon_h1": MAMBA | dict(num_hidden_layers=1, mamba_d_ssm=64),
}


@pytest.fixture
def hybrid(device, monkeypatch):
    def build(family="qwen3_5_text"):
        if family not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this version of transformers has no {family}")
        monkeypatch.setitem(FAMILIES, family, HYBRIDS[family])
        return evaluating(device, family, lora=dict(target_modules=["q_proj"]))

    return build


def assert_same_state(*outputs):
    ours, theirs = (recurrent.tensors_of(cache_of(output)) for output in outputs)
    assert ours
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", HYBRIDS)
def test_greedy_with_left_padding_across_a_bucket(device, hybrid, family):
    models = hybrid(family)
    first = assert_same_text(*models, prompt(device, (3, 62)), max_new_tokens=5)
    second = assert_same_text(*models, prompt(device, (6, 4), seed=1), max_new_tokens=4)
    assert_same_state(*first)
    assert_same_state(*second)
    assert_replayed(generation_of(models[1]), replayed=7, captured=2)


@pytest.mark.parametrize("is_small", [True, False])
def test_a_step_is_launched_ahead_only_if_its_state_is_quick_to_copy(
    device, hybrid, monkeypatch, is_small
):
    if not is_small:
        monkeypatch.setattr(recurrent, "_MOST_SAVED", 0)
    models, loads, load = hybrid(), [], StepGraph.load
    monkeypatch.setattr(StepGraph, "load", lambda *args: (loads.append(1), load(*args)))
    assert_same_text(*models, prompt(device))
    assert len(loads) == 1 + (1 if is_small else 5)  # the first is the capture's


def test_a_wrong_guess_is_taken_back(device, hybrid):
    models = hybrid()
    for model in models:
        inner = model.base_model.model

        def skipping(*args, prepare=inner.prepare_inputs_for_generation, **kwargs):
            inputs = prepare(*args, **kwargs)
            return inputs | {"position_ids": inputs["position_ids"] * 2}

        inner.prepare_inputs_for_generation = skipping
    assert_same_state(*assert_same_text(*models, prompt(device)))
    assert_replayed(generation_of(model), replayed=5)


def test_a_text_that_ends_early_leaves_the_state_of_its_last_step(device, hybrid):
    models, inputs = hybrid(), prompt(device, (7,))
    end = models[0].generate(**inputs, max_new_tokens=4)[0, -1].item()
    outputs = assert_same_text(*models, inputs, max_new_tokens=30, eos_token_id=end)
    assert_same_state(*outputs)
    texts = [
        model.generate(output.sequences, past_key_values=cache_of(output), max_new_tokens=3)
        for model, output in zip(reversed(models), outputs, strict=True)
    ]
    assert torch.equal(*texts)
    assert generation_of(models[1]).replayed > 2 and not generation_of(models[1]).eager


def test_a_state_that_is_replaced_runs_eagerly_from_where_it_was(device, hybrid, monkeypatch):
    def replacing(layer, states, state_idx=0, **_):
        layer.recurrent_states[state_idx] = states.clone()
        return states

    monkeypatch.setattr(recurrent.LinearAttentionLayer, "update_recurrent_state", replacing)
    models = hybrid()
    assert_same_state(*assert_same_text(*models, prompt(device)))
    assert_eager(generation_of(models[1]), "replaces its recurrent state")
