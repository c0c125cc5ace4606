"""Small versions of architectures that differ from Llama in how they use their layers."""

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers as hf

import safeq
from tests.builders import VOCABULARY, exact_weight, quantization_config, token_batch, with_lora
from tests.layers.paths import operations

TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def gpt2(batch):
    config = hf.GPT2Config(n_embd=64, n_layer=1, n_head=2, n_positions=32, **TOKENS)
    return hf.GPT2LMHeadModel, config, batch, dict(target_modules=["c_attn", "c_proj"])


def roberta(batch):
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2)
    batch["labels"] = batch["labels"][:, 0] % 2
    config = hf.RobertaConfig(**sizes, **TOKENS)
    return hf.RobertaForSequenceClassification, config, batch, dict(task_type="SEQ_CLS")


def t5(batch):
    sizes = dict(d_model=64, d_kv=32, d_ff=96, num_layers=1, num_heads=2)
    config = hf.T5Config(
        **sizes, **TOKENS, feed_forward_proj="gated-gelu", decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration, config, batch, dict(target_modules=["q", "v", "wo"])


def whisper(batch):
    sizes = dict(layers=1, attention_heads=2, ffn_dim=96)
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.WhisperConfig(
        d_model=64,
        num_mel_bins=8,
        max_source_positions=10,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **sizes,
        **TOKENS,
    )
    labels = batch["labels"]
    batch = dict(input_features=torch.randn(2, 8, 20).to(labels.device), labels=labels)
    return hf.WhisperForConditionalGeneration, config, batch, dict(target_modules=["q_proj"])


def dequantized(model):
    """`model` on dense layers that hold the oracle's weights."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)):
            dense = torch.nn.Linear(layer.in_features, layer.out_features)
            dense.weight.data, dense.bias = exact_weight(layer).float(), layer.bias
            model.set_submodule(name, dense)
    return model


def step(model, batch):
    output = model(**batch)
    trainable = [p for p in model.parameters() if p.requires_grad]
    return output.logits, *torch.autograd.grad(output.loss, trainable)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("architecture", [gpt2, roberta, t5, whisper])
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_training_and_merging(device, architecture, kind, tmp_path):
    cls, config, batch, lora = architecture(token_batch(device))
    cls(config).save_pretrained(tmp_path / "base")
    options = dict(dtype=torch.float32, device_map={"": device})
    quantization = quantization_config(kind, torch.float32)
    if architecture is roberta:  # peft trains the whole head, so it must not be quantized
        quantization.llm_int8_skip_modules = ["classifier"]

    def load():
        return cls.from_pretrained(tmp_path / "base", quantization_config=quantization, **options)

    # The reference is dense: stock int8 rounds its activations, and safeq does not.
    model = with_lora(load(), **lora).eval()
    reference = with_lora(dequantized(load()), **lora).eval()
    peft.set_peft_model_state_dict(reference, peft.get_peft_model_state_dict(model))
    expected = step(reference, batch)

    assert safeq.patch(model).findings == []
    with operations() as seen:
        torch.testing.assert_close(step(model, batch), expected)
    assert "fused" in seen and "base" in seen

    model.merge_and_unload().save_pretrained(tmp_path / "dense")
    dense, loading = cls.from_pretrained(tmp_path / "dense", output_loading_info=True, **options)
    assert not any(loading.values())
    torch.testing.assert_close(dense(**batch).logits, expected[0])
