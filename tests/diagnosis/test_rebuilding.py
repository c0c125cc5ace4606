"""A saved adapter and the base that it names must give the model back."""

import copy

import peft
import pytest
import torch
import transformers

import safeq
from tests.builders import relative_error, token_batch, with_lora
from tests.diagnosis.setups import checkpoint, findings, load, said, said_in_training

CLASSIFIER = transformers.AutoModelForSequenceClassification
LABELLED = token_batch() | dict(labels=torch.tensor([0, 1]))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    return checkpoint(folder, "deberta-v2", transformers.AutoModel, pooler_hidden_size=64)


def classifier(encoder, stock=False, **config):
    model = load(encoder, CLASSIFIER, stock=stock, skip=["classifier", "pooler"])
    return with_lora(model, task_type="SEQ_CLS", target_modules=["query_proj"], **config)


@pytest.mark.parametrize("stock", [False, True])
def test_a_random_layer_that_is_neither_trained_nor_saved(stock, encoder):
    (finding,) = findings(classifier(encoder, stock)).values()
    assert finding.code == "random-layer" and "'pooler.dense' to modules_to_save" in finding.fix


def test_it_is_said_in_training_and_in_inference(encoder, tmp_path):
    (text,) = said_in_training(model := classifier(encoder), LABELLED)
    model.save_pretrained(tmp_path)
    with said() as texts:
        peft.PeftModel.from_pretrained(load(encoder, CLASSIFIER), tmp_path)
    assert all("pooler.dense is not in the checkpoint" in each for each in (text, texts[0]))


def test_the_remedy_rebuilds_the_model(encoder, tmp_path):
    model = classifier(encoder, modules_to_save=["pooler.dense"])
    assert not said_in_training(model, LABELLED) and not findings(model)
    model.eval().save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(load(encoder, CLASSIFIER), tmp_path)
    assert relative_error(again(**LABELLED).logits, model(**LABELLED).logits) < 1e-6


@pytest.mark.parametrize("tied", [False, True])
def test_a_parameter_that_was_replaced_is_not_taken_for_a_random_one(tied, tmp_path):
    model = load(checkpoint(tmp_path, tie_word_embeddings=tied))
    model.resize_token_embeddings(130, mean_resizing=False)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model = with_lora(model)
    assert not findings(model) and not findings(copy.deepcopy(model))


def test_a_parameter_that_is_trained_and_not_saved(tmp_path):
    model = with_lora(load(checkpoint(tmp_path, attention_bias=True)), bias="all")
    assert not findings(model)
    model.get_base_model().model.norm.weight.requires_grad_()
    assert findings(model)["unsaved-parameter"].where.endswith("model.norm.weight")


@pytest.mark.parametrize("how", ["quantized", "dense", "unloaded"])
def test_a_second_adapter_on_a_base_that_was_merged_in_memory(how, tmp_path):
    first = with_lora(load(checkpoint(tmp_path / "base")))
    first.merge_adapter()
    assert not findings(first)
    merged = first.unload() if how == "unloaded" else safeq.merge(first, quantized=how != "dense")
    second = with_lora(merged)
    (finding,) = [f for f in safeq.check(second).findings if f.code == "merged-base"]
    assert str(tmp_path / "base") in finding.message
    if how != "dense":
        assert "merged-base" in said_in_training(second)[0]
    second.peft_config["default"].base_model_name_or_path = str(tmp_path / "merged")
    assert "merged-base" not in {f.code for f in safeq.check(second).findings}


def test_a_merge_that_was_saved_and_loaded_is_a_base_like_any_other(tmp_path):
    first = with_lora(load(checkpoint(tmp_path / "base")))
    safeq.merge(first, quantized=True).save_pretrained(tmp_path / "merged")
    assert not findings(with_lora(safeq.load(tmp_path / "merged", device_map="cpu")))
