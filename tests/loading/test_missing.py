"""A checkpoint may lack a new head, and nothing else."""

import re

import pytest
import torch
import transformers as hf

from safeq.errors import CheckpointError
from tests.experts.models import dense_model, load, logits, packed_names
from tests.experts.test_files import edit, without
from tests.loading.test_classes import ENCODER


@pytest.mark.parametrize(
    ("kind", "name", "packed"),
    [
        ("llama", "model.layers.0.mlp.down_proj.weight", False),
        ("llama", "model.layers.0.mlp.down_proj.weight", True),
        ("llama", "model.layers.1.input_layernorm.weight", False),
        ("llama", "model.embed_tokens.weight", False),
        ("llama", "lm_head.weight", False),  # the saved class had one, so it is not new
        ("qwen2", "model.layers.0.self_attn.q_proj.bias", False),
        ("qwen3_moe", "model.layers.1.mlp.experts.down_proj", False),
    ],
)
def test_a_missing_weight_is_refused_by_name(kind, name, packed, tmp_path):
    dense_model(kind).save_pretrained(tmp_path / "dense", save_original_format=False)
    folder = tmp_path / ("packed" if packed else "dense")
    if packed:
        load(tmp_path / "dense").save_pretrained(folder)
    edit(folder, without(re.escape(name)))
    with pytest.raises(CheckpointError, match=f"lacks {name}, which"):
        load(folder)


def test_a_new_head_does_not_excuse_the_body(tmp_path):
    dense_model("llama").save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"lacks model\.layers\.2\..* and 6 more"):
        load(tmp_path, model_class=hf.AutoModelForSequenceClassification, num_hidden_layers=3)


@pytest.mark.parametrize("kept", ["model.embed_tokens.weight", "lm_head.weight"])
def test_either_name_of_a_tied_weight_is_enough(kept, tmp_path):
    dense_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    expected = logits(load(tmp_path))
    edit(tmp_path, lambda saved: saved.update({kept: saved.pop("model.embed_tokens.weight")}))
    assert torch.equal(logits(load(tmp_path)), expected)
    edit(tmp_path, without(kept))
    with pytest.raises(CheckpointError, match="embed_tokens"):
        load(tmp_path)


def test_a_pooler_is_part_of_a_new_head_and_not_of_a_saved_one(tmp_path):
    hf.BertForMaskedLM(hf.BertConfig(vocab_size=128, **ENCODER)).save_pretrained(tmp_path / "mlm")
    classifier = dict(model_class=hf.AutoModelForSequenceClassification)
    model = load(tmp_path / "mlm", **classifier)
    assert packed_names(model) and type(model.bert.pooler.dense) is torch.nn.Linear
    assert load(tmp_path / "mlm", model_class=hf.AutoModel).pooler is not None

    model.save_pretrained(tmp_path / "tuned")
    edit(tmp_path / "tuned", without("pooler"))
    with pytest.raises(CheckpointError, match=r"bert\.pooler\.dense\.weight"):
        load(tmp_path / "tuned", **classifier)
