"""Tiny mixtures of experts, and the oracle: stock peft on the decoded weights."""

import copy

import bitsandbytes as bnb
import peft
import torch
import transformers
from bitsandbytes.nn.parametrize import replace_parameter_4bit

import safeq
from tests.builders import VOCABULARY, quantization_config, relative_error, token_batch

EXPERTS = 12  # more than ten, so that keys in alphabetical order are out of order
SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=96,
    moe_intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=32,
    num_local_experts=EXPERTS,
    num_experts_per_tok=2,
    pad_token_id=0,
)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def randomized(model):
    """Biases and some routers start as zeros, which would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    return model.eval()


def dense_model(kind="qwen3_moe", **sizes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    auto = transformers.AutoModelForCausalLM
    return randomized(auto.from_config(config, experts_implementation="eager"))


def load(folder, kind="nf4_nested", skip=None, storage=None, **options):
    """In float32, so that the oracle can be met closely."""
    config = quantization_config(kind, torch.float32)
    config.llm_int8_skip_modules = skip
    config.bnb_4bit_quant_storage = storage or config.bnb_4bit_quant_storage
    options = dict(device_map="cpu", dtype=torch.float32) | options
    return safeq.load(folder, quantization_config=config, **options)


def rounded(weight, quant_type="nf4", double=True):
    """`weight` after bitsandbytes has quantized it whole, and decoded it."""
    # As one row, since 0.50's AVX512 kernel misplaces the scales of blocks that straddle rows.
    packed = bnb.functional.quantize_4bit(
        weight.data.reshape(1, -1), quant_type=quant_type, compress_statistics=double
    )
    return bnb.functional.dequantize_4bit(*packed).reshape(weight.shape)


def packed_names(model):
    return [name for name, p in model.named_parameters() if isinstance(p, bnb.nn.Params4bit)]


def decoded(dense, model, **options):
    """A copy of `dense` in which what `model` has packed is rounded."""
    oracle = copy.deepcopy(dense)
    for name in packed_names(model):
        parameter = oracle.get_parameter(name)
        parameter.data = rounded(parameter, **options)
    return oracle


def with_adapter(model, name="default", seed=1, **options):
    """`model` under an adapter whose values depend only on the seed."""
    options = dict(r=4, target_modules=["o_proj"], target_parameters=STACKS) | options
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, peft.LoraConfig(**options))
    else:
        model = peft.get_peft_model(model, peft.LoraConfig(**options), adapter_name=name)
    rng = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for key, parameter in sorted(model.named_parameters()):
            if "lora_" in key and f".{name}." in key:
                parameter.copy_(0.05 * torch.randn(parameter.shape, generator=rng))
    return model


def logits(model):
    with torch.no_grad():
        return model(input_ids=token_batch()["input_ids"], use_cache=False).logits


def gradients(model, **options):
    model.zero_grad()
    model(**token_batch(), use_cache=False, **options).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_step(model, oracle, **options):
    assert relative_error(logits(model), logits(oracle)) < 1e-5
    ours, theirs = gradients(model, **options), gradients(oracle, **options)
    assert ours.keys() == theirs.keys()
    assert any("experts" in name for name in ours)
    for name, gradient in theirs.items():
        assert relative_error(ours[name], gradient) < 1e-4, name


def first_experts(model):
    return next(m for m in model.modules() if isinstance(m, safeq.experts.Experts))


def parametrized(dense, **options):
    """A copy of `dense` whose stacks bitsandbytes' `replace_parameter_4bit` has quantized."""
    model = copy.deepcopy(dense)
    for experts in filter(safeq.experts.is_supported, list(model.modules())):
        for name in ("down_proj", "gate_up_proj"):  # not the order of the dense parameters
            replace_parameter_4bit(experts, name, **dict(compress_statistics=True) | options)
    return model
