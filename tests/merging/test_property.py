"""A merge is all or nothing, and what it returns survives saving and a stock `from_pretrained`."""

import copy
import functools
import warnings

import accelerate
import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers as hf
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import safeq
import safeq.merging.config
from tests.builders import (
    VOCABULARY,
    Projection,
    load_llama,
    quantization_config,
    quantized_layer,
    relative_error,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.integration.test_device_map import place

TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
SIZES = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
DECODER = SIZES | dict(num_key_value_heads=2, head_dim=16)
CAUSAL, SEQ2SEQ = hf.AutoModelForCausalLM, hf.AutoModelForSeq2SeqLM
BART = dict(layers=1, attention_heads=2, ffn_dim=64)
BART = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in BART.items()}
T5 = dict(d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
# The auto class, the config, and the names of a projection, the embedding and the head.
ARCHITECTURES = {
    "llama": (CAUSAL, DECODER, "q_proj", "embed_tokens", "lm_head"),
    "qwen2": (
        CAUSAL,
        DECODER | dict(tie_word_embeddings=True),
        "q_proj",
        "embed_tokens",
        "lm_head",
    ),
    "gemma3_text": (CAUSAL, DECODER, "up_proj", "embed_tokens", "lm_head"),
    "qwen3_moe": (CAUSAL, DECODER | EXPERTS, "q_proj", "embed_tokens", "lm_head"),
    "gpt2": (
        CAUSAL,
        dict(n_embd=32, n_layer=1, n_head=2, n_positions=16),
        "c_attn",
        "wte",
        "lm_head",
    ),
    "bert": (hf.AutoModelForMaskedLM, SIZES, "query", "word_embeddings", "decoder"),
    "t5": (SEQ2SEQ, T5, "q", "embed_tokens", "lm_head"),
    "bart": (SEQ2SEQ, BART | dict(d_model=32, scale_embedding=True), "fc1", "shared", "lm_head"),
}
OPTIONS = {
    "plain": {},
    "dora": dict(use_dora=True),
    "rslora": dict(use_rslora=True),
    "lora_bias": dict(lora_bias=True),
    "biases": dict(bias="all"),
}
EXTRAS = ["none", "head", "embedding", "both", "saved head", "saved embedding", "tokens", "all"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(name):
        cls, sizes, *_ = ARCHITECTURES[name]
        torch.manual_seed(0)
        model = cls.from_config(hf.AutoConfig.for_model(name, **TOKENS, **sizes))
        train(model)  # no bias or padding row stays zero
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder

    return saved


def lora_config(name, option, extra):
    projection, embedding, head = ARCHITECTURES[name][2:]
    more = {"head": [head], "embedding": [embedding], "both": [embedding, head]}.get(extra, [])
    config = dict(r=2, target_modules=[projection, *more]) | OPTIONS[option]
    if extra == "all":
        config["target_modules"] = "all-linear"
    elif extra.startswith("saved"):
        config["modules_to_save"] = [head if extra == "saved head" else embedding]
    elif extra == "tokens":
        config["trainable_token_indices"] = list(range(3, 60))
    return peft.LoraConfig(**config)


def not_offered(name, option, extra):
    """What peft says of a combination that it does not offer."""
    if option == "lora_bias" and extra in ("embedding", "both"):
        return "lora_bias=True is not supported for Embedding"
    if option in ("dora", "lora_bias") and (name, extra) == ("qwen3_moe", "all"):
        return "ParamWrapper does not work with"
    return None


def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    return model.eval()


@torch.no_grad()
def logits(model):
    ids = token_batch(model.device)["input_ids"]
    decoder = dict(decoder_input_ids=ids) if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, **decoder).logits


def reloaded(model, folder):
    model.save_pretrained(folder)
    options = dict(output_loading_info=True, device_map={"": model.device})
    loaded, info = type(model).from_pretrained(folder, **options)
    assert not any(info.values()) and not hasattr(loaded.config, "quantization_config")
    return loaded


def picture(model):
    """What a refused merge must leave as it is."""
    tensors = [(n, p.data_ptr(), p.dtype) for n, p in model.named_parameters()]
    modules = [(n, m, sorted(vars(m))) for n, m in model.named_modules()]
    return tensors, modules, model.config.to_dict(), logits(model).nan_to_num().tolist()


def assert_refused(model, error, match, merge=safeq.merge):
    before = picture(model)
    with pytest.raises(error, match=match):
        merge(model)
    assert picture(model) == before


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    name=st.sampled_from(list(ARCHITECTURES)),
    kind=st.sampled_from(["nf4_nested", "fp4", "int8"]),
    option=st.sampled_from(list(OPTIONS)),
    extra=st.sampled_from(EXTRAS),
    api=st.sampled_from(["peft", "transformers"]),
)
@example(name="qwen2", kind="fp4", option="plain", extra="head", api="peft")
@example(name="qwen2", kind="int8", option="plain", extra="embedding", api="transformers")
@example(name="qwen2", kind="fp4", option="lora_bias", extra="none", api="transformers")
@example(name="llama", kind="fp4", option="lora_bias", extra="all", api="peft")
@example(name="t5", kind="fp4", option="plain", extra="head", api="peft")
@example(name="bart", kind="fp4", option="plain", extra="embedding", api="peft")
@example(name="bert", kind="fp4", option="dora", extra="both", api="peft")
@example(name="qwen3_moe", kind="fp4", option="plain", extra="all", api="peft")
def test_the_saved_model_is_the_adapted_one_or_nothing_changes(
    device, checkpoint, tmp_path_factory, name, kind, option, extra, api
):
    torch.manual_seed(0)
    quantization = quantization_config(kind, torch.float32)
    options = dict(quantization_config=quantization, dtype=torch.float32, device_map={"": device})
    model = ARCHITECTURES[name][0].from_pretrained(checkpoint(name), **options)
    warnings.simplefilter("ignore")
    config = lora_config(name, option, extra)
    adapt = functools.partial(peft.get_peft_model, model) if api == "peft" else model.add_adapter
    if message := not_offered(name, option, extra):
        with pytest.raises(ValueError, match=message):
            adapt(config)
        return
    model = adapt(config) or model
    safeq.patch(model)
    untrained = logits(model)
    expected = logits(train(model))
    layers = [m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]
    if option == "lora_bias" and any(m.get_base_layer().bias is None for m in layers):
        assert_refused(model, RuntimeError, "lora_bias")
        return
    if (name, extra) == ("bert", "tokens") and peft.__version__.startswith("0.21"):
        assert_refused(model, ValueError, "Upgrade peft")
        return
    dense = safeq.merge(model)
    assert not any(
        type(m).__module__.startswith(("peft", "safeq", "bits")) for m in dense.modules()
    )
    tolerance = 1e-5
    assert relative_error(untrained, expected) > 10 * tolerance
    assert relative_error(logits(dense), expected) < tolerance
    dense.tie_weights()  # as Trainer and `resize_token_embeddings` do
    loaded = reloaded(dense, tmp_path_factory.mktemp("dense"))
    assert relative_error(logits(loaded), expected) < tolerance


def llama(device, tied=False, dtype=torch.float32, **lora):
    model = with_lora(tiny_llama("nf4", device, dtype=dtype, tie_word_embeddings=tied), **lora)
    safeq.patch(model)
    return model.eval()


def last_layer(model):
    return model.base_model.model.model.layers[-1].self_attn.v_proj


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    ("lora", "tied"),
    [
        ({}, True),
        (dict(trainable_token_indices=[3, 4]), True),
        (dict(target_modules=["lm_head"]), False),
        (dict(modules_to_save=["lm_head"]), False),
    ],
)
def test_weights_stay_tied_unless_they_differ(device, lora, tied):
    dense = safeq.merge(train(llama(device, tied=True, **lora)))
    assert dense.config.tie_word_embeddings == tied
    assert (dense.lm_head.weight is dense.model.embed_tokens.weight) == tied


def test_replicated_layers_get_their_own_weights(device, tmp_path):
    model = llama(device, layer_replication=[(0, 2), (1, 2)])
    expected = logits(model)
    assert_refused(model, RuntimeError, "tied", lambda model: model.merge_adapter())
    torch.testing.assert_close(logits(reloaded(safeq.merge(model), tmp_path)), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("lora", "name"),
    [
        ({}, "1.self_attn.v_proj.lora_B"),
        (dict(use_dora=True), "1.self_attn.v_proj.lora_magnitude"),
        (dict(target_modules=["q_proj", "lm_head"]), "lm_head.lora_A"),
        (dict(target_modules=["q_proj", "embed_tokens"]), "lora_embedding_A"),
        (dict(modules_to_save=["lm_head"]), "modules_to_save"),
        (dict(trainable_token_indices=[5]), "trainable_tokens_delta"),
    ],
)
def test_an_adapter_that_is_not_finite_is_refused(device, lora, name, value):
    model = llama(device, **lora)
    next(p for key, p in model.named_parameters() if name in key).data.view(-1)[0] = value
    assert_refused(model, ValueError, "NaNs detected")
    assert_refused(model, ValueError, "NaNs detected", lambda model: model.merge_and_unload())
    if name != "modules_to_save":  # which `merge_adapter` does not touch
        assert_refused(model, ValueError, "NaNs detected", lambda model: model.merge_adapter())


def test_a_sum_that_overflows_float16_is_refused(device):
    model = llama(device)
    last_layer(model).lora_B["default"].weight.data *= 1e9
    merge = functools.partial(safeq.merge, dtype=torch.float16)
    assert_refused(model, ValueError, r"v_proj.*NaNs detected.*bfloat16", merge)


class Clamping(bnb.nn.Linear4bit):
    def forward(self, x):
        return super().forward(x.clamp(-0.5, 0.5))


def clamp_input(module):
    module.forward = lambda x, forward=module.forward: forward(x.clamp(-0.5, 0.5))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: clamp_input(model.base_model.model.model.layers[1].mlp.up_proj),
        lambda model: clamp_input(last_layer(model)),
        lambda model: clamp_input(last_layer(model).base_layer),
        lambda model: clamp_input(model.base_model.model.lm_head.base_layer),
        lambda model: setattr(last_layer(model).base_layer, "__class__", Clamping),
        lambda model: last_layer(model).lora_A["default"].register_forward_hook(lambda *a: -a[2]),
    ],
)
def test_code_of_the_users_own_is_not_dropped(device, change):
    model = llama(device, target_modules=["v_proj", "lm_head"])
    change(model)
    assert_refused(
        model, (TypeError, ValueError), r"Cannot merge \S*(_proj|lm_head)\. .*(own|hook)"
    )


def test_a_hook_on_an_adapter_layer_moves_to_the_dense_one(device):
    model = llama(device)
    plain = logits(model)
    handle = last_layer(model).register_forward_hook(lambda _, __, y: -y)
    hooked = logits(model)
    dense = safeq.merge(model)
    torch.testing.assert_close(logits(dense), hooked)
    handle.remove()
    torch.testing.assert_close(logits(dense), plain)


def test_disabled_adapters_are_not_merged_behind_the_users_back(device):
    model = llama(device)
    with model.disable_adapter():
        assert_refused(model, ValueError, "disabled")


@pytest.mark.filterwarnings("ignore")
def test_an_interrupt_in_the_last_step_changes_nothing(device, monkeypatch):
    model = llama(device, True, target_modules=["q_proj", "embed_tokens"], modules_to_save=["norm"])
    forget = safeq.merging.config.forget_quantization_and_adapters

    def interrupted(*arguments):
        forget(*arguments)
        raise KeyboardInterrupt

    expected = logits(train(model))
    with monkeypatch.context() as patch:
        patch.setattr(safeq.merging.config, "forget_quantization_and_adapters", interrupted)
        assert_refused(model, KeyboardInterrupt, None, lambda m: safeq.merge(m, dtype=torch.half))
    torch.testing.assert_close(logits(safeq.merge(model)), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("saved_meanwhile", [False, True])
def test_the_default_dtype_is_the_loaded_one(device, dtype, saved_meanwhile, tmp_path):
    model = peft.prepare_model_for_kbit_training(tiny_llama("int8", device, dtype=dtype))
    model.add_adapter(peft.LoraConfig())
    if saved_meanwhile:
        model.save_pretrained(tmp_path / "adapter")
    dense = reloaded(safeq.merge(model), tmp_path / "dense")
    assert {p.dtype for p in dense.parameters()} == {dtype}


@pytest.mark.filterwarnings("ignore")
def test_a_dora_scales_the_bias_of_an_adapter_before_it(device):
    for layer in quantized_layer("nf4", device, bias=True), torch.nn.Linear(128, 96, device=device):
        model = with_lora(Projection(layer), target_modules=["proj"], lora_bias=True).float()
        model.add_adapter("dora", peft.LoraConfig(target_modules=["proj"], use_dora=True))
        model.base_model.set_adapter(["default", "dora"])
        layer.compute_dtype = torch.float32
        if hasattr(layer.weight, "quant_state"):
            layer.weight.quant_state.dtype = torch.float32
            safeq.patch(model)
        x = torch.randn(3, 128, device=device)
        expected = train(model)(x)
        torch.testing.assert_close(safeq.merge(copy.deepcopy(model))(x), expected)
        if hasattr(layer.weight, "quant_state"):
            model.merge_adapter()
            torch.testing.assert_close(model(x), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_a_tied_head_that_the_skip_list_missed(device, checkpoint, targets, tmp_path):
    quantization = quantization_config("nf4", torch.float32)
    quantization.llm_int8_skip_modules = ["down_proj"]
    options = dict(quantization_config=quantization, dtype=torch.float32, device_map={"": device})
    safeq.patch(model := CAUSAL.from_pretrained(checkpoint("qwen2"), **options))
    expected = logits(model := with_lora(model, target_modules=targets))
    dense = reloaded(safeq.merge(model), tmp_path)
    assert dense.config.tie_word_embeddings == ("lm_head" not in targets)
    torch.testing.assert_close(logits(dense), expected)


@pytest.mark.filterwarnings("ignore")
def test_a_model_of_several_configs_is_untied_in_all(device, tmp_path):
    text = hf.LlamaConfig(**DECODER, **TOKENS, tie_word_embeddings=True)
    vision = hf.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    hf.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    options = dict(quantization_config=quantization_config("nf4", torch.float32), device_map=device)
    model = hf.LlavaForConditionalGeneration.from_pretrained(tmp_path / "base", **options)
    safeq.patch(model := with_lora(model, target_modules=["q_proj", "lm_head"]))
    expected = logits(model)
    dense = reloaded(safeq.merge(model), tmp_path / "dense")
    assert not dense.config.tie_word_embeddings
    torch.testing.assert_close(logits(dense), expected)


@pytest.mark.filterwarnings("ignore")
def test_adapters_on_dense_blocks_that_are_on_disk(device, tmp_path):
    safeq.merge(tiny_llama("nf4", device, dtype=torch.float32)).save_pretrained(tmp_path / "base")
    quantization = quantization_config("nf4", torch.float32)
    quantization.llm_int8_skip_modules = ["model.layers.1", "lm_head"]
    model = with_lora(load_llama(tmp_path / "base", device, quantization_config=quantization))
    safeq.patch(model)
    expected = logits(model)
    parts = "model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.0", "lm_head"
    device_map = dict.fromkeys(parts, place(device)) | {"model.layers.1": "disk"}
    accelerate.dispatch_model(model.base_model.model, device_map, offload_dir=tmp_path / "offload")
    dense = safeq.merge(model)
    assert any(p.is_meta for p in dense.parameters())
    torch.testing.assert_close(logits(dense), expected)
    torch.testing.assert_close(logits(reloaded(dense, tmp_path / "dense")), expected)
