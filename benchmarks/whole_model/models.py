"""A random Llama, loaded as each contender's users would load a real one."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import peft
import tokenizers
import torch
import transformers
from bitsandbytes.functional import int8_vectorwise_quant
from safetensors.torch import save_file

from benchmarks.whole_model.cases import ADAPTERS

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LONGEST = 2048


def build(contender: str, quantization: str, sizes: dict[str, Any], device: torch.device) -> Any:
    """The peft model with gradient checkpointing. Every contender gets the same weights."""
    if "liger" in contender:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    rank, dropout = ADAPTERS[quantization]
    lora = dict(r=rank, lora_alpha=rank, lora_dropout=dropout, target_modules=PROJECTIONS)
    load = _load_unsloth if contender == "unsloth" else _load_stock
    with _random_checkpoint(sizes, quantization, device) as folder:
        model = load(folder, quantization, device, lora)
    if all(parameter.is_floating_point() for parameter in model.parameters()):
        raise RuntimeError("the loader did not quantize the model")
    generator = torch.Generator(device).manual_seed(1)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_" in name:
            parameter.data.normal_(std=0.01 if "lora_A" in name else 0.001, generator=generator)
    return model


def _load_stock(folder: str, quantization: str, device: torch.device, lora: dict[str, Any]) -> Any:
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    options = dict(quantization_config=nf4) if quantization == "nf4" else {}
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map={"": device}, **options
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # repacked weights cannot train again
            module.support_avx512bf16_for_cpu = False
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    with device:
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))


def _load_unsloth(folder: str, quantization: str, _: torch.device, lora: dict[str, Any]) -> Any:
    from unsloth import FastLanguageModel

    model, _tokenizer = FastLanguageModel.from_pretrained(
        folder,
        max_seq_length=LONGEST,
        dtype=torch.bfloat16,
        load_in_4bit=quantization == "nf4",  # double-quantized NF4
        load_in_8bit=quantization == "int8",
        fix_tokenizer=False,
        offload_embedding=False,  # or the other contenders' memory could sway it
    )
    return FastLanguageModel.get_peft_model(model, **lora)


@contextlib.contextmanager
def _random_checkpoint(
    sizes: dict[str, Any], quantization: str, device: torch.device
) -> Iterator[str]:
    """A model folder whose weights come from the device's memory instead of its disk."""
    config = transformers.LlamaConfig(
        **sizes,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        max_position_embeddings=4 * LONGEST,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    # transformers would send every weight through the host to quantize it to int8.
    int8 = quantization == "int8"
    if int8:
        config.quantization_config = transformers.BitsAndBytesConfig(load_in_8bit=True).to_dict()
    load = transformers.PreTrainedModel._load_pretrained_model

    def load_random(model: Any, _state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return load(model, _random_weights(config, int8, device), *args, **kwargs)

    with (
        tempfile.TemporaryDirectory(prefix="random-llama-") as folder,
        mock.patch.object(
            transformers.PreTrainedModel, "_load_pretrained_model", staticmethod(load_random)
        ),
        # It would reserve the model's size a second time, in every process at once.
        mock.patch("transformers.modeling_utils.caching_allocator_warmup"),
    ):
        config.save_pretrained(folder)
        _tokenizer().save_pretrained(folder)
        norm = torch.ones(config.hidden_size, dtype=torch.bfloat16)
        save_file({"model.norm.weight": norm}, f"{folder}/model.safetensors", {"format": "pt"})
        yield folder


def _random_weights(config: Any, int8: bool, device: torch.device) -> dict[str, torch.Tensor]:
    """The projections are windows on one buffer, so the dense model never exists."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return tensor.normal_(std=0.02, generator=generator)

    width, inner = config.hidden_size, config.intermediate_size
    shared = config.num_key_value_heads * width // config.num_attention_heads
    shapes = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shift = 72  # keeps 16-byte alignment, and no two windows share a row
    noise = normal(width * inner + shift * len(shapes) * config.num_hidden_layers)
    weights = {
        "model.embed_tokens.weight": normal(config.vocab_size, width),
        "lm_head.weight": normal(config.vocab_size, width),
        "model.norm.weight": noise.new_ones(width),
    }
    for layer in range(config.num_hidden_layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}.weight"] = noise.new_ones(width)
        for name, (rows, columns) in shapes.items():
            noise = noise[shift:]
            prefix, weight = f"model.layers.{layer}.{name}", noise[: rows * columns].view(rows, -1)
            if int8:
                weight, weights[f"{prefix}.SCB"], _ = int8_vectorwise_quant(weight.half())
                weights[f"{prefix}.weight_format"] = torch.tensor(0, dtype=torch.uint8)
            weights[f"{prefix}.weight"] = weight
    return weights


def _tokenizer() -> Any:
    """Unsloth's loader insists on one. No text is ever tokenized."""
    special = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    vocabulary = {token: index for index, token in enumerate(special.values())}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
