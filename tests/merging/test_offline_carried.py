"""`safeq merge` keeps all that it has no reason to change, and nothing that is unmerged."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.builders import VOCABULARY, relative_error
from tests.checkpoints.saved import contents, dense_model, edit_json, multimodal, put
from tests.experts.models import logits
from tests.merging.tuned import Tuned, bits, config_in, tensors_in, tuned

DRAFT = "mtp.layers.0.mlp.up_proj"
ROPE = dict(rope_type="linear", factor=4.0, rope_theta=1e4)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("tuned"), dense_model(num_hidden_layers=1))


@pytest.fixture
def job(original, tmp_path):
    shutil.copytree(original.folder, tmp_path, dirs_exist_ok=True)
    return Tuned(tmp_path, None)


def add_to_base(job, added):
    tensors = {key: tensor.clone() for key, tensor in (tensors_in(job.base) | added).items()}
    for path in job.base.glob("model*"):
        path.unlink()
    save_file(tensors, job.base / "model.safetensors")


def assert_is_the_trained_model(job, cls=transformers.AutoModelForCausalLM):
    merged = cls.from_pretrained(job.dst)
    assert relative_error(logits(merged), logits(job.model.eval())) < 1e-5


def test_files_are_kept_and_unmerged_weights_are_named(job):
    put(job.base, "modules.json", "1_Pooling/config.json", "2_Dense/config.json", ".gitattributes")
    save_file({"linear.weight": torch.ones(8, 64)}, job.base / "2_Dense/model.safetensors")
    torch.save({"weight": torch.ones(1, 64)}, job.base / "sparse_linear.pt")
    torch.save(range(3), job.base / "training_args.bin")
    kept, dense = contents(job.base), dense_model(num_hidden_layers=1)
    named = ["pytorch_model.bin", "consolidated.00.pth", "q8.gguf", "adapter_config.json"]
    put(job.base, *named, "onnx/config.json", "checkpoint-5/config.json")
    dense.save_pretrained(job.base / "dense", max_shard_size="30KB")
    torch.save({str(n): p for n, p in enumerate(dense.parameters())}, job.base / "renamed.pth")
    torch.save({"model": dense.state_dict()}, job.base / "nested.pt")
    job.adapter = job.adapter.rename(job.base / "tuned")

    left_out = {f.where for f in job.merge().findings if f.code == "left-out"}
    assert left_out == {
        *named,
        "onnx",
        "checkpoint-5",
        "dense",
        "renamed.pth",
        "nested.pt",
        "tuned",
    }
    written = contents(job.dst)
    for files in kept, written:
        for name in [name for name in files if name.startswith(("model", "config.json"))]:
            del files[name]
    assert written == kept


def test_modules_that_were_trained_with_the_adapter_replace_the_bases(job):
    put(job.base, "modules.json", "2_Dense/config.json", "2_Dense/pytorch_model.bin")
    put(job.adapter, "modules.json", "2_Dense/config.json", "2_Dense/model.safetensors")
    job.merge()
    assert contents(job.dst / "2_Dense") == contents(job.adapter / "2_Dense")
    assert config_in(job.dst, "modules.json") == {"from": "adapter"}


@pytest.mark.parametrize("quantized", [False, True])
def test_a_draft_head_is_kept(quantized, job):
    own = "model.layers.0.mlp.up_proj"
    packed = {k.replace(own, DRAFT): t for k, t in tensors_in(job.base).items() if own in k}
    dense = {"mtp.fc.weight": torch.randn(64, 128), "mtp.steps": torch.tensor(3)}
    add_to_base(job, packed | dense)
    assert [f for f in job.merge(quantized=quantized).findings if "mtp" in f.where] == []
    found = {key: t for key, t in tensors_in(job.dst).items() if key.startswith("mtp.")}
    if quantized:
        assert "mtp.fc" in config_in(job.dst)["quantization_config"]["llm_int8_skip_modules"]
    else:
        layer = transformers.AutoModelForCausalLM.from_pretrained(job.base, device_map="cpu")
        packed = {f"{DRAFT}.weight": layer.dequantize().get_submodule(own).weight.detach()}
    assert {k: bits(t) for k, t in found.items()} == {
        k: bits(t) for k, t in (packed | dense).items()
    }


def test_a_head_that_the_adapter_replaces_is_named(tmp_path):
    loading = dict(cls=transformers.AutoModelForSequenceClassification, num_labels=3)
    job = tuned(
        tmp_path, dense_model(num_hidden_layers=1), None, task_type="SEQ_CLS", loading=loading
    )
    add_to_base(job, {"mtp.fc.weight": torch.ones(2, 2)})
    job.model.config.id2label = dict(enumerate("abc"))
    job.model.config.save_pretrained(job.adapter)
    assert [f.where for f in job.merge().findings] == ["lm_head.weight"]
    assert {"mtp.fc.weight", "score.weight"} <= tensors_in(job.dst).keys()
    assert config_in(job.dst)["id2label"] == {"0": "a", "1": "b", "2": "c"}


def test_a_vision_tower_that_training_did_not_load_is_kept(tmp_path):
    loading = dict(cls=transformers.AutoModelForCausalLM)
    options = dict(saved_quantized=False, dtype=torch.float32, task_type="CAUSAL_LM")
    job = tuned(tmp_path, multimodal("qwen3_5"), "nf4", loading=loading, **options)
    job.model.config.attention_dropout = 0.25
    job.model.config.save_pretrained(job.adapter)
    job.merge(trained_on="nf4")
    before, after = tensors_in(job.base), tensors_in(job.dst)
    tower = [key for key in before if "visual" in key]
    assert tower and all(torch.equal(before[key], after[key]) for key in tower)
    assert config_in(job.dst)["text_config"]["attention_dropout"] == 0.25
    assert_is_the_trained_model(job, transformers.AutoModelForImageTextToText)


def test_the_config_beside_the_adapter_is_the_one_that_was_trained(tmp_path):
    dense, loading = dense_model(num_hidden_layers=1), dict(rope_parameters=ROPE)
    job = tuned(tmp_path, dense, dtype=torch.float32, loading=loading, tokens=VOCABULARY + 1)
    job.model.config.update(dict(use_cache=False, pad_token_id=VOCABULARY))
    job.model.config.save_pretrained(job.adapter)
    assert job.merge().settings == ["pad_token_id", "rope_parameters"]
    config = config_in(job.dst)
    assert config["use_cache"] and config["pad_token_id"] == VOCABULARY
    assert_is_the_trained_model(job)


def test_that_config_tells_how_training_loaded_a_dense_base(tmp_path):
    options = dict(saved_quantized=False, dtype=torch.float32, skip=["k_proj"])
    job = tuned(tmp_path, dense_model(num_hidden_layers=1), **options)
    job.model.config.save_pretrained(job.adapter)
    job.merge(trained_on="nf4-double")
    assert_is_the_trained_model(job)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_skip_list_in_the_names_of_transformers_4(quantized, tmp_path):
    skip = ["model.vision_tower", "model.language_model.layers.0.mlp"]
    job = tuned(tmp_path, multimodal(), skip=skip, target_modules=r".*language_model.*_proj")
    old = dict(
        llm_int8_skip_modules=["lm_head", "vision_tower", "language_model.model.layers.0.mlp"]
    )
    edit_json(job.base / "config.json", lambda config: config["quantization_config"].update(old))
    job.assert_as_in_memory(quantized=quantized)
    cls = transformers.AutoModelForImageTextToText
    assert logits(cls.from_pretrained(job.dst, device_map="cpu")).isfinite().all()
