"""diffusers' LoRA methods and quantizer, on a tiny Flux."""

import copy

import diffusers
import peft
import pytest
import torch
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer

import safeq
from tests.builders import relative_error
from tests.layers.paths import operations

Flux = diffusers.FluxTransformer2DModel


@pytest.fixture(autouse=True)
def no_gpu_needed(monkeypatch):
    """diffusers asks for a GPU, though bitsandbytes runs on a CPU."""
    for quantizer in BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer:
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint in base/, and adapters in first/ and second/."""
    folder = tmp_path_factory.mktemp("flux")
    torch.manual_seed(0)
    sizes = dict(in_channels=4, joint_attention_dim=32, pooled_projection_dim=32)
    heads = dict(attention_head_dim=16, num_attention_heads=4, axes_dims_rope=[4, 4, 8])
    model = Flux(num_layers=1, num_single_layers=1, **sizes, **heads)
    model.save_pretrained(folder / "base")
    for name in "first", "second":
        targets = ["to_q", "to_v", "proj_mlp", "proj_out"]
        model.add_adapter(
            peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False), name
        )
        layers = peft.get_peft_model_state_dict(model, adapter_name=name)
        diffusers.FluxPipeline.save_lora_weights(folder / name, transformer_lora_layers=layers)
    return folder


def pipeline(folder, kind, device):
    options = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    config = diffusers.BitsAndBytesConfig(**dict(load_in_8bit=True) if kind == "int8" else options)
    options = dict(quantization_config=config, device_map={"": device})
    model = Flux.from_pretrained(folder / "base", torch_dtype=torch.float32, **options)
    safeq.patch(model)
    absent = dict.fromkeys(["vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(transformer=model, scheduler=scheduler, **absent)


@torch.no_grad()
def output(model):
    rng = torch.Generator().manual_seed(0)
    shapes = dict(
        hidden_states=(1, 16, 4),
        encoder_hidden_states=(1, 8, 32),
        pooled_projections=(1, 32),
        timestep=(1,),
        img_ids=(16, 3),
        txt_ids=(8, 3),
    )
    inputs = {name: torch.rand(shape, generator=rng) for name, shape in shapes.items()}
    return model(**{name: value.to(model.device) for name, value in inputs.items()}).sample


def weights(model):
    return torch.cat([parameter.flatten() for parameter in safeq.merge(model).parameters()])


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_fuse_unload_and_load_another(device, folder, kind, tmp_path):
    pipe = pipeline(folder, kind, device)
    model = pipe.transformer
    base = output(model)
    pipe.load_lora_weights(folder / "first")
    first = output(model)
    assert relative_error(first, base) > 0.05
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    with operations() as seen:
        torch.testing.assert_close(output(model), first)
    assert seen.count("fused") == 7

    pipe.load_lora_weights(folder / "second")  # under the same name as the first
    both = output(model)
    assert relative_error(both, first) > 0.05
    pipe.fuse_lora()
    torch.testing.assert_close(output(model), both)
    pipe.unfuse_lora()
    pipe.unload_lora_weights()
    torch.testing.assert_close(output(model), first)

    model.save_pretrained(tmp_path)
    saved = Flux.from_pretrained(tmp_path, torch_dtype=torch.float32, device_map={"": device})
    without = weights(pipeline(folder, kind, device).transformer)
    delta = weights(model) - without
    assert 0.95 < ((weights(saved) - without) * delta).sum() / delta.square().sum() < 1.05


@pytest.mark.parametrize(("kind", "fused"), [("nf4", False), ("int8", False), ("nf4", True)])
def test_the_dense_model_survives_saving(device, folder, kind, fused, tmp_path):
    pipe = pipeline(folder, kind, device)
    pipe.load_lora_weights(folder / "first")
    if fused:
        pipe.fuse_lora(lora_scale=0.5)
        pipe.unload_lora_weights()
    expected = output(pipe.transformer)
    safeq.merge(pipe.transformer).float().save_pretrained(tmp_path)
    loaded = Flux.from_pretrained(tmp_path).to(device)
    assert "quantization_config" not in loaded.config
    torch.testing.assert_close(output(loaded), expected)


def test_the_quantized_merge_survives_saving(device, folder, tmp_path):
    pipe = pipeline(folder, "nf4", device)
    pipe.load_lora_weights(folder / "first")
    without = weights(pipeline(folder, "nf4", device).transformer)
    delta = weights(copy.deepcopy(pipe.transformer)) - without
    safeq.merge(pipe.transformer, quantized=True).save_pretrained(tmp_path)
    saved = Flux.from_pretrained(tmp_path, torch_dtype=torch.float32, device_map={"": device})
    assert saved.is_loaded_in_4bit
    assert 0.95 < ((weights(saved) - without) * delta).sum() / delta.square().sum() < 1.05
