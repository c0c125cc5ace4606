"""Everything that peft lets a user do with adapters, on a patched layer and its stock twin."""

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

import safeq
from safeq.graphs.key import linear_key
from tests.builders import (
    exact_output,
    lora_model,
    relative_error,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.layers.paths import assert_exact, inputs, operations, projection, randomize, run


@pytest.fixture(params=["nf4_nested", "fp4", "int8"])
def kind(request):
    return request.param


def patched(kind, device, **options):
    model = lora_model(kind, device, **options)
    safeq.patch(model)
    return model


def add(model, name, **config):
    model.add_adapter(name, peft.LoraConfig(target_modules=["proj"], **config))
    randomize(model, name, 0.05)


def assert_right(model, device, path="fused"):
    x = inputs(device)
    assert_exact(run(model, x, [path]), exact_output(projection(model), x))


def test_adding_switching_combining_and_deleting(device, kind):
    model = patched(kind, device)
    add(model, "other", r=5, lora_alpha=3, use_rslora=True)
    for active in ["default"], ["other"], ["default", "other"]:
        model.base_model.set_adapter(active)
        assert_right(model, device)
    model.delete_adapter("default")
    assert_right(model, device)
    with model.disable_adapter():
        assert_right(model, device, "base")
    model.delete_adapter("other")
    layer, x = projection(model), inputs(device)  # a PeftModel without adapters cannot be called
    assert_exact(run(layer, x, ["base"]), exact_output(layer.base_layer, x))


def test_several_adapters_each_get_their_gradient(device, kind):
    model, x = patched(kind, device), inputs(device)
    add(model, "other", r=16, lora_alpha=3)
    model.base_model.set_adapter(["default", "other"])
    trainable = [p for p in model.parameters() if p.requires_grad]
    upstream = inputs(device, shape=(2, 8, 96))
    got = torch.autograd.grad(run(model, x, ["fused"]), trainable, upstream)
    exact = torch.autograd.grad(exact_output(projection(model), x), trainable, upstream.double())
    assert len(got) == 4
    for pair in zip(got, exact, strict=True):
        assert_exact(*pair)


def test_several_adapters_with_dropout_draw_separate_masks(device):
    model = patched("nf4", device, lora=dict(lora_dropout=0.5))
    add(model, "other", lora_dropout=0.5)
    model.base_model.set_adapter(["default", "other"])
    assert "through peft" in str(safeq.patch(model.train()))
    run(model, inputs(device), ["base"])
    assert_right(model.eval(), device)


def test_dropout_follows_the_dropout_module(device, kind):
    model, x = patched(kind, device, lora=dict(lora_dropout=0.5)).train(), inputs(device)
    assert not torch.equal(run(model, x, ["fused"]), run(model, x, ["fused"]))
    projection(model).lora_dropout["default"].p = 0.0  # as TRL disables it
    assert_right(model, device)


def test_rescaling(device, kind):
    model, x = patched(kind, device), inputs(device)
    before = model(x)
    with rescale_adapter_scale(model, 5.0):
        assert_right(model, device)
        assert relative_error(model(x), before) > 0.1
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("rank", [4, 8, 16])
@pytest.mark.parametrize("tensor_scaling", [False, True])
def test_hotswap(device, tmp_path, rank, tensor_scaling):
    donor, x = lora_model("nf4", device, lora=dict(r=rank, lora_alpha=40)), inputs(device)
    donor.save_pretrained(tmp_path)
    model = patched("nf4", device)
    model(x)
    if tensor_scaling:
        prepare_model_for_compiled_hotswap(model)
    hotswap_adapter(model, str(tmp_path), "default", torch_device=str(device))
    assert_exact(run(model, x, ["fused"]), exact_output(projection(donor), x))


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize("bias", [False, True])
def test_lora_bias(device, kind, bias):
    model, x = patched(kind, device, bias=bias, lora=dict(lora_bias=True)), inputs(device)
    layer, upstream = projection(model), inputs(device, shape=(2, 8, 96))
    extra = layer.lora_B["default"].bias
    y = run(model, x, ["fused"])
    assert_exact(y, exact_output(layer, x) + 2 * extra.double())
    y.backward(upstream)
    assert_exact(extra.grad, 2 * upstream.double().sum((0, 1)))


def test_patterns_and_modules_to_save(device):
    config = dict(
        rank_pattern={"q_proj": 3},
        alpha_pattern={"v_proj": 64},
        modules_to_save=["lm_head"],
    )
    stock, model = (tiny_llama("nf4", device, dtype=torch.float32) for _ in range(2))
    safeq.patch(model)
    results = []
    for candidate, fused in (stock, 0), (model, 4):
        torch.manual_seed(0)
        candidate = with_lora(candidate, **config)
        with operations() as seen:
            candidate(**token_batch(device)).loss.backward()
        assert seen.count("fused") == fused
        results.append([p.grad for p in candidate.parameters() if p.requires_grad])
    assert len(results[0]) == 9
    torch.testing.assert_close(*results)


def test_other_peft_methods_run_over_the_patched_base(device):
    config = peft.IA3Config(init_ia3_weights=False)
    model = peft.get_peft_model(tiny_llama("nf4", device, dtype=torch.float32), config)
    stock = model(**token_batch(device)).logits
    assert "through peft (peft.tuners.ia3" in str(safeq.patch(model))
    with operations() as seen:
        torch.testing.assert_close(model(**token_batch(device)).logits, stock)
    assert seen == ["base"] * 14


@pytest.mark.parametrize("rows", [1, 40, 300])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_an_untrained_adapter_equals_disable_adapter_bit_for_bit(device, kind, rows, dropout):
    model = patched(kind, device, bias=True, lora=dict(trained=False, lora_dropout=dropout))
    x = inputs(device, shape=(rows, 128))
    y = run(model.train(), x, ["fused"])
    with model.disable_adapter(), torch.no_grad():
        assert torch.equal(run(model, x, ["base"]), y)


@pytest.mark.parametrize(
    "child", ["", "base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"]
)
@pytest.mark.parametrize(
    "hook", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_hooks_fire(device, child, hook):
    model, x, calls = patched("nf4", device), inputs(device).requires_grad_(), []
    module = projection(model).get_submodule(child)
    with getattr(module, f"register_{hook}")(lambda *_: calls.append(1)):
        run(model, x, ["base" if child else "fused"]).sum().backward()
    assert calls == [1]
    assert_right(model, device)


def test_global_hooks_and_replaced_forwards_are_honoured(device):
    model, x, called = patched("nf4", device), inputs(device), []
    layer = projection(model)
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: called.append(m)):
        model(x)
    assert layer.base_layer in called and layer.lora_B["default"] in called
    layer.lora_A["default"].forward = lambda x: x.new_zeros(*x.shape[:-1], 8)
    assert_exact(run(model, x, ["base"]), exact_output(layer.base_layer, x))


def test_the_replay_key_changes_with_whatever_a_graph_bakes_in(device):
    model = patched("nf4", device, bias=True, lora=dict(lora_dropout=0.1)).train()
    layer = projection(model)
    base, up = layer.base_layer, layer.lora_B["default"]
    add(model, "other")
    keys = [linear_key(layer)]
    with torch.no_grad():
        up.weight.mul_(2)  # a graph reads values afresh
    assert linear_key(layer) == keys[0]
    old = up.weight.data, base.bias.data  # so that their addresses are not reused
    for change in (
        model.eval,
        lambda: layer.set_scale("default", 3),
        lambda: layer.scaling.update(default=torch.tensor(7.0)),
        lambda: layer.scaling["default"].fill_(8.0),
        lambda: setattr(up.weight, "data", old[0].clone()),
        lambda: setattr(base.bias, "data", old[1].clone()),
        lambda: up.weight.requires_grad_(False),
        lambda: setattr(base, "compute_dtype", torch.float32),
        lambda: setattr(base.weight, "data", base.weight.data.clone()),
        lambda: model.set_adapter("other"),
        model.base_model.disable_adapter_layers,
        lambda: (model.base_model.enable_adapter_layers(), model.merge_adapter()),
    ):
        change()
        keys.append(linear_key(layer))
    assert len(set(keys)) == len(keys) and all(isinstance(key, tuple) for key in keys)
    base.register_forward_hook(lambda *_: None)
    assert "hooked" in linear_key(layer)
