"""Quantized layers and models for the tests, and a float64 oracle that does not use safeq."""

import contextlib
import tempfile

import bitsandbytes as bnb
import peft
import torch
import transformers
from torch import nn

FORMATS = {
    "nf4": dict(quant_type="nf4", compress_statistics=False),
    "nf4_nested": dict(quant_type="nf4", compress_statistics=True),
    "fp4": dict(quant_type="fp4", compress_statistics=False),
    "fp4_nested": dict(quant_type="fp4", compress_statistics=True),
    "nf4_bf16store": dict(quant_type="nf4", compress_statistics=True, quant_storage=torch.bfloat16),
    "int8": {},  # never run: the scales are on the parameter
    "int8_warm": {},  # after one stock forward: the scales are in `layer.state`
}
VOCABULARY = 128
TINY_SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    initializer_range=0.05,
    pad_token_id=0,
)


def quantized_layer(
    kind="nf4",
    device="cpu",
    *,
    shape=(96, 128),
    bias=False,
    dtype=torch.bfloat16,
    seed=0,
    quantize=True,
    **options,
):
    """A stock layer of `shape` (outputs, inputs), whose rows differ in scale.

    `options` are `blocksize` and the arguments of bitsandbytes' constructors.
    """
    rows, columns = shape
    blocksize = options.pop("blocksize", 64)
    if kind.startswith("int8"):
        options = dict(has_fp16_weights=False, threshold=6.0) | options
        layer = bnb.nn.Linear8bitLt(columns, rows, bias, **options)
    else:
        options = dict(FORMATS[kind], compute_dtype=dtype) | options
        layer = bnb.nn.Linear4bit(columns, rows, bias, **options)
        layer.weight.blocksize = blocksize
        layer.support_avx512bf16_for_cpu = False  # or an eval forward repacks the weight
    rng = torch.Generator().manual_seed(seed)
    row_scale = 0.02 * torch.exp(0.5 * torch.randn(rows, 1, generator=rng))
    layer.weight.data = (torch.randn(shape, generator=rng) * row_scale).to(dtype)
    if bias:
        layer.bias.data = (0.1 * torch.randn(rows, generator=rng)).to(dtype)
    if quantize:
        layer.to(device)
        if kind == "int8_warm":
            with torch.no_grad():
                layer(torch.ones(1, columns, dtype=dtype, device=device))
    return layer


class Projection(nn.Module):
    """The smallest model that peft takes for a quantized one."""

    def __init__(self, proj):
        super().__init__()
        self.proj = proj
        self.is_loaded_in_4bit = isinstance(proj, bnb.nn.Linear4bit)
        self.is_loaded_in_8bit = isinstance(proj, bnb.nn.Linear8bitLt)

    def forward(self, x, **kwargs):
        return self.proj(x, **kwargs)


def with_lora(model, *, trained=True, **config):
    """`model` under a LoRA adapter. If `trained`, B is random rather than zero."""
    model = peft.get_peft_model(model, peft.LoraConfig(**dict(r=8, lora_alpha=16) | config))
    rng = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if trained and "lora_B" in name:
                parameter.copy_(0.02 * torch.randn(parameter.shape, generator=rng))
    return model


def lora_model(kind="nf4", device="cpu", *, lora=None, **options):
    """A peft model of one layer, at `.base_model.model.proj`. `lora` holds LoraConfig arguments."""
    model = Projection(quantized_layer(kind, device, **options))
    return with_lora(model, target_modules=["proj"], **(lora or {}))


def quantization_config(kind, dtype=torch.bfloat16):
    if kind.startswith("int8"):
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    options = FORMATS[kind]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=options["quant_type"],
        bnb_4bit_use_double_quant=options["compress_statistics"],
        bnb_4bit_quant_storage=options.get("quant_storage", torch.uint8),
        bnb_4bit_compute_dtype=dtype,
    )


def load_llama(path, device="cpu", **options):
    """Stock `from_pretrained`, without bitsandbytes' repacking for the CPU."""
    model = transformers.LlamaForCausalLM.from_pretrained(path, device_map={"": device}, **options)
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model


def tiny_llama(kind="nf4", device="cpu", *, dtype=torch.bfloat16, seed=0, **config):
    """A two-block Llama with random weights, quantized by transformers."""
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as folder:
        torch.default_generator.manual_seed(seed)
        dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_SIZES | config))
        dense.save_pretrained(folder)
        quantization = quantization_config(kind, dtype)
        return load_llama(folder, device, dtype=dtype, quantization_config=quantization)


def token_batch(device="cpu", *, shape=(2, 12), seed=0):
    ids = torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))
    ids = ids.to(device)
    return dict(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids.clone())


def exact_scales(state):
    """The float64 scale of each block of a healthy 4-bit `QuantState`."""
    if not state.nested:
        return state.absmax.double()
    outer = state.state2.absmax.double().repeat_interleave(state.state2.blocksize)
    inner = state.state2.code.double()[state.absmax.long()]
    return inner * outer[: len(inner)] + state.offset.double()


def exact_weight(layer):
    """The unrounded float64 weight that a healthy bitsandbytes layer stands for."""
    data = layer.weight.data
    if isinstance(layer, bnb.nn.Linear8bitLt):
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        return data.double() * scales.double()[:, None] / 127
    state = layer.weight.quant_state
    packed = data.flatten().view(torch.uint8).long()
    count = state.shape.numel()
    nibbles = torch.stack([packed >> 4, packed & 15], dim=1).flatten()[:count]
    scales = exact_scales(state).repeat_interleave(state.blocksize)[:count]
    return (state.code.double()[nibbles] * scales).view(state.shape)


def exact_output(layer, x):
    """The float64 output of a bitsandbytes or plain LoRA layer, without dropout."""
    base = getattr(layer, "base_layer", layer)
    x = x.double()
    y = nn.functional.linear(
        x, exact_weight(base), None if base.bias is None else base.bias.double()
    )
    for name in getattr(layer, "active_adapters", ()):
        if name in layer.lora_A and not layer.disable_adapters:
            a, b = layer.lora_A[name].weight.double(), layer.lora_B[name].weight.double()
            y = y + layer.scaling[name] * (x @ a.T @ b.T)
    return y


def relative_error(got, exact):
    """The relative L2 error, as a float."""
    assert got.shape == exact.shape
    got, exact = got.detach().cpu().double(), exact.detach().cpu().double()
    return ((got - exact).norm() / exact.norm()).item()


@contextlib.contextmanager
def autocast_as_on_cuda(device, dtype):
    """peft's dtype rules ask whether CUDA's autocast is on, whatever the device."""
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", dtype is not None)
    try:
        with torch.autocast(torch.device(device).type, dtype, enabled=dtype is not None):
            yield
    finally:
        torch.set_autocast_enabled("cuda", before)
