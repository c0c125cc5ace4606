"""accelerate's hooks, which replace each module's forward."""

import copy

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_submodules

import safeq
from safeq.graphs.key import linear_key
from tests.builders import (
    exact_output,
    load_llama,
    lora_model,
    quantization_config,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.layers.paths import assert_exact, inputs, operations, projection, run


def place(device):
    return 0 if device.type == "cuda" else "cpu"


def dispatch(model, device):
    """The hooks of a model that is spread over several GPUs."""
    device_map = {name: place(device) for name, _ in model.named_children()}
    accelerate.dispatch_model(model, device_map, force_hooks=True)


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
@pytest.mark.parametrize("order", ["hooks lora patch", "lora hooks patch", "patch lora hooks"])
def test_hooked_layers_stay_fused(device, kind, order):
    plain, batch = with_lora(tiny_llama(kind, device)), token_batch(device)
    safeq.patch(plain)
    model = tiny_llama(kind, device)
    for action in order.split():
        if action == "lora":
            model = with_lora(model)
            adapter = {k: v for k, v in plain.state_dict().items() if "lora_" in k}
            model.load_state_dict(adapter, strict=False)
        elif action == "hooks":
            dispatch(model, device)
        else:
            safeq.patch(model)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    assert hasattr(layer.base_layer, "_hf_hook") and isinstance(linear_key(layer), tuple)

    def assert_fused(model):
        with operations() as seen:
            logits = model(**batch).logits
        assert (seen.count("fused"), seen.count("base")) == (4, 10)
        assert torch.equal(logits, plain(**batch).logits)

    assert_fused(model)
    twin = copy.deepcopy(model)
    remove_hook_from_submodules(twin.get_base_model())  # leaves a bound forward on each instance
    assert_fused(twin)
    for candidate in model, twin:
        safeq.unpatch(candidate)
        run(candidate, batch["input_ids"], [])
    assert torch.equal(safeq.merge(model)(**batch).logits, safeq.merge(plain)(**batch).logits)


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_int8_layers(device, patch_first):
    model, x = lora_model("int8", device, bias=True), inputs(device)
    exact = exact_output(projection(model), x)
    if patch_first:
        safeq.patch(model)
    accelerate.cpu_offload(model, execution_device=device)
    if not patch_first:
        assert "offloaded" in str(safeq.patch(model))
    for _ in range(2):
        assert_exact(run(model, x, ["base"]), exact)
        assert projection(model).base_layer.weight.is_meta
    assert_exact(safeq.merge(model, dtype=x.dtype, device=device)(x), exact)


def test_offloaded_4bit_layers_are_refused_by_name(device):
    model = lora_model("nf4", device)
    accelerate.cpu_offload(model, execution_device=device)
    with pytest.raises(safeq.QuantStateError, match="offloading"):
        safeq.patch(model)


@pytest.mark.parametrize("gather", [False, True])
def test_a_model_with_dense_blocks_on_disk(device, tmp_path, gather):
    """What `from_pretrained` builds for a `device_map` that names "cpu" or "disk"."""
    safeq.merge(tiny_llama("nf4", device, dtype=torch.float32)).save_pretrained(tmp_path / "base")
    quantization = quantization_config("nf4", torch.float32)
    quantization.llm_int8_skip_modules = ["model.layers.1", "lm_head"]
    model = load_llama(tmp_path / "base", device, quantization_config=quantization)
    parts = "model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.0", "lm_head"
    device_map = dict.fromkeys(parts, place(device)) | {"model.layers.1": "disk"}
    accelerate.dispatch_model(model, device_map, offload_dir=tmp_path / "offload")
    model = with_lora(model, layers_to_transform=[0]).train()
    batch = token_batch(device)
    stock = model(**batch).logits
    safeq.patch(model)
    with operations() as seen:
        torch.testing.assert_close(model(**batch).logits, stock)
    assert seen.count("fused") == 2
    dense = safeq.merge(model, device=device if gather else None)
    assert any(p.is_meta for p in dense.parameters()) != gather
    torch.testing.assert_close(dense(**batch).logits, stock)
