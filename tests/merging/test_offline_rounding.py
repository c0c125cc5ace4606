"""A weak fine-tune survives `safeq merge`, on exactly the base that training had."""

import peft
import pytest
import torch
import transformers

import safeq
from safeq.errors import CheckpointError
from tests.builders import quantization_config
from tests.checkpoints.saved import codes, dense_model
from tests.experts import models as experts
from tests.merging.tuned import Tuned, config_in, tensors_in

ENDS = ["embed_tokens", "lm_head"]
STOCK = transformers.AutoModelForCausalLM.from_pretrained


def job_on(folder, dense, load, size=0.02, **lora):
    """`dense` as the base, which `load` reads, with an adapter whose values are of that size."""
    dense.save_pretrained(folder / "base")
    lora = dict(r=4, lora_alpha=8, target_modules=["q_proj"]) | lora
    model = peft.get_peft_model(load(folder / "base", device_map="cpu"), peft.LoraConfig(**lora))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name or "modules_to_save" in name:
            parameter.data = parameter.data.float() + size * torch.randn(parameter.shape)
    model.save_pretrained(folder / "adapter")
    return Tuned(folder, model)


def llama(**settings):
    return dense_model(num_hidden_layers=1, **settings)


def moe():
    return experts.dense_model(num_hidden_layers=1)


WEAK = {
    "linear": (llama, 3e-5, dict(target_modules=["up_proj", "gate_proj", "lm_head"])),
    "embedding": (llama, 2e-6, dict(target_modules=["embed_tokens"])),
    "copies": (llama, 1e-5, dict(modules_to_save=ENDS)),
    "experts": (moe, 3e-5, dict(target_modules=[], target_parameters=experts.STACKS)),
}


@pytest.mark.parametrize("name", WEAK)
def test_an_adapter_below_the_last_bit_survives_alike_in_memory_and_on_disk(name, tmp_path):
    build, size, lora = WEAK[name]
    job = job_on(tmp_path, build().bfloat16(), STOCK, size, **lora)
    exact = peft.PeftModel.from_pretrained(STOCK(job.base, dtype=torch.float32), job.adapter)
    job.assert_as_in_memory()
    base, exact, merged = (
        torch.cat([parameter.detach().flatten().double() for parameter in model.parameters()])
        for model in (STOCK(job.base), exact.merge_and_unload(), STOCK(job.dst))
    )
    change = exact - base
    assert (exact.bfloat16() - base) @ change < 0.6 * change @ change
    assert (merged - base) @ change / (change @ change) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("size", "options", "advice"),
    [
        (1e-5, dict(trained_on="nf4-double", quantized=True), "without --quantized"),
        (1e-6, {}, "--dtype float32"),
        (1e-6, dict(dtype=torch.float32), None),
        (0.02, dict(trained_on="nf4-double", quantized=True), None),
    ],
)
def test_noise_that_swamps_the_adapter_is_named(size, options, advice, tmp_path):
    job = job_on(tmp_path, llama().bfloat16(), STOCK, size, target_modules="all-linear")
    outcome = job.merge(**options)
    assert (outcome.noise > 1) == bool(advice) == ("noisy-merge" in codes(outcome))
    assert "rounding noise" in str(outcome) and (advice or "") in str(outcome)


@pytest.mark.parametrize(
    ("files", "asked", "quantized"),
    [
        (torch.float16, None, False),
        (torch.float32, None, True),
        (torch.bfloat16, torch.float16, True),
        (torch.float32, torch.float32, False),
    ],
    ids=str,
)
def test_the_base_is_cast_as_safeq_load_cast_it(files, asked, quantized, tmp_path):
    job = job_on(tmp_path, llama().to(files), lambda *a, **k: safeq.load(*a, dtype=asked, **k))
    job.assert_as_in_memory("nf4-double", trained_in=asked, quantized=quantized)
    dtype = asked or torch.bfloat16
    assert tensors_in(job.dst)["model.norm.weight"].dtype == dtype
    if quantized:
        assert config_in(job.dst)["quantization_config"]["bnb_4bit_compute_dtype"] == str(dtype)[6:]


@pytest.mark.parametrize(
    ("build", "skip", "asked"),
    [
        (llama, ["k_proj"], None),
        (llama, [], torch.bfloat16),
        (lambda: llama(tie_word_embeddings=True), ["k_proj"], None),
        (moe, None, None),
    ],
    ids=["head", "empty list", "tied head", "experts"],
)
def test_the_base_is_quantized_as_stock_quantized_it(build, skip, asked, tmp_path):
    config = quantization_config("nf4_nested", asked or torch.float16)
    config.llm_int8_skip_modules = skip
    options = dict(quantization_config=config, dtype=asked or "auto")
    job = job_on(tmp_path, build().half(), lambda *a, **k: STOCK(*a, **options, **k))
    entries = [] if skip is None else skip or [""]
    job.assert_as_in_memory("nf4-double", entries, trained_in=asked, stock=True)


def test_stock_is_followed_where_it_erased_an_earlier_merge(tmp_path):
    first = job_on(tmp_path / "first", llama().bfloat16(), safeq.load, 0.002)
    config = quantization_config("nf4_nested", torch.bfloat16)
    earlier = safeq.merge(first.model)
    job = job_on(tmp_path, earlier, lambda *a, **k: STOCK(*a, quantization_config=config, **k))
    job.assert_as_in_memory("nf4-double", stock=True)


@pytest.mark.parametrize("option", [dict(stock=True), dict(trained_in=torch.float16)])
def test_details_of_the_training_need_its_format(option, tmp_path):
    job = job_on(tmp_path, llama(), STOCK)
    with pytest.raises(CheckpointError, match="needs --trained-on"):
        job.merge(**option)
    assert not job.dst.exists()
