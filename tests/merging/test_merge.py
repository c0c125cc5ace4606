import copy
import functools
import sys

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from peft.utils.integrations import dequantize_module_weight

import safeq
from safeq.backends import memory as meters
from safeq.merging import placement
from tests.builders import (
    FORMATS,
    exact_output,
    exact_weight,
    load_llama,
    lora_model,
    quantized_layer,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.layers.paths import assert_exact, inputs, projection, randomize, run
from tests.layers.test_state import packed_bytes, pickled, replicate


@pytest.fixture(params=["nf4_nested", "int8"])
def kind(request):
    return request.param


def merged(kind, device, **options):
    model, x = lora_model(kind, device, **options), inputs(device)
    exact = exact_output(projection(model), x)
    safeq.patch(model)
    model.merge_adapter()
    return model, x, exact


def stock_projection(model):
    safeq.unpatch(model)
    with pytest.warns(UserWarning, match="rounding"):
        return exact_weight(model.merge_and_unload().proj)


@pytest.mark.parametrize("kind", FORMATS)
def test_merge_cycles_keep_outputs_and_restore_every_bit(device, kind):
    options = dict(bias=True, lora=dict(lora_dropout=0.5, lora_bias=True))
    model, x = lora_model(kind, device, **options).eval(), inputs(device)
    safeq.patch(model)
    before, y, state = copy.deepcopy(model.state_dict()), model(x), torch.get_rng_state()
    unmerged = packed_bytes(model)
    for _ in range(20):
        model.merge_adapter()
        merged_y = run(model.train(), x, ["fused"])
        assert torch.equal(merged_y, y) and not merged_y.requires_grad
        assert not torch.equal(packed_bytes(model), unmerged)
        model.unmerge_adapter()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(run(model.eval(), x, ["fused"]), y)
    assert torch.equal(torch.get_rng_state(), state)


def from_parameters(model):
    weight = next(p for name, p in model.named_parameters() if name.endswith("base_layer.weight"))
    if weight.dtype == torch.int8:
        return weight.data * weight.SCB[:, None] / 127
    return bnb.functional.dequantize_4bit(weight.data, weight.quant_state)


def from_state_dict(model):
    prefix = "base_model.model.proj.base_layer"
    return safeq.dequantize(safeq.QuantizedWeight.from_state_dict(model.state_dict(), prefix))


READERS = [
    from_parameters,
    from_state_dict,
    lambda model: dequantize_module_weight(projection(model).base_layer),
    lambda model: safeq.dequantize(projection(model)),
    lambda model: exact_weight(projection(pickled(model)).base_layer),
]


@pytest.mark.parametrize("kind", ["nf4", "nf4_nested", "fp4_nested", "int8"])
@pytest.mark.parametrize("dora", [False, True])
def test_while_merged_every_reader_gets_the_adapter(device, kind, dora):
    options = dict(shape=(512, 512), dtype=torch.float32, lora=dict(use_dora=dora))
    model = lora_model(kind, device, **options)
    layer = projection(model)
    without = exact_weight(layer.base_layer)
    size = 0.01 * without.norm() / layer.get_delta_weight("default").norm().detach()
    layer.lora_B["default"].weight.data *= size
    safeq.patch(model)
    delta = safeq.merge(copy.deepcopy(model)).proj.weight - without
    model.merge_adapter()
    for read in READERS:
        assert 0.93 < ((read(model) - without) * delta).sum() / delta.square().sum() < 1.07


def test_while_merged_the_bias_carries_lora_bias(device, kind):
    model, _, _ = merged(kind, device, bias=True, dtype=torch.float32, lora=dict(lora_bias=True))
    layer = projection(model)
    without = quantized_layer(kind, device, bias=True, dtype=torch.float32).bias
    torch.testing.assert_close(layer.base_layer.bias, without + 2 * layer.lora_B["default"].bias)


@pytest.mark.filterwarnings("ignore:.*lora_bias=True")
def test_a_lora_bias_without_a_place_is_refused(device, kind):
    with pytest.raises(RuntimeError, match="lora_bias"):
        merged(kind, device, lora=dict(lora_bias=True))


def test_a_float_weight_carries_the_adapter_and_keeps_its_gradient(device):
    model = lora_model("int8", device, has_fp16_weights=True, dtype=torch.float32)
    safeq.patch(model)
    layer, x = projection(model), inputs(device, torch.float32)
    weight = layer.base_layer.weight.requires_grad_()
    before, y = weight.detach().clone(), model(x)
    model.merge_adapter()
    torch.testing.assert_close(weight.data, before + layer.get_delta_weight("default"))
    torch.testing.assert_close(merged_y := model(x), y)
    merged_y.sum().backward()
    assert weight.grad.any()
    model.unmerge_adapter()
    assert torch.equal(weight.data, before)


def test_a_weight_replaced_while_merged_takes_effect(device, kind):
    model, x, _ = merged(kind, device)
    donor = quantized_layer(kind, device, seed=7)
    exact = exact_output(donor, x)
    projection(model).base_layer.weight = donor.weight
    assert_exact(run(model, x, ["base"]), exact)
    with pytest.raises(RuntimeError, match="replaced while"):
        model.unmerge_adapter()


def test_an_unloaded_layer_loads_other_weights(device, kind):
    model, x, _ = merged(kind, device)
    bare, donor = model.unload(), quantized_layer(kind, device, seed=7)
    bare.proj.load_state_dict(donor.state_dict())
    assert_exact(run(bare, x, ["base"]), exact_output(donor, x))


def test_a_merged_layer_can_be_pickled_and_replicated(device, kind):
    model, x, _ = merged(kind, device)
    y = model(x)
    for twin in pickled(model), replicate(projection(model), device):
        assert torch.equal(run(twin, x, ["fused"]), y)


def test_merging_and_unmerging_under_inference_mode(device, kind):
    model, x = lora_model(kind, device, bias=True, lora=dict(lora_bias=True)), inputs(device)
    safeq.patch(model)
    y = model(x)
    with torch.inference_mode():
        model.merge_adapter()
    run(model, x.requires_grad_(), ["fused"]).sum().backward()
    with torch.inference_mode():
        model.unmerge_adapter()
    assert torch.equal(model(x), y)
    model(x).sum().backward()


def test_a_failure_in_a_late_layer_leaves_no_layer_merged(device):
    model = with_lora(tiny_llama("nf4_nested", device), target_modules=["q_proj", "lm_head"])
    safeq.patch(model)
    batch = token_batch(device)
    before, y = copy.deepcopy(model.state_dict()), model(**batch).logits
    base = model.base_model.model.model.layers[1].self_attn.q_proj.base_layer
    base.forward = lambda x, forward=base.forward: forward(x)
    with pytest.raises(TypeError, match=r"layers\.1\.self_attn\.q_proj.*forward of its own"):
        model.merge_adapter()
    del base.forward
    assert not any(status.merged_adapters for status in model.get_layer_status())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model(**batch).logits, y)


@pytest.mark.parametrize("kind", ["nf4", "nf4_nested", "fp4", "int8"])
def test_an_adapter_a_hundredth_of_the_weight_survives(device, kind):
    model = lora_model(kind, device, shape=(256, 256))
    layer = projection(model)
    weight, up = exact_weight(layer.base_layer), layer.lora_B["default"].weight
    up.data *= 0.01 * weight.norm() / layer.get_delta_weight("default").norm().detach()
    delta = layer.get_delta_weight("default").detach().double()

    def surviving(result):
        return ((result.double() - weight) * delta).sum() / delta.square().sum()

    safeq.patch(model)
    if kind != "int8":
        assert surviving(stock_projection(copy.deepcopy(model))) < 0.5
    dense = safeq.merge(model, dtype=torch.bfloat16).proj
    assert 0.99 <= surviving(dense.weight) <= 1.01
    if kind == "nf4_nested":  # to the nearest: only a sum on a tie may differ from float64's
        assert (dense.weight != (weight + delta).bfloat16()).float().mean() < 1e-3
    else:  # stochastically, to a neighbour of the sum on the base as bfloat16 holds it
        exact = weight.bfloat16() + delta
        assert ((dense.weight - exact).abs() > exact.abs() * 2**-7).float().mean() < 1e-3


def test_disabling_or_switching_a_merged_adapter_unmerges_as_in_peft(device, kind):
    model, x, exact = merged(kind, device)
    layer = projection(model)
    with model.disable_adapter():
        assert_exact(run(model, x, ["base"]), exact_output(layer.base_layer, x))
    assert not layer.merged
    assert_exact(run(model, x, ["fused"]), exact)


@pytest.mark.filterwarnings("ignore:Already following adapters")
@pytest.mark.parametrize("config", [dict(use_dora=True), dict(lora_bias=True), dict(r=3)])
def test_merging_two_adapters(device, kind, config):
    model = lora_model(kind, device, bias=True, dtype=torch.float32)
    model.add_adapter("other", peft.LoraConfig(target_modules=["proj"], **config))
    randomize(model, "other", 0.05)
    model.base_model.set_adapter(["default", "other"])
    safeq.patch(model.eval())
    x = inputs(device, torch.float32)
    before = model(x)
    model.merge_adapter(["default"])
    model.merge_adapter()
    torch.testing.assert_close(model(x), before)
    model.unmerge_adapter()
    assert torch.equal(model(x), before)
    torch.testing.assert_close(safeq.merge(model)(x), before)


def test_a_merged_model_can_be_cast_copied_and_hooked(device, kind):
    model, x, exact = merged(kind, device)
    model = copy.deepcopy(model).half()
    projection(model).base_layer.register_forward_hook(lambda _, __, y: -y)
    assert_exact(run(model, x.half(), ["fused"]), -exact)
    assert_exact(safeq.merge(model, dtype=torch.half)(x.half()), -exact)


def test_unload_while_merged_keeps_the_effect(device, kind):
    model, x, exact = merged(kind, device)
    bare = model.unload()
    assert_exact(run(bare, x, ["fused"]), exact)
    with pytest.raises(RuntimeError, match=r"safeq\.merge"):
        safeq.unpatch(bare)
    second = with_lora(bare, target_modules=["proj"])
    exact += exact_output(projection(second), x) - exact_output(projection(second).base_layer, x)
    assert_exact(second(x), exact)
    second.merge_adapter()
    second.unmerge_adapter()
    assert_exact(safeq.merge(second, dtype=x.dtype)(x), exact)


def test_deleting_a_merged_adapter(device, kind):
    model, x, exact = merged(kind, device)
    with pytest.raises(ValueError, match=r"safeq\.merge"):
        model.delete_adapter("default")
    layer = projection(model)
    layer.delete_adapter("default")  # what transformers' own delete_adapter comes down to
    layer.unmerge()
    assert_exact(run(layer, x, ["fused"]), exact)


@pytest.mark.parametrize("way", ["save_pretrained", "dequantize"])
def test_what_transformers_makes_of_a_merged_model_has_the_adapter(device, kind, way, tmp_path):
    model = with_lora(tiny_llama(kind, device, dtype=torch.float32), target_modules="all-linear")
    safeq.patch(model)
    batch = token_batch(device, shape=(4, 32))
    with model.disable_adapter():
        without = model(**batch).logits
    effect = model(**batch).logits - without
    model.merge_adapter()
    model.save_pretrained(tmp_path / "adapter")
    assert len(peft.load_peft_weights(str(tmp_path / "adapter"))) == 28
    with pytest.raises(RuntimeError, match="unmerge_adapter"):
        model.load_state_dict(model.state_dict())
    if way == "dequantize":
        result = model.unload().dequantize()
    else:
        model.unload().save_pretrained(tmp_path / "base")
        assert safeq.patch(result := load_llama(tmp_path / "base", device)).findings == []
    assert 0.85 < ((result(**batch).logits - without) * effect).sum() / effect.square().sum() < 1.15


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel, torch.nn.Sequential])
def test_a_wrapped_model_merges(device, wrap):
    model, x, exact = merged("nf4", device)
    dense = safeq.merge(wrap(model))
    assert not any(type(m).__module__.startswith(("safeq", "peft")) for m in dense.modules())
    assert_exact(dense(x), exact)


def test_unpatching_a_merged_model_keeps_the_adapter(device, kind):
    model, x, exact = merged(kind, device)
    safeq.unpatch(model)
    assert not projection(model).merged
    assert_exact(exact_output(projection(model), x), exact, torch.float64)


def test_unpatch_refuses_when_an_inactive_adapter_is_merged(device):
    model = lora_model("nf4", device)
    model.add_adapter("other", peft.LoraConfig(target_modules=["proj"]))
    safeq.patch(model)
    model.merge_adapter(["other"])
    with pytest.raises(RuntimeError, match=r"safeq\.merge"):
        safeq.unpatch(model)
    assert projection(model).merged_adapters == ["other"]


@pytest.mark.filterwarnings("ignore:.*rounding errors")
def test_a_model_that_peft_merged_before_patch(device, kind):
    stock, x = lora_model(kind, device), inputs(device)
    stock.merge_adapter()
    model = copy.deepcopy(stock)
    safeq.patch(model)
    assert_exact(run(model, x, ["base"]), exact_output(projection(stock).base_layer, x))
    model.unmerge_adapter()
    stock.unmerge_adapter()
    assert_exact(run(model, x, ["fused"]), exact_output(projection(stock), x))


def test_safe_merge_refuses_nan_and_changes_nothing(device):
    model = lora_model("nf4", device)
    safeq.patch(model)
    layer = projection(model)
    layer.lora_A["default"].weight.data[0, 0] = torch.nan
    for method in model.merge_adapter, model.merge_and_unload:
        with pytest.raises(ValueError, match="NaN"):
            method(safe_merge=True)
    assert projection(model) is layer and not layer.merged


@pytest.mark.parametrize("how", ["merge", "merge_and_unload", "patched first", "not patched"])
def test_the_dense_model_survives_saving(device, kind, how, tmp_path):
    base, batch = tiny_llama(kind, device, dtype=torch.float32), token_batch(device)
    if how == "patched first":
        safeq.patch(base)
    model = with_lora(base, target_modules=["q_proj", "up_proj", "lm_head"]).eval()
    if how != "patched first":
        safeq.patch(model)
    before = model(**batch).logits
    if how == "not patched":
        safeq.unpatch(model)
    dense = safeq.merge(model) if how in ("merge", "not patched") else model.merge_and_unload()
    assert all(type(m).__module__.startswith(("torch", "transformers")) for m in dense.modules())
    torch.testing.assert_close(dense(**batch).logits, before)
    dense.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert not hasattr(loaded.config, "quantization_config")
    assert torch.equal(loaded(**batch).logits, dense(**batch).logits)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_the_dense_model_has_one_dtype_and_device(device, dtype):
    model = with_lora(tiny_llama("nf4", device), modules_to_save=["lm_head"])
    model.base_model.model.model.norm.float()
    dense = safeq.merge(model, dtype=dtype, device="cpu")
    assert {(p.dtype, p.device.type) for p in dense.parameters()} == {(dense.config.dtype, "cpu")}
    assert dense.config.dtype == (dtype or torch.bfloat16)
    assert dense.model.rotary_emb.inv_freq.dtype == torch.float32
    assert dense.float()(**token_batch()).loss.isfinite()


def test_a_merge_that_will_not_fit_changes_nothing(device, monkeypatch):
    model = with_lora(tiny_llama("nf4", device))
    safeq.patch(model)
    modules = list(model.modules())
    monkeypatch.setattr(placement, "free_bytes", lambda device: 100_000)
    for method in model.merge_and_unload, lambda: safeq.merge(model):
        with pytest.raises(torch.OutOfMemoryError, match='device="cpu"'):
            method()
    assert list(model.modules()) == modules


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
def test_a_containers_limit_decides_what_fits(tmp_path, monkeypatch):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": str(2**30)}
    files["sys/fs/cgroup/memory.current"] = str(2**30 - 1000)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(meters, "HostMeter", functools.partial(meters.HostMeter, tmp_path))
    with pytest.raises(torch.OutOfMemoryError, match="on cpu"):
        safeq.merge(lora_model())


def test_prompt_learning_is_refused_untouched(device):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(tiny_llama("nf4", device), config)
    modules = list(model.modules())
    with pytest.raises(TypeError, match="prompt"):
        safeq.merge(model)
    assert list(model.modules()) == modules


@pytest.mark.parametrize("patch_first", [False, True])
def test_other_methods_cannot_round_their_adapter_away(device, patch_first):
    model = tiny_llama("nf4", device)
    if patch_first:
        safeq.patch(model)
    model = peft.get_peft_model(model, peft.OFTConfig(target_modules=["q_proj"], oft_block_size=16))
    if not patch_first:
        safeq.patch(model)
    with pytest.raises(TypeError, match="loses most of it"):
        model.merge_adapter()
    safeq.unpatch(model)
    model.merge_adapter()
    assert all(status.merged_adapters for status in model.get_layer_status())
