"""Blocks with more differentiable inputs and outputs than their hidden states."""

import pytest
import torch
import transformers

from safeq.blocks import install
from safeq.options import Options
from tests.builders import relative_error
from tests.graphs.models import (
    ROUNDING,
    assert_replayed,
    assert_same_step,
    blocks,
    gradients,
    padded_batch,
    pair,
    training_of,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("checkpointing", [True, False])
def test_gemma_4(device, repeatable, checkpointing):
    lora = dict(lora_dropout=0.2)
    models = pair(device, "gemma4_text", lora=lora, checkpointing=checkpointing)
    assert_same_step(*models, padded_batch(device, (56, 30)), tolerance=0)
    for model in models:  # padding would change dropout's masks, and two passes share the buffers
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        model.zero_grad()
        batches = padded_batch(device, (40, 23)), padded_batch(device, (11, 17), left=True)
        sum(model(**batch).loss for batch in batches).backward()
    assert relative_error(*map(gradients, models)) <= ROUNDING
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert any("per_layer_model_projection" in name for name in found)
    assert all(gradient.any() for gradient in found.values())
    assert_replayed(training_of(model), replayed=12, captured=8)


def test_keys_and_values_pass_between_replayed_and_eager_blocks(device):
    models = pair(device, "gemma4_text")
    for index in (0, 3):  # of the two pairs that share, one giver and one taker
        blocks(models[1])[index].mlp.register_forward_hook(lambda *_: None)
    assert_same_step(*models, padded_batch(device, (20, 9)))
    counts = training_of(models[1])
    assert (counts.replayed, counts.eager.total()) == (2, 2)


def test_a_decoder_gives_its_encoder_a_gradient(device):
    sizes = dict(n_embd=64, n_head=4, n_layer=1, vocab_size=128, add_cross_attention=True)
    config = transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **sizes)
    model, found = transformers.GPT2LMHeadModel(config).to(device).train(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    encoded = torch.randn(2, 7, 64, device=device, requires_grad=True)
    for _ in range(2):
        loss = model(**padded_batch(device, (20, 9)), encoder_hidden_states=encoded).loss
        found += torch.autograd.grad(loss, encoded)
        install(model, Options(graphs=True))
    assert relative_error(*found) <= ROUNDING
    assert_replayed(training_of(model), replayed=1)
