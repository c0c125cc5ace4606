"""Float weights that are shared, trainable or new stay dense and work."""

import peft
import pytest
import torch
import transformers
from torch import nn

import safeq
from tests.builders import (
    TINY_SIZES,
    exact_weight,
    load_llama,
    quantization_config,
    quantized_layer,
    relative_error,
    tiny_llama,
    token_batch,
    with_lora,
)

every_kind = pytest.mark.parametrize("kind", ["nf4_nested", "fp4", "nf4_bf16store", "int8"])


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TINY_SIZES, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def skipping(kind, *names):
    """Options for `from_pretrained`, with a skip list in place of transformers' own."""
    config = quantization_config(kind, torch.float32)
    config.llm_int8_skip_modules = list(names)
    return dict(quantization_config=config, dtype=torch.float32)


def codes(report):
    return {finding.code for finding in report.findings if finding.severity != "warning"}


@every_kind
def test_a_tied_head_off_the_skip_list(kind, tied, device, tmp_path):
    options, batch = skipping(kind, "down_proj"), token_batch(device)
    model = load_llama(tied, device, **options)
    right = load_llama(tied, device, **skipping(kind, "down_proj", "lm_head"))
    assert codes(safeq.check(model)) == {"dense-layer"}
    assert not codes(safeq.patch(model)) and not codes(safeq.patch(right))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model(**batch).logits, right(**batch).logits)
    assert options["quantization_config"].llm_int8_skip_modules == ["down_proj"]

    model.save_pretrained(tmp_path)
    safeq.unpatch(right)
    assert torch.equal(load_llama(tmp_path, device)(**batch).logits, right(**batch).logits)

    adapted = with_lora(model, target_modules=["q_proj", "lm_head"]).to(device)
    assert safeq.check(adapted, batch).ok
    assert torch.equal(model.model.embed_tokens.weight, right.model.embed_tokens.weight)


@every_kind
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_new_classifier_trains_and_is_saved(kind, patch_first, tied, device, tmp_path):
    def load():
        classifier = transformers.LlamaForSequenceClassification
        return classifier.from_pretrained(tied, device_map=device, **skipping(kind, "down_proj"))

    model, batch = load(), token_batch(device) | dict(labels=torch.tensor([0, 1], device=device))
    if patch_first:
        safeq.patch(model)
    model = with_lora(model, task_type="SEQ_CLS")
    assert not codes(safeq.patch(model)) and safeq.check(model, batch).ok
    head = model.score.modules_to_save["default"].weight
    before = head.detach().clone()
    model(**batch).loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1).step()
    assert head.dtype == torch.float32 and not torch.equal(head, before)

    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(load(), tmp_path)
    safeq.patch(again)
    torch.testing.assert_close(again(**batch).logits, model(**batch).logits)


@every_kind
@pytest.mark.parametrize("why", ["trainable", "same parameter", "same memory"])
def test_bitsandbytes_own_float_parameter_stays_if_it_is_needed(kind, why, device):
    layer = quantized_layer(kind, quantize=False, dtype=torch.float32)
    model, floats = nn.ModuleList([layer, nn.Embedding(96, 128)]), layer.weight.data.clone()
    if why == "trainable":
        layer.weight.requires_grad_()
    else:
        model[1].weight = (
            layer.weight if why == "same parameter" else nn.Parameter(layer.weight.data)
        )
    parameter = layer.weight
    assert "dense float weights" in str(safeq.patch(model))
    model.to(device)  # this is when bitsandbytes would quantize
    assert layer.weight is parameter and torch.equal(parameter.cpu(), floats)
    y = layer(torch.eye(128, device=device))
    assert torch.equal(y.T.cpu(), floats) and y.requires_grad == (why == "trainable")
    with pytest.raises(safeq.QuantStateError, match="Nothing is damaged"):
        safeq.dequantize(layer)


@pytest.mark.parametrize("kind", ["nf4", "int8_warm"])
def test_floats_put_into_a_patched_layer_stay_and_are_never_overwritten(kind, device):
    layer, source = (quantized_layer(kind, device, seed=s, dtype=torch.float32) for s in (0, 7))
    safeq.patch(layer)
    layer.weight = parameter = nn.Parameter(torch.randn(96, 128, device=device))
    floats, x = parameter.detach().clone(), torch.eye(128, device=device)
    assert torch.equal(layer(x).T, floats) and list(layer.state_dict()) == ["weight"]
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x).T, floats)
    layer.load_state_dict(source.state_dict())
    assert torch.equal(parameter, floats)
    assert relative_error(layer(x).T, exact_weight(source)) < 1e-6


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_an_embedding_tied_to_quantized_data_is_refused(kind, device):
    model = tiny_llama(kind, device)
    model.model.embed_tokens.weight = model.model.layers[0].mlp.up_proj.weight
    with pytest.raises(safeq.QuantStateError, match=r"embed_tokens.*llm_int8_skip_modules"):
        safeq.patch(model)


def test_the_saved_skip_list_matches_no_quantized_layer(device, tmp_path):
    classifier = transformers.DistilBertForSequenceClassification
    config = classifier.config_class(vocab_size=128, dim=64, hidden_dim=64, n_layers=1, n_heads=2)
    classifier(config).save_pretrained(tmp_path / "dense")
    options = dict(num_labels=3, ignore_mismatched_sizes=True) | skipping("nf4", "lin1")
    model = classifier.from_pretrained(tmp_path / "dense", device_map=device, **options)
    model.classifier.weight = nn.Parameter(torch.randn(3, 64, device=device))
    safeq.patch(model)
    model.save_pretrained(tmp_path / "quantized")
    again = classifier.from_pretrained(tmp_path / "quantized", device_map=device)
    assert type(again.classifier) is nn.Linear
    assert torch.equal(exact_weight(again.pre_classifier), exact_weight(model.pre_classifier))


def test_a_lazy_module_is_left_alone(device):
    model = nn.Sequential(quantized_layer("nf4", device), nn.LazyLinear(2))
    assert not safeq.patch(model).findings and model[1].has_uninitialized_params()
