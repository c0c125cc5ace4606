"""While adapters are merged in place, dense and quantized layers are in one state."""

import copy
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import safeq
from safeq.merging.in_place import DenseLora
from safeq.nn import merged
from tests.builders import (
    Projection,
    quantized_layer,
    relative_error,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.layers.paths import inputs
from tests.layers.test_state import pickled

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")

TARGETS = ["q_proj", "embed_tokens", "lm_head"]


class Network(nn.Module):
    """One layer of each kind that LoRA takes."""

    is_loaded_in_4bit = True

    def __init__(self, dtype):
        super().__init__()
        self.embed = nn.Embedding(16, 128, dtype=dtype)
        self.packed = quantized_layer("nf4", bias=True, dtype=dtype)
        self.conv = nn.Conv1d(96, 64, 1, dtype=dtype)
        self.linear = nn.Linear(64, 256, dtype=dtype)

    def forward(self, ids):
        return self.linear(self.conv(self.packed(self.embed(ids)).mT).mT)


def network(device="cpu", dtype=torch.bfloat16, patch_first=False, **lora):
    model = Network(dtype).to(device)
    if patch_first:
        safeq.patch(model)
    lora = dict(target_modules=["embed", "packed", "conv", "linear"]) | lora
    model = with_lora(model, **lora)
    for name, parameter in model.named_parameters():
        if "embedding_A" in name:
            parameter.data.normal_(0, 0.02)
    if not patch_first:
        safeq.patch(model)
    return model.eval()


def llama(device="cpu", **options):
    sizes = dict(dtype=torch.float32, num_hidden_layers=1)
    safeq.patch(model := tiny_llama("nf4", device, **sizes | options))
    return model


@torch.no_grad()
def output(model):
    device = next(model.parameters()).device
    if hasattr(model, "lm_head"):
        return model(**token_batch(device)).logits
    return model(torch.arange(16, device=device).view(2, 8))


def state_of(model):
    names = [[*m.merged_adapters] for m in model.modules() if "merged_adapters" in vars(m)]
    return names, copy.deepcopy(model.state_dict()), output(model)


def assert_state(model, expected):
    names, *tensors = state_of(model)
    assert names == expected[0]
    torch.testing.assert_close(tensors, list(expected[1:]), rtol=0, atol=0)


UNMERGES = {
    "unmerge_adapter": lambda model: model.unmerge_adapter(),
    "set_adapter": lambda model: model.set_adapter("default"),
    "disable_adapter": lambda model: model.disable_adapter()(output)(model),
}


@pytest.mark.filterwarnings("ignore:Adapter cannot be set")
@pytest.mark.parametrize("way", UNMERGES)
@pytest.mark.parametrize(("patch_first", "dora"), [(False, False), (True, True)])
def test_merge_cycles_restore_every_bit_of_dense_layers(device, way, patch_first, dora):
    model = network(device, patch_first=patch_first, use_dora=dora)
    before = state_of(model)
    for _ in range(2):
        model.merge_adapter()
        assert relative_error(output(model), before[2]) < 2 * torch.finfo(torch.bfloat16).eps
        for key, tensor in model.state_dict().items():
            assert not (key.endswith("base_layer.weight") and torch.equal(tensor, before[1][key]))
        UNMERGES[way](model)
        assert_state(model, before)


def test_a_weak_adapter_survives_a_merge_in_place_into_bfloat16(device):
    model = network(device)
    layer = model.base_model.model.linear
    layer.lora_B.default.weight.data *= 2e-3
    before, delta = layer.weight.detach().float(), layer.get_delta_weight("default").detach()
    model.merge_adapter()
    kept = ((layer.weight.float() - before) * delta).sum() / delta.square().sum()
    assert 0.9 < kept < 1.1


@pytest.mark.filterwarnings("ignore:Already following adapters")
def test_adapters_merged_one_by_one_come_out_together():
    model = network(dtype=torch.float32, target_modules=["packed", "linear"], lora_bias=True)
    model.add_adapter("dora", peft.LoraConfig(target_modules=["packed", "linear"], use_dora=True))
    model.base_model.set_adapter(["default", "dora"])
    before = state_of(model)
    model.merge_adapter(["default"])
    model.merge_adapter()
    torch.testing.assert_close(output(model), before[2])
    torch.testing.assert_close(output(safeq.merge(copy.deepcopy(model))), before[2])
    model.unmerge_adapter()
    assert_state(model, before)


def test_a_merged_dense_layer_survives_pickling_and_a_cast_and_keeps_later_edits():
    model = network(target_modules=["packed", "linear"], lora_bias=True)
    weight, bias = (p.detach().float() for p in model.linear.base_layer.parameters())
    model.merge_adapter()
    model = pickled(model).float()
    with pytest.raises(RuntimeError, match="unmerge_adapter"):
        model.linear.load_state_dict({"base_layer.weight": weight}, strict=False)
    model.linear.base_layer.bias.data += 1
    model.unmerge_adapter()
    assert torch.equal(model.linear.weight, weight)
    torch.testing.assert_close(model.linear.bias, bias + 1)


def test_multihead_attention_which_merges_on_every_call_trains_as_in_peft():
    layers = dict(packed=quantized_layer(), attention=nn.MultiheadAttention(8, 2))
    stock = with_lora(nn.ModuleDict(layers), target_modules=["attention"])
    safeq.patch(model := copy.deepcopy(stock))
    x = torch.randn(3, 8)
    for each in model, stock:
        each.attention(x, x, x)[0].square().sum().backward()
    gradients = [[p.grad for p in each.parameters() if p.requires_grad] for each in (model, stock)]
    assert len(gradients[0]) == 4
    torch.testing.assert_close(*gradients)


def test_unpatch_unmerges_dense_layers_and_leaves_peft_its_classes():
    model = network()
    before = state_of(model)
    model.merge_adapter()
    safeq.unpatch(model)
    assert not any("merge_backup" in vars(m) or isinstance(m, DenseLora) for m in model.modules())
    assert type(model) is peft.PeftModel
    safeq.patch(model)
    assert_state(model, before)


def test_unpatch_refuses_an_inactive_adapter_that_is_merged_into_a_dense_layer():
    model = network()
    model.add_adapter("other", peft.LoraConfig(target_modules=["linear"]))
    model.merge_adapter(["other"])
    before = state_of(model)
    with pytest.raises(RuntimeError, match=r"outputs of \S*linear"):
        safeq.unpatch(model)
    assert_state(model, before)


def ctrl_c_after(owner, name):
    """A real signal, each time that the function has returned."""
    function = getattr(owner, name)

    def interrupted(*args, **kwargs):
        result = function(*args, **kwargs)
        signal.raise_signal(signal.SIGINT)
        return result

    return mock.patch.object(owner, name, interrupted)


@pytest.fixture
def ctrl_c():
    """A process that was started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


POINTS = [(merged.MergeTarget, "_forget_merge"), (DenseLora, "switch_to")]


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("unmerge", [UNMERGES["unmerge_adapter"], safeq.unpatch])
def test_ctrl_c_waits_for_the_end_of_unmerging(ctrl_c, point, unmerge):
    model = network()
    before = state_of(model)
    model.merge_adapter()
    with ctrl_c_after(*point), pytest.raises(KeyboardInterrupt):
        unmerge(model)
    safeq.patch(model)
    assert_state(model, before)


@pytest.mark.parametrize("point", [POINTS[0], (DenseLora, "merge")])
def test_ctrl_c_undoes_a_merge_in_place(ctrl_c, point):
    model = network()
    before = state_of(model)
    with ctrl_c_after(*point), pytest.raises(KeyboardInterrupt):
        model.merge_adapter()
    assert_state(model, before)


def test_an_error_in_the_last_layer_leaves_every_layer_merged():
    model = network()
    unmerged = state_of(model)
    model.merge_adapter()
    before = state_of(model)
    with (
        mock.patch.object(model.linear, "unmerge", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        model.unmerge_adapter()
    assert_state(model, before)
    model.unmerge_adapter()
    assert_state(model, unmerged)


def test_ctrl_c_between_the_two_rollbacks_of_a_merge_loses_no_adapter(ctrl_c):
    """By then the adapter layers are gone, so the weights must keep what was rounded in."""
    model = network(dtype=torch.float32)
    expected = output(safeq.merge(copy.deepcopy(model), quantized=True))
    with ctrl_c_after(ExitStack, "pop_all"), pytest.raises(KeyboardInterrupt):
        safeq.merge(model, quantized=True)
    assert torch.equal(output(safeq.merge(model, quantized=True)), expected)


def test_signals_are_left_alone_outside_the_main_thread():
    model, errors = network(), []
    with mock.patch.object(threading, "excepthook", errors.append):
        (thread := threading.Thread(target=model.merge_adapter)).start()
        thread.join()
    assert not errors and model.linear.merged


SAVES = {
    "save_pretrained": lambda model, folder: model.save_pretrained(folder),
    "state_dict": lambda model, folder: model.save_pretrained(
        folder, state_dict=model.state_dict()
    ),
}


@pytest.mark.parametrize("way", SAVES)
@pytest.mark.parametrize(
    "lora", [dict(target_modules=TARGETS), dict(lora_bias=True, bias="all")], ids=["head", "bias"]
)
def test_an_adapter_saved_while_merged_is_the_same_file(device, way, lora, tmp_path):
    model = with_lora(llama(device, attention_bias=True), **lora)
    model.save_pretrained(tmp_path / "unmerged")
    model.merge_adapter()
    before = state_of(model)
    SAVES[way](model, tmp_path / "merged")
    assert_state(model, before)
    found, expected = (peft.load_peft_weights(str(tmp_path / n)) for n in ("merged", "unmerged"))
    assert any("base_layer" in key for key in expected)
    for tensors in found, peft.get_peft_model_state_dict(model):
        torch.testing.assert_close(tensors, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_a_quantized_head_is_saved_without_the_merged_adapter(device, kind):
    model = llama(device)
    model.lm_head = quantized_layer(kind, device, shape=model.lm_head.weight.shape)
    model.is_loaded_in_8bit = kind == "int8"
    safeq.patch(model := with_lora(model, target_modules=["lm_head"]))
    expected = copy.deepcopy(peft.get_peft_model_state_dict(model))
    model.merge_adapter()
    assert any(key.endswith("lm_head.base_layer.weight") for key in expected)
    torch.testing.assert_close(peft.get_peft_model_state_dict(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_dora_on_an_unloaded_merge_merges_to_the_same_model(device, kind):
    model = Projection(quantized_layer(kind, device, dtype=torch.float32))
    safeq.patch(first := with_lora(model, target_modules=["proj"]))
    first.merge_adapter()
    second, x = with_lora(first.unload(), target_modules=["proj"], use_dora=True), inputs(device)
    expected = second(x := x.float())
    torch.testing.assert_close(safeq.merge(copy.deepcopy(second))(x), expected)
    second.merge_adapter()
    torch.testing.assert_close(second(x), expected)


def test_a_parent_that_mentions_the_weight_and_calls_the_layer_merges():
    class Parent(Projection):
        def forward(self, x):
            return self.proj(x) + self.proj.weight.new_zeros(1, dtype=x.dtype)

    layer, x = quantized_layer(dtype=torch.float32), inputs("cpu", torch.float32)
    safeq.patch(model := with_lora(Parent(layer), target_modules=["proj"]))
    expected = model(x)
    torch.testing.assert_close(safeq.merge(model)(x), expected)


@pytest.mark.slow
def test_a_pickled_layer_unmerges_and_merges_in_a_process_that_never_patches(tmp_path):
    safeq.patch(model := with_lora(Projection(quantized_layer()), target_modules=["proj"]))
    layer = model.base_model.model.proj
    before = layer.base_layer.weight.data.clone()
    layer.merge()
    torch.save((layer, before, layer.base_layer.weight.data.clone()), tmp_path / "layer.pt")
    code = """
import sys, pytest, torch, safeq.nn
assert "safeq.merging" not in sys.modules
with pytest.raises(RuntimeError, match="safeq.patch"):
    safeq.nn.lora.Linear4bit.merge(None)
layer, before, after = torch.load(sys.argv[1], weights_only=False)
assert not before.equal(after)
layer.unmerge()
assert layer.base_layer.weight.data.equal(before)
layer.merge()
assert layer.base_layer.weight.data.equal(after)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "layer.pt"], check=True)
