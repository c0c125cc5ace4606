"""The five failures that users report most: each as stock shows it, and safeq's answer."""

import bitsandbytes as bnb
import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

import safeq
from tests.builders import (
    exact_output,
    lora_model,
    relative_error,
    tiny_llama,
    token_batch,
    with_lora,
)


def finding(report, code):
    (found,) = [finding for finding in report.findings if finding.code == code]
    assert not report.ok
    return found


def test_int8_layer_without_cb(device):
    def cleared():
        model = lora_model("int8", device, dtype=torch.float16, lora=dict(r=128))
        layer = model.base_model.model.proj
        exact = exact_output(layer, x)
        layer.base_layer.weight.CB = None
        return model, layer.base_layer, exact

    x = torch.randn(16, 128, device=device, dtype=torch.float16)
    model, _, exact = cleared()
    assert relative_error(model(x), exact) > 100  # today's stock quantizes the integers again

    model, base, exact = cleared()
    assert "CB" in finding(safeq.check(model), "irregular-state").message
    safeq.patch(model)
    assert relative_error(model(x), exact) < torch.finfo(torch.float16).eps

    base.weight = bnb.nn.Int8Params(base.weight.data, requires_grad=False)
    with pytest.raises(safeq.QuantStateError, match=r"proj\.base_layer\. SCB"):
        model(x)


def test_single_quantization_has_no_state2(device):
    model = lora_model("nf4", device, lora=dict(r=16))
    layer = model.base_model.model.proj
    with pytest.raises(AttributeError, match="'NoneType' object has no attribute 'absmax'"):
        _ = layer.base_layer.weight.quant_state.state2.absmax
    assert safeq.patch(model).findings == []
    x = torch.randn(2, 8, 128, device=device, dtype=torch.bfloat16)
    assert relative_error(model(x), exact_output(layer, x)) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("flagged", ["model", "block"])
def test_checkpointing_flag_set_by_hand(flagged, device):
    model, batch = with_lora(tiny_llama("nf4", device)).train(), token_batch(device)
    llama, calls = model.base_model.model.model, []
    llama.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    if flagged == "block":
        llama.layers[0].gradient_checkpointing = True
        with pytest.raises(AttributeError, match="_gradient_checkpointing_func"):
            model(**batch)
    else:
        llama.gradient_checkpointing = True
        model(**batch).loss.backward()
        assert len(calls) == 1  # nothing is recomputed, and nothing is said
    finding(safeq.check(model), "checkpointing-not-enabled")

    assert [f.code for f in safeq.patch(model).findings] == ["checkpointing-not-enabled"]
    assert safeq.check(model, batch).ok
    calls.clear()
    model(**batch).loss.backward()
    assert len(calls) == 2


def test_data_parallel_has_no_device(device):
    wrapped = nn.DataParallel(with_lora(tiny_llama("nf4", device)))
    with pytest.raises(AttributeError, match="'DataParallel' object has no attribute 'device'"):
        _ = wrapped.device
    assert "labels.device" in finding(safeq.check(wrapped), "data-parallel").fix


def test_several_visible_gpus_give_a_warning(monkeypatch):
    model = lora_model("nf4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    report = safeq.check(model)
    assert report.ok and [f.code for f in report.findings] == ["data-parallel"]


def test_no_loss_because_of_the_batch(device):
    model, batch = with_lora(tiny_llama("nf4", device)), token_batch(device)
    labels = batch.pop("labels")
    assert "has no `labels`" in finding(safeq.check(model, batch), "no-loss").message
    batch["label"] = labels
    with pytest.raises(TypeError, match="'NoneType' and 'int'"):
        model(**batch).loss / 4
    assert finding(safeq.check(model, batch), "no-loss").fix == "Rename `label` to `labels`."


def test_no_loss_because_it_was_assigned_late(device):
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = lora_model("nf4", device)

        def forward(self, x, labels=None):
            output = BaseModelOutput(last_hidden_state=self.inner(x))
            output.loss = (output.last_hidden_state - labels).square().mean()
            return output

    model, batch = Late(), dict(x=torch.randn(2, 128, device=device), labels=torch.zeros(()))
    assert "assigned after" in finding(safeq.check(model, batch), "no-loss").message
    model.forward = convert_outputs_to_fp32(model.forward)
    assert model(**batch).get("loss") is None
    assert "assigned after" in finding(safeq.check(model, batch), "no-loss").message
