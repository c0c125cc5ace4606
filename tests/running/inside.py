"""Tests that need `safeq run --graphs` around them. test_programs.py starts them in one process."""

import copy
import gc
import inspect
import json
import pickle
import shutil

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import safeq
from safeq import backends
from safeq.blocks import options_of
from safeq.cli.run import reports
from safeq.errors import CheckpointError
from safeq.nn import QuantizedLinear
from tests import builders
from tests.experts.models import STACKS, dense_model
from tests.experts.test_files import edit, without
from tests.integration.test_training import tokenizer
from tests.layers.paths import operations

BATCH = builders.token_batch()
STOCK = transformers.PreTrainedModel.from_pretrained.__wrapped__


def nf4(kind="nf4_nested"):
    return dict(quantization_config=builders.quantization_config(kind), dtype=torch.bfloat16)


def step():
    torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """dense/, moe/, their 4-bit copies packed_*/, and an adapter for each of those."""
    folder = tmp_path_factory.mktemp("saved")
    for name, model in ("dense", dense_model("llama")), ("moe", dense_model()):
        model.save_pretrained(folder / name)
        safeq.load(folder / name, **nf4()).save_pretrained(folder / f"packed_{name}")
        tokenizer().save_pretrained(folder / f"packed_{name}")
        base = safeq.load(folder / f"packed_{name}")
        lora = dict(target_modules=["q_proj"], task_type="CAUSAL_LM")
        builders.with_lora(base, **lora).save_pretrained(folder / f"adapter_{name}")
    return folder


@pytest.fixture(autouse=True)
def earlier_reports(saved, capsys):
    step()
    reports._printed.clear()  # or a report like an earlier test's would be left out
    capsys.readouterr()


def assert_as_by_load(model, expected):
    with backends.record() as kernels:
        logits = model(**BATCH).logits
    assert kernels and options_of(model).graphs
    assert torch.equal(logits, expected(**BATCH).logits)


@pytest.mark.parametrize("auto", [True, False])
@pytest.mark.parametrize("name", ["dense", "moe", "packed_dense", "packed_moe"])
def test_classes_load_as_by_load(saved, name, auto):
    options = {} if "packed" in name else nf4()
    expected = safeq.load(saved / name, **options)
    concrete = transformers.Qwen3MoeForCausalLM if "moe" in name else LlamaForCausalLM
    model = (AutoModelForCausalLM if auto else concrete).from_pretrained(saved / name, **options)
    assert_as_by_load(model, expected)
    assert len(list(safeq.experts.stacks(model))) == (4 if "moe" in name else 0)
    assert model.config.to_dict() == expected.config.to_dict()


@pytest.mark.parametrize("name", ["dense", "moe"])
@pytest.mark.parametrize("how", ["peft", "auto", "concrete", "pipeline"])
def test_an_adapters_folder_loads_its_base_and_itself(saved, name, how):
    base, folder = safeq.load(saved / f"packed_{name}"), str(saved / f"adapter_{name}")
    if how == "pipeline":
        model = transformers.pipeline("text-generation", folder, tokenizer=tokenizer()).model
    else:
        classes = dict(peft=peft.AutoPeftModelForCausalLM, auto=AutoModelForCausalLM)
        model = classes.get(how, type(base)).from_pretrained(folder)
    bare = base(**BATCH).logits
    expected = peft.PeftModel.from_pretrained(base, folder, autocast_adapter_dtype=how == "peft")
    assert not torch.equal(expected(**BATCH).logits, bare)
    assert_as_by_load(model, expected)


def test_an_adapter_beside_its_base(saved, tmp_path):
    for part in "packed_moe", "adapter_moe":
        shutil.copytree(saved / part, tmp_path, dirs_exist_ok=True)
    expected = AutoModelForCausalLM.from_pretrained(saved / "adapter_moe")
    assert_as_by_load(AutoModelForCausalLM.from_pretrained(tmp_path), expected)


def test_a_pipeline_generates(saved):
    pipeline = transformers.pipeline("text-generation", str(saved / "packed_dense"))
    with operations() as seen:
        pipeline("<s>", max_new_tokens=1)
    assert seen == ["base"] * 14


def test_a_new_head_and_the_other_arguments(saved):
    model, info = transformers.LlamaForSequenceClassification.from_pretrained(
        pretrained_model_name_or_path=saved,
        subfolder="packed_dense",
        num_labels=3,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert set(info["missing_keys"]) == {"score.weight"}
    assert type(model.score) is torch.nn.Linear and model.config._attn_implementation == "eager"
    with operations() as seen:
        assert model(BATCH["input_ids"]).logits.shape == (2, 3)
    assert len(seen) == 14


@pytest.mark.parametrize("cls", [AutoModelForCausalLM, LlamaForCausalLM])
def test_a_dense_model_loads_as_before(saved, cls, capsys):
    model = cls.from_pretrained(saved / "dense", quantization_config=None)
    assert not any(type(m).__module__.startswith(("safeq", "bitsand")) for m in model.modules())
    stock = STOCK(LlamaForCausalLM, saved / "dense")
    assert torch.equal(model(**BATCH).logits, stock(**BATCH).logits)
    step()
    assert "safeq" not in capsys.readouterr().err and not options_of(model).graphs


def test_a_quantization_config_that_transformers_ignores_quantizes_nothing(saved, tmp_path):
    shutil.copytree(saved / "dense", tmp_path, dirs_exist_ok=True)
    teacher = {"teacher": {"quantization_config": {"load_in_4bit": True}}}
    config = json.loads((tmp_path / "config.json").read_text()) | teacher
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = LlamaForCausalLM.from_pretrained(tmp_path)
    assert type(model.model.layers[0].mlp.up_proj) is torch.nn.Linear


def test_stocks_signature_and_errors_stay(tmp_path):
    assert "cache_dir" in inspect.signature(LlamaForCausalLM.from_pretrained).parameters
    for options in {}, nf4():
        with pytest.raises(OSError, match="no file named"):
            LlamaForCausalLM.from_pretrained(tmp_path, **options)


def test_what_load_refuses_and_stock_takes_is_patched(saved):
    with pytest.warns(UserWarning, match="experts stay dense.* experts have no int8 format"):
        model = AutoModelForCausalLM.from_pretrained(saved / "moe", **nf4("int8"))
    with backends.record() as kernels:
        assert model(**BATCH).loss.isfinite()
    assert kernels and options_of(model).graphs


def test_stock_never_gets_to_reinitialize_packed_experts(saved):
    options = dict(experts_implementation="eager", ignore_mismatched_sizes=True)
    with pytest.raises(ValueError, match="experts_implementation"):
        transformers.Qwen3MoeForCausalLM.from_pretrained(saved / "packed_moe", **options)


def test_a_quantized_checkpoint_keeps_its_own_format(saved):
    with pytest.warns(UserWarning, match="checkpoint's own quantization"):
        model = AutoModelForCausalLM.from_pretrained(saved / "packed_moe", **nf4("fp4"))
    assert_as_by_load(model, safeq.load(saved / "packed_moe"))


def test_damage_is_not_handed_to_stock(saved, tmp_path):
    shutil.copytree(saved / "packed_dense", tmp_path, dirs_exist_ok=True)
    tensors = load_file(saved / "packed_dense" / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight.absmax"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(safeq.QuantStateError, match="up_proj"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_missing_weight_is_refused_as_by_load(saved, tmp_path):
    shutil.copytree(saved / "dense", tmp_path, dirs_exist_ok=True)
    edit(tmp_path, without(r"layers\.0\.input_layernorm"))
    with pytest.raises(CheckpointError, match=r"lacks model\.layers\.0\.input_layernorm"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **nf4())


def test_the_flags_are_the_defaults_of_loads_options(saved):
    assert options_of(safeq.load(saved / "packed_dense", matmul="int8")).graphs
    assert not options_of(safeq.load(saved / "packed_dense", graphs=False)).graphs


def test_the_flags_outlast_peft_checkpointing_and_the_programs_own_patch(saved, capsys):
    base = AutoModelForCausalLM.from_pretrained(saved / "moe", **nf4())
    base(**BATCH)  # an evaluation before the adapter exists
    base = peft.prepare_model_for_kbit_training(base)
    model = builders.with_lora(base, target_modules=["q_proj"], target_parameters=STACKS)
    assert any("training" in note for note in safeq.patch(model).notes)
    model.train()(**BATCH).loss.backward()
    assert "safeq" not in capsys.readouterr().err
    for _ in range(2):
        step()
        safeq.patch(model)
    printed = capsys.readouterr().err
    assert printed.count("safeq run: ") == 1 and f"safeq run: {saved / 'moe'}\n" in printed
    assert (
        "2 layers: safeq runs the weight with its adapter fused" in printed
        and " in training" in printed
    )
    safeq.patch(model, graphs=False)
    assert not options_of(model).graphs


def test_a_second_patch_keeps_the_firsts_repairs(capsys):
    model = builders.Projection(builders.quantized_layer(quantize=False))
    safeq.patch(model)
    safeq.patch(model)
    step()
    assert capsys.readouterr().err.count("Repaired [never-quantized] in proj") == 1


def test_a_freed_model_is_reported_with_its_adapter_and_only_once(saved, capsys):
    for _ in range(2):
        peft.AutoPeftModelForCausalLM.from_pretrained(saved / "adapter_dense")
    gc.collect()
    step()
    printed = capsys.readouterr().err
    assert (
        printed.count("2 layers: safeq runs the weight with its adapter fused") == 1
        and "no longer exists" in printed
    )


def test_copies_and_pickles_hold_nothing_of_the_run(saved):
    model = AutoModelForCausalLM.from_pretrained(saved / "packed_dense")
    assert b"safeq.cli" not in pickle.dumps(model)
    assert_as_by_load(copy.deepcopy(model), model)


@pytest.mark.parametrize("how", ["from_pretrained", "from_single_file"])
def test_diffusers_models_are_patched(tmp_path, monkeypatch, how):
    quantizer = diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)  # it wants a GPU
    monkeypatch.setattr(quantizer, "update_device_map", lambda *_: {"": "cpu"})
    flux = diffusers.FluxTransformer2DModel
    sizes = dict(in_channels=4, joint_attention_dim=32, pooled_projection_dim=32)
    heads = dict(attention_head_dim=16, num_attention_heads=4, axes_dims_rope=[4, 4, 8])
    flux(num_layers=1, num_single_layers=1, **sizes, **heads).save_pretrained(tmp_path)
    assert type(flux.from_pretrained(tmp_path).x_embedder) is torch.nn.Linear
    options = dict(quantization_config=diffusers.BitsAndBytesConfig(load_in_4bit=True))
    model = flux.from_pretrained(tmp_path, **options)
    if how == "from_single_file":
        model.save_pretrained(tmp_path / "packed")
        (file,) = tmp_path.glob("packed/*.safetensors")
        entry = diffusers.loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES[flux.__name__]
        monkeypatch.setitem(entry, "checkpoint_mapping_fn", lambda checkpoint, **_: checkpoint)
        model = flux.from_single_file(str(file), config=str(tmp_path), **options)
    layer = model.transformer_blocks[0].attn.to_q
    with backends.record() as kernels:
        layer(torch.ones(1, 64))
    assert isinstance(layer, QuantizedLinear) and kernels


def test_a_config_from_before_quant_method(saved, tmp_path):
    shutil.copytree(saved / "packed_dense", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]["quant_method"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = safeq.load(saved / "packed_dense")
    assert_as_by_load(LlamaForCausalLM.from_pretrained(tmp_path), expected)
