"""Tiny checkpoints in the published layouts, written from the formats' specs without safeq."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch.nn import functional as F

import safeq
from tests.checkpoints.saved import dense_model as dense_family
from tests.checkpoints.saved import edit_json, rewrite
from tests.experts.models import dense_model, randomized

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # a nibble's top bit is the sign
FP8_BLOCK = 32, 64  # so that rows and columns of 96 end in a part of a block


def mxfp4(key, stack):
    """The OCP's rule: a block's scale puts its largest value into E2M1's highest binade."""
    blocks = stack.mT.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1).log2().floor() - 2
    units = blocks / exponents.exp2()[..., None]
    magnitudes = (units.abs()[..., None] - E2M1).abs().argmin(-1)
    nibbles = (magnitudes + 8 * (units < 0)).to(torch.uint8)
    values = E2M1[magnitudes] * units.sign() * exponents.exp2()[..., None]
    saved = {
        f"{key}_blocks": nibbles[..., 0::2] + 16 * nibbles[..., 1::2],
        f"{key}_scales": (exponents + 127).to(torch.uint8),
    }
    return saved, values.flatten(-2).mT


def int4(key, matrix, group=32, dtype=torch.float32):
    """compressed-tensors: each integer plus 8, with the first in a word's lowest bits."""
    groups = matrix.unflatten(1, (-1, group))
    scales = (groups.abs().amax(-1) / 7.5).to(dtype)
    integers = (groups / scales[..., None]).round().clamp(-8, 7)
    words = ((integers.long() + 8).view(len(matrix), -1, 8) << 4 * torch.arange(8)).sum(-1)
    saved = {
        f"{key}_packed": words.to(torch.int32),
        f"{key}_scale": scales,
        f"{key}_shape": torch.tensor(matrix.shape),
    }
    return saved, (integers * scales[..., None]).flatten(1)


def fp8(key, matrix, block=FP8_BLOCK):
    """DeepSeek's: a weight is its 8-bit value times the `weight_scale_inv` of its block."""
    largest = F.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0]
    scales = largest / 448
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    spread = spread[: matrix.shape[0], : matrix.shape[1]]
    values = (matrix / spread).to(torch.float8_e4m3fn)
    return {key: values, f"{key}_scale_inv": scales}, values.float() * spread


def int4_config(ignore, group=32):
    weights = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=group)
    scheme = dict(targets=["Linear"], weights=weights, input_activations=None)
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ignore,
        "kv_cache_scheme": None,
    }


MXFP4_CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": FP8_BLOCK}
_LINEAR = r"(_proj|\.w\d)\.weight$"
# The architecture, the keys that are quantized, their quantizer, and the config.
CASES = {
    "mxfp4": ("gpt_oss", r"experts\.\w+_proj$", mxfp4, MXFP4_CONFIG),
    "int4": (
        "llama",
        _LINEAR,
        lambda key, matrix: int4(key, matrix, 64, torch.bfloat16),
        int4_config(["lm_head"], 64),
    ),
    "int4 experts": (
        "qwen3_moe",
        r"experts.*\.weight$",
        int4,
        int4_config(["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"]),
    ),
    "int4 block": (  # the other block's experts are dense, which stock cannot dequantize
        "qwen3_moe",
        r"1\.mlp\.experts.*\.weight$",
        int4,
        int4_config(["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$", "re:model.layers.0.*"]),
    ),
    "int4 mixtral": ("mixtral", _LINEAR, int4, int4_config(["lm_head", "re:.*gate$"])),
    "fp8": ("llama", _LINEAR, fp8, FP8_CONFIG),
    "fp8 experts": ("qwen3_moe", _LINEAR, fp8, FP8_CONFIG),
}
PACKED = ["mxfp4", "int4", "int4 experts", "int4 mixtral"]


@dataclass
class Checkpoint:
    """`dense` is the same checkpoint with the values that its bytes stand for."""

    folder: Path
    dense: Path

    def load(self, **options):
        """In float32, so that the oracle can be met closely."""
        return safeq.load(self.folder, **dict(device_map="cpu", dtype=torch.float32) | options)

    def oracle(self):
        return stock(self.dense)

    def copy(self, folder, tensors=None, config=None):
        """With its tensors, and its quantization config, changed by those functions."""
        shutil.copytree(self.folder, folder)
        if tensors:
            rewrite(folder, tensors)
        if config:
            edit_json(folder / "config.json", lambda whole: config(whole["quantization_config"]))
        return Checkpoint(folder, self.dense)


def stock(folder, **options):
    options = dict(dtype=torch.float32, experts_implementation="eager") | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def stock_dequantized(folder):
    """By transformers' own reader, which for int4 calls the compressed-tensors package."""
    saved = json.loads((folder / "config.json").read_text())["quantization_config"]
    request = {
        "mxfp4": lambda: transformers.Mxfp4Config(dequantize=True),
        "fp8": lambda: transformers.FineGrainedFP8Config(dequantize=True),
        "compressed-tensors": lambda: transformers.CompressedTensorsConfig(dequantize=True),
    }
    return stock(folder, quantization_config=request[saved["quant_method"]]())


def publish(model, root, pattern, quantize, config):
    checkpoint, values = Checkpoint(root / "published", root / "dense"), {}
    model.save_pretrained(checkpoint.dense)
    shutil.copytree(checkpoint.dense, checkpoint.folder)

    def quantize_all(tensors):
        for key in [key for key in tensors if re.search(pattern, key)]:
            saved, values[key] = quantize(key, tensors.pop(key).float())
            tensors.update({name: tensor.contiguous() for name, tensor in saved.items()})

    rewrite(checkpoint.folder, quantize_all)
    rewrite(checkpoint.dense, lambda t: t.update({k: v.contiguous() for k, v in values.items()}))
    edit_json(checkpoint.folder / "config.json", lambda c: c.update(quantization_config=config))
    return checkpoint


def build(case, root):
    family, *recipe = CASES[case]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(7)
        dense = family == "llama"
        model = randomized(dense_family(attention_bias=True)) if dense else dense_model(family)
    return publish(model, root, *recipe)
