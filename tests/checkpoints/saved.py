"""Saved models of several architectures, and edits to their files."""

import json
import tempfile

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.builders import TINY_SIZES, quantization_config
from tests.weights.damage import tile

WEIGHTS = "model.safetensors"


def dense_model(family="llama", auto="AutoModelForCausalLM", sizes=TINY_SIZES, **settings):
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    return getattr(transformers, auto).from_config(config)


def multimodal(family="llava"):
    tower = dict(hidden_size=64, intermediate_size=64, patch_size=4)
    text = TINY_SIZES | dict(num_hidden_layers=1)
    if family == "qwen3_5":
        text |= dict(layer_types=["full_attention"], head_dim=16)
        tower |= dict(depth=1, num_heads=4, out_hidden_size=64, num_position_embeddings=16)
    else:
        tower |= dict(num_hidden_layers=1, num_attention_heads=4, image_size=8)
    return dense_model(
        family, "AutoModelForImageTextToText", {}, text_config=text, vision_config=tower
    )


def quantized(dense, kind="nf4_nested", skip=None):
    config = quantization_config(kind, torch.float32)
    config.llm_int8_skip_modules = skip
    with tempfile.TemporaryDirectory() as folder:
        dense.save_pretrained(folder)
        return type(dense).from_pretrained(folder, quantization_config=config, device_map="cpu")


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def errors(report):
    return {
        (finding.code, finding.where) for finding in report.findings if finding.severity == "error"
    }


def rewrite(folder, change, name=WEIGHTS):
    tensors = {key: value.clone() for key, value in load_file(folder / name).items()}
    change(tensors)
    save_file(tensors, folder / name, metadata={"format": "pt"})
    return tensors


def tiling(layout, label):
    def change(tensors):
        for prefix in [key.removesuffix("SCB") for key in tensors if key.endswith("SCB")]:
            tensors[prefix + "weight"] = tile(tensors[prefix + "weight"], layout)
            tensors[prefix + "weight_format"] = torch.tensor(label, dtype=torch.uint8)

    return change


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"from": folder.name}))


def codes(report):
    return {finding.code for finding in report.findings}
