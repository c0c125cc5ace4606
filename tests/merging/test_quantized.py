"""`safeq.merge(model, quantized=True)`, judged against the dense float32 merge."""

import copy
import gc
import json
import subprocess
import sys
import weakref

import accelerate
import bitsandbytes as bnb
import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import safeq
from safeq.merging import config
from safeq.merging.math import Sum
from tests.builders import (
    FORMATS,
    TINY_SIZES,
    Projection,
    exact_weight,
    load_llama,
    lora_model,
    quantization_config,
    quantized_layer,
    relative_error,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.layers.paths import inputs, projection, randomize

QUANTIZED = bnb.nn.Linear4bit, bnb.nn.Linear8bitLt


def share(result, before, exact):
    change = (exact - before).double()
    return ((result - before) * change).sum().item() / change.square().sum().item()


def assert_same_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("dora", [False, True])
def test_a_small_adapter_is_kept_in_the_bases_format(device, kind, dora):
    model = lora_model(kind, device, shape=(1024, 1024), lora=dict(use_dora=dora))
    layer = projection(model)
    before, form = exact_weight(layer.base_layer), safeq.QuantizedWeight.from_layer(layer).format
    size = 0.005 * before.norm() / layer.get_delta_weight("default").norm().detach()
    layer.lora_B["default"].weight.data *= size
    exact = safeq.merge(copy.deepcopy(model), dtype=torch.float32).proj.weight
    twin, random_state = copy.deepcopy(model), torch.get_rng_state()

    merged = safeq.merge(model, quantized=True).proj
    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(merged) in QUANTIZED and safeq.QuantizedWeight.from_layer(merged).format == form
    assert share(exact_weight(merged), before, exact) == pytest.approx(1, abs=0.04)
    assert relative_error(exact_weight(merged), exact) < 0.05
    safeq.patch(twin)
    assert_same_state(safeq.merge(twin, quantized=True).proj, merged.state_dict())
    assert safeq.patch(merged).findings == []


@pytest.mark.filterwarnings("ignore:Already following adapters")
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
@pytest.mark.parametrize("first", [["default"], ["default", "other"]])
def test_adapters_that_were_merged_in_place_count_once(device, kind, first):
    model = lora_model(kind, device, bias=True, dtype=torch.float32, lora=dict(lora_bias=True))
    model.add_adapter("other", peft.LoraConfig(target_modules=["proj"], use_dora=True))
    randomize(model, "other", 0.05)
    model.base_model.set_adapter(["default", "other"])
    safeq.patch(model)
    exact = safeq.merge(copy.deepcopy(model)).proj
    expected = safeq.merge(copy.deepcopy(model), quantized=True).proj
    torch.testing.assert_close(expected.bias, exact.bias)

    model.merge_adapter(first)
    merged = safeq.merge(model, quantized=True).proj
    assert torch.equal(exact_weight(merged), exact_weight(expected))
    torch.testing.assert_close(merged.bias, exact.bias)
    x = inputs(device, torch.float32)
    torch.testing.assert_close(merged(x), expected(x))  # it no longer computes with the original
    safeq.unpatch(merged)


def test_layers_that_share_a_weight_get_their_own(device):
    model = Projection(quantized_layer("nf4", device))
    model.other = quantized_layer("nf4", device)
    model.other.weight = model.proj.weight
    before = exact_weight(model.other)
    merged = safeq.merge(with_lora(model, target_modules=["proj"]), quantized=True)
    assert torch.equal(exact_weight(merged.other), before)
    assert not torch.equal(exact_weight(merged.proj), before)


def test_a_hook_on_the_layer_stays(device):
    model, x = lora_model("nf4", device), inputs(device)
    safeq.patch(model)
    plain = safeq.merge(copy.deepcopy(model), quantized=True)
    projection(model).register_forward_hook(lambda _, __, y: -y)
    assert torch.equal(safeq.merge(model, quantized=True, device=device)(x), -plain(x))


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
@pytest.mark.parametrize("patched", [False, True])
def test_each_old_weight_is_freed_before_the_next_is_merged(device, kind, patched, monkeypatch):
    model = with_lora(tiny_llama(kind, device, num_hidden_layers=1), target_modules="all-linear")
    if patched:
        safeq.patch(model)
    storages, alive, quantized = [], [], Sum.quantized

    def counting(total):
        alive.append(sum(storage() is not None for storage in storages))
        storages.append(weakref.ref(total.base.data.untyped_storage()))
        return quantized(total)

    monkeypatch.setattr(Sum, "quantized", counting)
    gc.disable()
    try:
        safeq.merge(model, quantized=True)
    finally:
        gc.enable()
    assert alive == [0] * 7


def fail_at(call, monkeypatch, owner, name, error):
    function, calls = getattr(owner, name), iter(range(1000))

    def failing(*args):
        if next(calls) == call:
            raise error
        return function(*args)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("kind", ["nf4_nested", "fp4", "nf4_bf16store", "int8"])
@pytest.mark.parametrize("state", ["stock", "patched", "merged in place"])
def test_a_merge_that_fails_changes_nothing(device, kind, state, monkeypatch):
    base, batch = tiny_llama(kind, device, attention_bias=True), token_batch(device)
    model = with_lora(base, target_modules=["q_proj", "o_proj"], lora_bias=True)
    if state != "stock":
        safeq.patch(model)
    unmerged = copy.deepcopy(model.state_dict())
    if state == "merged in place":
        model.merge_adapter()
    logits, tensors = model(**batch).logits, copy.deepcopy(model.state_dict())
    parts = [*model.modules(), *model.parameters()]
    for call, owner, name, error in [
        (2, Sum, "quantized", KeyboardInterrupt),
        (11, np, "save", OSError),
        (0, config, "leave_record", torch.OutOfMemoryError),
    ]:
        with monkeypatch.context() as patches, pytest.raises(error):
            fail_at(call, patches, owner, name, error)
            safeq.merge(model, quantized=True, dtype=torch.float32)
        assert [*map(id, model.modules()), *map(id, model.parameters())] == [*map(id, parts)]
        assert_same_state(model, tensors)
        assert torch.equal(model(**batch).logits, logits)
    if state == "merged in place":
        model.unmerge_adapter()
        assert_same_state(model, unmerged)


@pytest.mark.filterwarnings("ignore:.*lora_bias=True")
def test_what_a_quantized_result_cannot_hold_is_refused(device):
    with pytest.raises(RuntimeError, match=r"layers\.0\.self_attn\.q_proj.*lora_bias"):
        safeq.merge(with_lora(tiny_llama("nf4", device), lora_bias=True), quantized=True)
    with pytest.raises(ValueError, match="no quantized weights"):
        safeq.merge(with_lora(Projection(nn.Linear(4, 4)), target_modules=["proj"]), quantized=True)
    with pytest.raises(TypeError, match="True or False"):
        safeq.merge(lora_model("nf4", device), quantized="nf4")
    twice = Projection(quantized_layer("nf4", device))
    twice.again = twice.proj
    with pytest.raises(ValueError, match="without its adapter"):
        safeq.merge(with_lora(twice, target_modules=["proj"]), quantized=True)


def llama(**sizes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_SIZES | sizes))


def gpt2():
    sizes = dict(vocab_size=128, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


CAUSAL, CLASSIFIER = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
# The dense model, the class and format that load it, its skip list, and the adapter.
JOBS = {
    "plain": (llama, CAUSAL, "nf4_nested", None, dict(target_modules="all-linear")),
    "dora": (llama, CAUSAL, "int8", None, dict(target_modules="all-linear", use_dora=True)),
    "conv1d": (gpt2, CAUSAL, "fp4", None, dict(target_modules="all-linear", fan_in_fan_out=True)),
    "tied head, adapted": (
        lambda: llama(tie_word_embeddings=True), CAUSAL, "nf4", None,
        dict(target_modules=["v_proj", "lm_head", "embed_tokens"]),
    ),
    "tied head, not skipped": (
        lambda: llama(tie_word_embeddings=True), CAUSAL, "nf4", ["up_proj"],
        dict(target_modules=["v_proj", "up_proj"], trainable_token_indices=[3, 4]),
    ),
    "new head": (llama, CLASSIFIER, "nf4_bf16store", [], dict(task_type="SEQ_CLS")),
    "trained layers": (
        lambda: llama(attention_bias=True), CAUSAL, "fp4_nested", None,
        dict(lora_bias=True, modules_to_save=["layers.1.mlp.down_proj", "norm"]),
    ),
}  # fmt: skip

WITHOUT_SAFEQ = """
import json, pathlib, sys
sys.modules["safeq"] = None  # importing it fails
import torch, transformers

for folder, auto in json.loads(sys.argv[1]).items():
    model, info = getattr(transformers, auto).from_pretrained(
        folder, device_map={"": sys.argv[2]}, output_loading_info=True
    )
    assert not any(info.values()), (folder, info)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    with torch.no_grad():
        logits = model(torch.load(pathlib.Path(folder, "ids.pt"))).logits
    torch.save((logits, model.state_dict()), pathlib.Path(folder, "stock.pt"))
"""


def fine_tuned(job, loader, folder, device):
    make, auto, kind, skip, lora = JOBS[job]
    torch.manual_seed(0)
    make().save_pretrained(folder)
    config = quantization_config(kind, torch.float32)
    config.llm_int8_skip_modules = skip
    options = dict(quantization_config=config, dtype=torch.float32, device_map={"": device})
    if loader == "safeq":
        base = safeq.load(folder, model_class=getattr(transformers, auto), **options)
    else:
        safeq.patch(base := getattr(transformers, auto).from_pretrained(folder, **options))
    model = with_lora(base, **lora).eval()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not ("lora_A" in name or "lora_B" in name):
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_merged_models_load_in_stock_without_safeq(device, tmp_path):
    ids, expected = token_batch(device, shape=(32, 8))["input_ids"], {}
    for job in JOBS:
        for loader in "stock", "safeq":
            folder = tmp_path / f"{job}, {loader}"
            model = fine_tuned(job, loader, folder / "base", device)
            with torch.no_grad():
                with model.disable_adapter():
                    bare = model(ids).logits
                exact = model(ids).logits
                merged = safeq.merge(model, quantized=True)
                logits = merged(ids).logits
            assert share(logits, bare, exact) == pytest.approx(1, abs=0.2), folder.name
            assert not any(type(m).__module__.startswith("peft") for m in merged.modules())
            merged.save_pretrained(folder)
            torch.save(ids, folder / "ids.pt")
            expected[folder] = JOBS[job][1], logits, merged.state_dict()
            again = safeq.load(folder, model_class=type(merged), device_map={"": device})
            assert relative_error(again(ids).logits, logits) < 1e-5, folder.name

    jobs = json.dumps({str(folder): auto for folder, (auto, _, _) in expected.items()})
    subprocess.run([sys.executable, "-c", WITHOUT_SAFEQ, jobs, str(device)], check=True)
    for folder, (_, logits, state) in expected.items():
        found, tensors = torch.load(folder / "stock.pt", weights_only=True)
        torch.testing.assert_close(tensors, state, rtol=0, atol=0, equal_nan=True)
        # Stock rounds an int8 layer's activations.
        assert relative_error(found, logits) < (0.05 if "dora" in folder.name else 1e-5), (
            folder.name
        )


def test_blocks_that_are_offloaded_stay_dense(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    config = quantization_config("nf4", torch.float32)
    config.llm_int8_enable_fp32_cpu_offload = True
    names = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(names, "cpu") | {"model.layers.1": "disk"}
    options = dict(quantization_config=config, device_map=places, offload_folder=tmp_path / "disk")
    model = with_lora(safeq.load(tmp_path / "base", **options), layers_to_transform=[0])
    merged = safeq.merge(model, quantized=True)
    assert merged.model.layers[1].mlp.up_proj.weight.is_meta
    expected = merged(**token_batch()).logits
    merged.save_pretrained(tmp_path / "merged")
    again = load_llama(tmp_path / "merged")
    assert relative_error(again(**token_batch()).logits, expected) < 1e-5


def test_an_offloaded_quantized_layer_is_refused():
    model = lora_model("int8")
    safeq.patch(model)
    accelerate.cpu_offload(projection(model).base_layer, "cpu")
    with pytest.raises(RuntimeError, match=r"proj.*offloaded"):
        safeq.merge(model, quantized=True)


def test_the_result_trains_and_merges_again(device):
    model = peft.prepare_model_for_kbit_training(tiny_llama("nf4_nested", device))
    safeq.patch(model)
    merged = safeq.merge(with_lora(model), quantized=True)
    assert {p.dtype for p in merged.parameters()} == {torch.uint8, torch.bfloat16}
    second = with_lora(merged, target_modules=["up_proj"])
    (finding,) = safeq.check(second, token_batch(device)).findings
    assert finding.code == "merged-base"  # the first merge was never saved
    assert safeq.merge(second, quantized=True)(**token_batch(device)).loss.isfinite()
