"""`safeq merge` writes what `safeq.merge` and `save_pretrained` do, bit for bit."""

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import safeq
from safeq.checkpoints import check_checkpoint, shards
from safeq.merging.math import Sum
from safeq.nn.merged import Merged
from safeq.weights import rounding
from tests.builders import TINY_SIZES, VOCABULARY, relative_error
from tests.checkpoints.saved import codes, dense_model, edit_json, rewrite, tiling
from tests.experts import models as experts
from tests.merging.tuned import bits, config_in, tensors_in, tuned

ADAPTER = "adapter_model.safetensors"
ENDS = ["embed_tokens", "lm_head"]
VISION = dict(
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    image_size=16,
    patch_size=8,
)
BART = dict(decoder_layers=1, encoder_ffn_dim=64, decoder_ffn_dim=64)
MODELS = {
    "llama": lambda: dense_model(num_hidden_layers=1),
    "tied": lambda: dense_model(num_hidden_layers=1, tie_word_embeddings=True),
    "biased": lambda: dense_model(num_hidden_layers=1, attention_bias=True, mlp_bias=True),
    "gemma": lambda: dense_model("gemma3_text", num_hidden_layers=1, head_dim=16),
    "gpt2": lambda: dense_model("gpt2", num_hidden_layers=1, bos_token_id=1, eos_token_id=2),
    "bert": lambda: dense_model("bert", "AutoModelForPreTraining", num_hidden_layers=1),
    "t5": lambda: dense_model("t5", "AutoModelForSeq2SeqLM", d_ff=64, d_kv=16),
    "bart": lambda: dense_model("bart", "AutoModelForSeq2SeqLM", TINY_SIZES | BART),
    "classifier": lambda: dense_model("bert", "AutoModelForSequenceClassification"),
    "vit": lambda: dense_model("vit", "AutoModelForImageClassification", VISION),
    "llava": lambda: dense_model(
        "llava",
        "AutoModelForImageTextToText",
        {},
        text_config=TINY_SIZES | {},
        vision_config=VISION | {},
    ),
    "qwen3_moe": lambda: experts.dense_model(num_hidden_layers=1),
    "mixtral": lambda: experts.dense_model("mixtral", num_hidden_layers=1),
    "gpt_oss": lambda: experts.dense_model("gpt_oss", num_hidden_layers=1),
}
ON_EXPERTS = dict(target_modules=["o_proj"], target_parameters=experts.STACKS)


def classifier(labels):
    cls = transformers.AutoModelForSequenceClassification
    return dict(task_type="SEQ_CLS", loading=dict(cls=cls, num_labels=labels))


CASES = {
    "patterns": (
        "llama",
        dict(
            rank_pattern={"q_proj": 2, r"0\.mlp\.up_proj": 6},
            alpha_pattern={"v_proj": 3},
            use_rslora=True,
        ),
    ),
    "dora": ("biased", dict(use_dora=True, bias="lora_only")),
    "biases": ("biased", dict(lora_bias=True, bias="all", target_modules=["q_proj", "up_proj"])),
    "copies": (
        "llama",
        dict(modules_to_save=[*ENDS, "norm", "down_proj"], target_modules=["q_proj"]),
    ),
    "untied copy": ("tied", dict(modules_to_save=["lm_head"])),
    "tied copies": ("tied", dict(modules_to_save=ENDS, ensure_weight_tying=True)),
    "embeddings": ("tied", dict(target_modules=ENDS, use_dora=True)),
    "tied embeddings": ("tied", dict(target_modules=ENDS, ensure_weight_tying=True)),
    "scaled embedding": ("gemma", dict(target_modules=["embed_tokens", "q_proj"])),
    "grown": ("tied", dict(tokens=VOCABULARY + 3)),
    "grown copies": ("llama", dict(tokens=VOCABULARY + 3, modules_to_save=ENDS)),
    "shrunk embeddings": ("llama", dict(tokens=VOCABULARY - 5, target_modules=ENDS)),
    "tokens": ("llama", dict(trainable_token_indices={"embed_tokens": [90, 3], "lm_head": [7]})),
    "new tokens": ("tied", dict(tokens=VOCABULARY + 8, trainable_token_indices=[129, 5])),
    "only new tokens": (
        "tied",
        dict(
            tokens=VOCABULARY + 2,
            trainable_token_indices=[129, 128],
            saving=dict(save_embedding_layers=False),
        ),
    ),
    "conv1d": ("gpt2", dict(use_dora=True)),
    "new head": ("llama", classifier(5)),
    "new head with a bias": ("bert", classifier(3) | dict(target_modules=["query"])),
    "another task's head": (
        "classifier",
        dict(
            task_type="TOKEN_CLS",
            target_modules=["query"],
            loading=dict(cls=transformers.AutoModelForTokenClassification),
        ),
    ),
    "bare model": ("llama", dict(loading=dict(cls=transformers.AutoModel))),
    "encoder-decoder": ("t5", dict(task_type="SEQ_2_SEQ_LM", dtype=torch.float16)),
    "grown buffer": ("bart", dict(tokens=VOCABULARY + 3, target_modules=["q_proj"])),
    "convolution": ("vit", dict(target_modules=r".*(projection|q_proj|query)")),
    "renamed": ("llava", dict(target_modules=["q_proj"], modules_to_save=["linear_1"])),
    "experts": ("qwen3_moe", ON_EXPERTS | dict(rank_pattern={"experts.down_proj": 2})),
    "router": (
        "mixtral",
        dict(target_modules=[], target_parameters=["gate.weight", "experts.down_proj"]),
    ),
    "transposed experts": ("gpt_oss", ON_EXPERTS),
}


def case(name, folder, **options):
    model, settings = CASES[name]
    return tuned(folder, MODELS[model](), **settings | options)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that these small weights have several chunks, and the result several shards."""
    monkeypatch.setattr(rounding, "_CPU_CHUNK", 3000)
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)


@pytest.mark.parametrize("name", CASES)
def test_on_a_quantized_base(name, tmp_path):
    job = case(name, tmp_path)
    assert job.assert_as_in_memory().kept == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    "name", ["dora", "biases", "embeddings", "conv1d", "renamed", "experts", "transposed experts"]
)
def test_on_a_dense_base(name, tmp_path):
    assert "dense as it is saved" in case(name, tmp_path, kind=None).assert_as_in_memory().base


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    ("name", "kind", "skip"),
    [
        ("dora", "nf4-double", []),
        ("conv1d", "fp4", []),
        ("patterns", "int8", ["k_proj"]),
        ("new head", "nf4", []),
        ("experts", "nf4-double", []),
        ("experts", "nf4", ["experts"]),
    ],
)
def test_a_dense_base_that_was_quantized_for_training(name, kind, skip, quantized, tmp_path):
    job = case(name, tmp_path, kind=kind, skip=skip or None, saved_quantized=False)
    outcome = job.assert_as_in_memory(trained_on=kind, skip=skip, quantized=quantized)
    assert outcome.base.endswith(f"to {kind}")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("dora", "nf4-double"),
        ("biases", "fp4-double"),
        ("patterns", "int8"),
        ("copies", "nf4_bf16store"),
        ("new tokens", "nf4"),
        ("conv1d", "nf4"),
        ("new head", "int8"),
        ("renamed", "nf4"),
        ("transposed experts", "nf4-double"),
    ],
)
def test_a_quantized_result(name, kind, tmp_path):
    job = case(name, tmp_path, kind=kind)
    assert job.assert_as_in_memory(quantized=True).kept == pytest.approx(1, abs=0.1)
    expected = {"needs-safeq-load"} if "experts" in name else set()
    assert codes(check_checkpoint(job.dst)) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("name", "kind"), [("copies", "int8"), ("dora", None)])
def test_another_dtype(name, kind, dtype, tmp_path):
    job = case(name, tmp_path, kind=kind)
    job.assert_as_in_memory(dtype=dtype)
    assert {tensor.dtype for tensor in tensors_in(job.dst).values()} == {dtype}


@pytest.mark.parametrize(
    "name", ["untied copy", "tied embeddings", "new tokens", "new head", "experts"]
)
def test_stock_loads_the_model_that_was_trained(name, tmp_path):
    job = case(name, tmp_path, dtype=torch.float32)
    job.merge()
    cls = getattr(transformers, config_in(job.dst)["architectures"][0])
    loaded, keys = cls.from_pretrained(job.dst, output_loading_info=True)
    assert not any(keys.values())
    assert relative_error(experts.logits(loaded), experts.logits(job.model.eval())) < 1e-5


def test_pickled_files_of_a_tied_base(tmp_path):
    job = case("grown", tmp_path, kind=None)
    tensors = tensors_in(job.base)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    torch.save(tensors, job.base / "pytorch_model.bin")
    torch.save(load_file(job.adapter / ADAPTER), job.adapter / "adapter_model.bin")
    for path in *job.base.glob("model*"), job.adapter / ADAPTER:
        path.unlink()
    job.assert_as_in_memory()
    assert "lm_head.weight" not in tensors_in(job.dst)


def test_a_head_that_differs_from_its_tied_embedding_is_kept(tmp_path):
    job = case("patterns", tmp_path)
    edit_json(job.base / "config.json", lambda config: config.update(tie_word_embeddings=True))
    job.assert_as_in_memory()


def test_an_adapter_that_transformers_saved_in_16_bits(tmp_path):
    job = case("patterns", tmp_path, kind=None)
    job.model = transformers.AutoModelForCausalLM.from_pretrained(job.base)
    settings = dict(target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    job.model.add_adapter(peft.LoraConfig(**settings), "named")
    job.adapter = tmp_path / "other"
    job.model.save_pretrained(job.adapter)
    job.assert_as_in_memory()


def test_a_base_that_was_saved_with_cpu_offload(tmp_path):
    job, flag = case("patterns", tmp_path), "llm_int8_enable_fp32_cpu_offload"
    edit_json(job.base / "config.json", lambda c: c["quantization_config"].update({flag: True}))
    job.assert_as_in_memory(quantized=True)


def test_a_copy_that_unpatched_peft_saved_in_4_bits(tmp_path):
    job, layer = case("patterns", tmp_path, target_modules=["q_proj"]), "model.layers.0.mlp.up_proj"
    packed = {k: t for k, t in tensors_in(job.base).items() if k.startswith(layer)}
    copy = {f"base_model.model.{key}": tensor for key, tensor in packed.items()}
    rewrite(job.adapter, lambda tensors: tensors.update(copy), ADAPTER)
    edit_json(job.adapter / "adapter_config.json", lambda c: c.update(modules_to_save=["up_proj"]))
    job.assert_as_in_memory()


def test_tiled_int8(tmp_path):
    job = case("patterns", tmp_path, kind="int8")
    rewrite(job.base, tiling("col_ampere", 3))
    assert "tiled-layout" in codes(job.assert_as_in_memory())


def test_an_adapter_under_names_that_transformers_has_changed_since(tmp_path):
    new, old = "model.language_model.", "language_model.model."
    pattern = {f"{new}layers.1.self_attn.q_proj": 40}
    job = case("renamed", tmp_path, target_modules=rf"{new}.*q_proj", alpha_pattern=pattern)

    def as_before(text):
        return text.replace(new, old).replace("model.multi_modal", "multi_modal")

    tensors = load_file(job.adapter / ADAPTER)
    save_file({as_before(key): t.clone() for key, t in tensors.items()}, job.adapter / ADAPTER)
    config = job.adapter / "adapter_config.json"
    config.write_text(as_before(config.read_text()))
    job.assert_as_in_memory()


@pytest.mark.parametrize("kind", [None, "nf4"])
def test_experts_and_their_adapter_as_transformers_4_saved_them(kind, tmp_path):
    """Each expert's three matrices were linear layers."""
    job = tuned(tmp_path, MODELS["mixtral"](), None, dtype=torch.float32, target_modules=["o_proj"])
    base, adapter = tensors_in(job.base), load_file(job.adapter / ADAPTER)
    expected = {}
    for key in [key for key in base if ".experts." in key]:
        weight, layer = base[key], f"base_model.model.{key.removesuffix('.weight')}"
        if kind:
            base[key], state = bnb.functional.quantize_4bit(weight, quant_type=kind)
            base |= {f"{key}.{end}": value for end, value in state.as_dict(packed=True).items()}
            weight = bnb.functional.dequantize_4bit(base[key], state)
        A, B = 0.1 * torch.randn(4, weight.shape[1]), 0.1 * torch.randn(len(weight), 4)
        adapter |= {f"{layer}.lora_A.weight": A, f"{layer}.lora_B.weight": B}
        expected[key] = weight + 2 * B @ A
    for path in job.base.glob("model*"):
        path.unlink()
    save_file(base, job.base / "model.safetensors")
    save_file({key: t.clone() for key, t in adapter.items()}, job.adapter / ADAPTER)
    if kind:
        settings = dict(quant_method="bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type=kind)
        edit_json(job.base / "config.json", lambda c: c.update(quantization_config=settings))
    config = job.adapter / "adapter_config.json"
    edit_json(config, lambda c: c.update(target_modules=["o_proj", "w1", "w2", "w3"]))
    job.merge()
    merged = tensors_in(job.dst)
    torch.testing.assert_close({key: merged[key] for key in expected}, expected)

    edit_json(config, lambda c: c.update(use_rslora=True))
    job.dst = tmp_path / "other"
    with pytest.raises(safeq.QuantStateError, match="use_rslora"):
        job.merge()


def test_the_number_of_threads_changes_no_bit():
    threads, results = torch.get_num_threads(), []
    shapes = [(rows, 256, rank) for rows in (1, 3, 7, 11, 64) for rank in (4, 300)]
    parts = [
        (torch.randn(n, k), Merged("a", torch.randn(r, k), torch.randn(n, r), 1.7, None, None))
        for n, k, r in shapes
    ]
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            sums = [Sum(base, (Sum(base).dora(step, base[:, 0]),)) for base, step in parts]
            results.append([bits(total.dense(torch.float32)) for total in sums])
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1] == results[2]
