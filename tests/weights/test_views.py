"""The public constructor's checks, and weights that are overwritten in place."""

import copy
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch.optim import swa_utils

import safeq
from safeq import QuantizedWeight, QuantStateError
from safeq.weights import current_weight
from safeq.weights.bnb.tracking import watch_of
from tests.builders import FORMATS, exact_weight, lora_model, quantized_layer, relative_error
from tests.weights.test_guarded import patched, unpickled
from tests.weights.test_state import applied

every_format = pytest.mark.parametrize("kind", FORMATS)

MISFITS = {
    "too short": lambda t: t[:-1],
    "too long": lambda t: torch.cat([t, t]),
    "another dtype": lambda t: t.half(),
    "another device": lambda t: t.to("meta"),
    "strided": lambda t: t.repeat_interleave(2)[::2],
    "a matrix": lambda t: t[None],
    "missing": lambda t: None,
}


@pytest.mark.parametrize("kind", ["nf4", "fp4_nested", "int8"])
def test_the_constructor_refuses_tensors_that_do_not_fit(kind, device):
    weight = QuantizedWeight.from_layer(quantized_layer(kind, device))
    parts = dict(data=weight.data, scales=weight.scales, tables=weight.tables)
    rebuilt = QuantizedWeight(weight.format, **parts)
    assert torch.equal(safeq.dequantize(rebuilt), safeq.dequantize(weight))
    for name, tensor in parts.items():
        for misfit in MISFITS.values() if tensor is not None else ():
            with pytest.raises((TypeError, ValueError), match=name):
                QuantizedWeight(weight.format, **parts | {name: misfit(tensor)})
    for change in dict(blocksize=48), dict(kind="int3"), dict(in_features=0), dict(layout="col"):
        with pytest.raises(ValueError, match="no kernel reads"):
            QuantizedWeight(weight.format._replace(**change), **parts)


def tensors_of(layer):
    if hasattr(layer, "state"):
        return [layer.weight, layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB]
    state = layer.weight.quant_state
    second = [state.offset, state.state2.absmax, state.state2.code] if state.nested else []
    return [layer.weight, state.absmax, state.code, *second]


@every_format
@pytest.mark.parametrize("way", ["tensors", ".data", "inference_mode"])
@pytest.mark.parametrize("first", [lambda m: m, copy.deepcopy, unpickled, torch.nn.Module.cpu])
def test_a_whole_weight_copied_in_place_is_followed(kind, way, first, device):
    with torch.inference_mode(way == "inference_mode"):
        layer, other = (quantized_layer(kind, device, seed=s, dtype=torch.float32) for s in (0, 7))
        safeq.patch(layer)
        layer = first(layer).to(device)
        applied(layer)
        for mine, new in zip(tensors_of(layer), tensors_of(other), strict=True):
            (mine.data if way == ".data" else mine).copy_(new.data)
        assert relative_error(applied(layer), exact_weight(other)) < 1e-6
        assert [f.code for f in safeq.check(layer).findings] == ["nothing-trainable"]


@pytest.mark.parametrize("kind", ["nf4", "nf4_nested"])
@pytest.mark.parametrize("unpatch", [False, True])
def test_shared_tables_are_saved_as_tensors_of_their_own(kind, unpatch, device, tmp_path):
    layer, stock = patched(kind, device), quantized_layer(kind, device, bias=True).state_dict()
    if unpatch:
        safeq.unpatch(layer)
    save_model(layer, tmp_path / "layer")
    torch.testing.assert_close(load_file(tmp_path / "layer"), stock, check_device=False)


def test_layers_that_share_a_weight_stay_validated(device):
    model = torch.nn.Sequential(*(quantized_layer("nf4_nested", device) for _ in range(2)))
    model[1].weight = model[0].weight
    safeq.patch(model)
    views = [current_weight(layer) for layer in model]
    assert [current_weight(layer) for layer in model] == views


def test_copying_into_a_state_dict_misses_the_offset_and_is_refused(device):
    layer, other = patched("nf4_nested", device), patched("nf4_nested", device, seed=7).state_dict()
    for key, tensor in layer.state_dict().items():
        if "quant_state" not in key:
            tensor.copy_(other[key])
    with pytest.raises(QuantStateError, match="nested_offset"):
        applied(layer)


@pytest.mark.parametrize("kind", ["nf4_bf16store", "nf4", "int8"])
@pytest.mark.parametrize("then", [lambda m: m, copy.deepcopy])
def test_arithmetic_on_packed_bytes_is_refused(kind, then, device):
    # Large enough that some bytes, read as bfloat16, are NaN.
    model, x = lora_model(kind, device, shape=(1024, 128)), torch.ones(1, 128, device=device)
    safeq.patch(model)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.95))
    average.update_parameters(model)  # the first update only copies
    assert torch.equal(average(x), model(x))
    average.update_parameters(model)
    assert_refused_soon(then(average), x)


def assert_refused_soon(model, x):
    """A CPU refuses the next call. A GPU is not waited for, and copies on every fourth."""
    with pytest.raises(QuantStateError, match="moving average"):
        for _ in range(5 if x.is_cuda else 1):
            model(x).sum().item()


@pytest.mark.parametrize("kind", ["nf4_bf16store", "nf4_nested", "int8"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled])
def test_a_moving_average_through_data_is_refused(kind, duplicate, device):
    layers = (quantized_layer(kind, device, shape=(128, 128), seed=seed) for seed in range(6))
    safeq.patch(student := torch.nn.Sequential(*layers))
    teacher, x = duplicate(student), torch.ones(1, 128, device=device)
    views = [current_weight(layer) for layer in teacher]
    for _ in range(9):
        assert torch.equal(teacher(x), student(x))
    assert [current_weight(layer) for layer in teacher] == views
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.data.copy_(0.9 * slow.data + 0.1 * fast.data)
    assert_refused_soon(teacher, x)


def test_an_edit_through_data_is_neither_merged_nor_saved_in_silence(device):
    safeq.patch(model := lora_model("nf4", device))
    model.proj.base_layer.weight.data[::3] ^= 1
    with pytest.raises(QuantStateError, match="moving average"):
        safeq.merge(model)
    with pytest.warns(UserWarning, match="damaged layer.*moving average"):
        model.state_dict()


@pytest.mark.gpu
def test_a_sentinel_never_waits_and_stays_out_of_a_capture(device):
    layer, x = patched("nf4_nested", device), torch.ones(1, 128, device=device).bfloat16()
    expected, graph = layer(x), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [layer(x) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        outputs += [layer(x) for _ in range(5)]
    graph.replay()
    assert all(torch.equal(y, expected) for y in outputs)
    layer.weight.data[0] ^= 1
    graph.replay()
    torch.cuda.synchronize()
    sentinel = watch_of(layer).sentinel
    assert sentinel.expected == sentinel.seen  # the graph has no copy in it
    assert_refused_soon(layer, x)


@pytest.mark.parametrize("patched_first", [False, True])
def test_a_weight_that_zero_3_gathers_is_not_kept(patched_first, device):
    """DeepSpeed keeps the parameter, and swaps its data between the whole weight and nothing."""
    layer = quantized_layer("nf4_bf16store", device, dtype=torch.float32)
    exact, whole = exact_weight(layer), layer.weight.data.clone()
    if patched_first:
        safeq.patch(layer)
    layer.weight.ds_id, layer.weight.data = 0, whole.new_empty(0)
    if not patched_first:
        assert "ZeRO-3" in str(safeq.patch(layer))
    tables = []
    for _ in range(2):
        layer.weight.data = whole.clone()
        gathered = weakref.ref(layer.weight.untyped_storage())
        assert relative_error(applied(layer), exact) < 1e-6
        tables.append(current_weight(layer).tables)
        layer.weight.data = whole.new_empty(0)
        assert gathered() is None
    assert tables[0] is tables[1]  # validated once


@every_format
def test_check_sees_one_byte_changed_through_data(kind, device):
    layer = patched(kind, device)
    layer.weight.data.view(-1).view(torch.uint8)[3] ^= 1
    assert "edited-in-place" in [finding.code for finding in safeq.check(layer).findings]
    safeq.unpatch(layer)
    assert safeq.patch(layer).ok  # the remedy for a deliberate edit


@every_format
def test_a_warm_lookup_makes_two_python_calls(kind, device):
    layer, calls = patched(kind, device), []
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    for _ in range(4):
        current_weight(layer)
    sys.setprofile(before)
    if device.type == "cuda":  # one in four starts its sentinel's copy
        start = calls.index("refresh")
        del calls[start : [*calls, "current_weight"].index("current_weight", start)]
    assert calls == ["current_weight", "signature"] * 4
