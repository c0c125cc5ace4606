"""Model folders with random weights, which are the same for every contender."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import bitsandbytes.functional as F
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.models.cases import Model

LONGEST = 2048
FIRST_WORD = 4  # the tokens before it are special


def configure(model: Model) -> Any:
    tokens: dict[str, Any] = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    config = transformers.AutoConfig.for_model(
        **model.sizes, **tokens, dtype=model.dtype, max_position_embeddings=4 * LONGEST
    )
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config.architectures = [causal.__name__]
    if model.format == "int8":  # or transformers would quantize every weight through the host
        config.quantization_config = transformers.BitsAndBytesConfig(load_in_8bit=True).to_dict()
    elif model.format == "mxfp4":
        config.quantization_config = {"quant_method": "mxfp4"}
    return config


@contextlib.contextmanager
def in_memory(model: Model, device: torch.device, listed: bool) -> Iterator[str]:
    """A model folder whose weights come from the device's memory instead of its disk.

    If `listed`, its file has every weight's name and shape, which `safeq.load` reads first.
    """
    config, load = configure(model), transformers.PreTrainedModel._load_pretrained_model

    make = _published_weights if model.format == "mxfp4" else _weights

    def load_random(model: Any, _state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return load(model, make(config, device), *args, **kwargs)

    with (
        _folder(config) as folder,
        mock.patch.object(
            transformers.PreTrainedModel, "_load_pretrained_model", staticmethod(load_random)
        ),
        # It would reserve the dense model's size.
        mock.patch("transformers.modeling_utils.caching_allocator_warmup"),
    ):
        if listed:  # torch's format stores an expanded tensor's one value
            shapes = _published_shapes(config) if model.format == "mxfp4" else _shapes(config)
            stubs = {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}
            torch.save(stubs, f"{folder}/pytorch_model.bin")
        else:
            stubs = {"model.norm.weight": torch.ones(config.hidden_size)}
            save_file(stubs, f"{folder}/model.safetensors", {"format": "pt"})
        yield folder


def on_disk(model: Model, packed: bool = False) -> tempfile.TemporaryDirectory[str]:
    """A real checkpoint, with three tensors an expert as on the hub.

    If `packed`, its projections are saved in NF4, and those of one shape have the same values.
    """
    from safeq.checkpoints.shards import Shards  # most contenders never import safeq

    config = configure(model)
    quantized: dict[torch.Size, dict[str, torch.Tensor]] = {}
    weights = _weights(config, torch.device("cpu"))
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    if packed:
        config.quantization_config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    folder = _folder(config)
    shards = Shards(Path(folder.name))
    for name, weight in weights.items():
        tensors = _by_expert(name, weight) if weight.dim() == 3 else {name: weight}
        if packed and name.endswith("_proj.weight"):
            if weight.shape not in quantized:
                quantized[weight.shape] = _in_nf4(weight)
            tensors = {name + end: tensor for end, tensor in quantized[weight.shape].items()}
        shards.add(tensors)
    shards.finish()
    return folder


def _by_expert(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    parent, _, stack = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    return {
        f"{parent}.{expert}.{part}.weight": rows
        for expert, matrix in enumerate(weight)
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True)
    }


def _in_nf4(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """A layer's tensors, by what follows "weight" in their keys."""
    data, state = F.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
    return {"": data} | {f".{key}": value for key, value in state.as_dict(packed=True).items()}


def _folder(config: Any) -> tempfile.TemporaryDirectory[str]:
    """All of a model's files but its weights."""
    folder = tempfile.TemporaryDirectory(prefix="random-model-")
    config.save_pretrained(folder.name)
    tokenizer().save_pretrained(folder.name)  # Unsloth's loader insists on one
    return folder


def tokenizer(size: int = FIRST_WORD) -> Any:
    """Its words are their own numbers."""
    special = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokens = [*special.values(), *map(str, range(FIRST_WORD, size))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def expert_windows(config: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """A block's two stacks as windows on one buffer, whose values NF4 holds exactly."""
    count, width, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
    generator, block = torch.Generator(device).manual_seed(0), 64
    noise = torch.randn(2 * inner * width + block * count, device=device, generator=generator)
    noise = F.dequantize_4bit(*F.quantize_4bit(0.02 * noise, blocksize=block, quant_type="nf4"))
    shapes = {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}
    return {
        name: noise.to(config.dtype).as_strided((count, rows, columns), (block, columns, 1))
        for name, (rows, columns) in shapes.items()
    }


def _shapes(config: Any) -> dict[str, torch.Size]:
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    return {name: tensor.shape for name, tensor in skeleton.state_dict().items()}


def _published_shapes(config: Any) -> dict[str, torch.Size]:
    """gpt-oss has each stack as MXFP4's blocks and scales."""
    shapes = _shapes(config)
    for name in [name for name in shapes if name.endswith("_proj")]:
        count, inputs, outputs = shapes.pop(name)
        shapes[f"{name}_scales"] = torch.Size([count, outputs, inputs // 32])
        shapes[f"{name}_blocks"] = torch.Size([count, outputs, inputs // 32, 16])
    return shapes


def _published_weights(config: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """Constants, for counting memory. The blocks share their stacks, which the loader copies."""
    stacks: dict[torch.Size, torch.Tensor] = {}
    weights = {}
    for name, shape in _published_shapes(config).items():
        if not name.endswith(("_blocks", "_scales")):
            weights[name] = torch.full(shape, 0.01, dtype=config.dtype, device=device)
            continue
        if shape not in stacks:
            stacks[shape] = torch.full(shape, 120, dtype=torch.uint8, device=device)
        weights[name] = stacks[shape]
    return weights


def _weights(config: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """The blocks' weights share their memory, so the dense model never exists."""
    shapes, generator = _shapes(config), torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=config.dtype, device=device)
        return tensor.normal_(std=0.02, generator=generator)

    shift = 72  # keeps 16-byte alignment, and no two windows share a row
    largest = max(shape.numel() for name, shape in shapes.items() if "proj.weight" in name)
    noise, weights, stacks = normal(largest + shift * len(shapes)), {}, {}
    if hasattr(config, "num_experts"):
        stacks = {name: w.contiguous() for name, w in expert_windows(config, device).items()}
    for name, shape in shapes.items():
        parent, _, last = name.rpartition(".")
        if last in stacks:
            weights[name] = stacks[last]
        elif len(shape) == 1:
            weights[name] = noise.new_ones(shape)
        elif not parent.endswith("_proj"):
            # Large embeddings keep the tokens apart in every block, and so the routing even.
            weights[name] = normal(*shape).mul_(400 if stacks and "embed" in name else 1)
        else:
            noise = noise[shift:]
            weights[name] = noise[: shape.numel()].view(shape)
            if hasattr(config, "quantization_config"):
                codes, scales, _ = F.int8_vectorwise_quant(weights[name].half())
                layout = torch.tensor(0, dtype=torch.uint8)
                weights |= {name: codes, f"{parent}.SCB": scales, f"{parent}.weight_format": layout}
    return weights
