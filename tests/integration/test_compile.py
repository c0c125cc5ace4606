import copy

import peft
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import safeq
from safeq import backends
from tests.builders import (
    exact_output,
    lora_model,
    quantized_layer,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.layers.paths import assert_exact, inputs, projection, randomize


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model, device, **options):
    """Inductor on a GPU. On a CPU its C++ builds take minutes, so the traced graphs run as is."""
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    return torch.compile(model, backend=counter, **{"fullgraph": True} | options), counter


def compiling_only_if(allowed):
    return torch.compiler.set_stance("default" if allowed else "fail_on_recompile")


def calls_safeq(counter):
    return any("safeq" in str(node.target) for node in counter.graphs[-1].graph.nodes)


@pytest.mark.parametrize("kind", ["nf4", "fp4_nested", "nf4_bf16store", "int8", "int8_warm"])
def test_forward_and_backward_with_dynamic_lengths(device, kind):
    model = lora_model(kind, device, bias=True)
    safeq.patch(model)
    layer = projection(model)
    function, counter = compiled(layer, device, dynamic=True)
    for length in 9, 20, 301:
        x = inputs(device, shape=(2, length, 128)).requires_grad_()
        leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
        upstream = inputs(device, shape=(2, length, 96))
        with backends.record() as kernels, compiling_only_if(length == 9):
            y = function(x)
        exact = exact_output(layer, x)
        got = y, *torch.autograd.grad(y, leaves, upstream)
        wanted = exact, *torch.autograd.grad(exact, leaves, upstream.double())
        for pair in zip(got, wanted, strict=True):
            assert_exact(*pair)
        assert kernels
    assert calls_safeq(counter)


@pytest.mark.slow
def test_a_whole_model_compiles_to_one_graph(device):
    model = tiny_llama("nf4_nested", device, dtype=torch.float32, num_hidden_layers=1)
    model = with_lora(model, task_type="CAUSAL_LM").train()
    trainable = [p for p in model.parameters() if p.requires_grad]

    def step(model, length):
        loss = model(**token_batch(device, shape=(2, length)), use_cache=False).loss
        return loss, *torch.autograd.grad(loss, trainable)

    stock = {length: step(model, length) for length in (12, 19)}
    safeq.patch(model)
    function, counter = compiled(model, device, dynamic=True)
    for length, expected in stock.items():
        with compiling_only_if(length == 12):
            torch.testing.assert_close(step(function, length), expected)
    assert calls_safeq(counter)


def test_dropout_under_compiled_checkpointing_reuses_its_mask(device):
    model, x = lora_model("nf4", device, lora=dict(lora_dropout=0.5)).train(), inputs(device)
    safeq.patch(model)
    layer = projection(model)
    function, _ = compiled(lambda x: checkpoint(layer, x, use_reentrant=False), device)
    y = function(x)
    assert not torch.equal(function(x), y)
    # The adapter's term is linear in B, so <dB, B> = <dY, term> holds only under the same mask.
    term = y.detach() - exact_output(layer.base_layer, x)
    y.backward(term.to(y.dtype))
    up = layer.lora_B["default"].weight
    assert_exact((up.grad * up).sum(), term.square().sum())


def test_adapter_changes_reach_the_compiled_layer(device):
    model, x = lora_model("nf4", device), inputs(device)
    model.add_adapter("other", peft.LoraConfig(target_modules=["proj"], r=4))
    randomize(model, "other", 0.1)
    safeq.patch(model)
    layer = projection(model)
    function, _ = compiled(layer, device)
    for change in (
        lambda: None,
        lambda: layer.set_scale("default", 4),
        lambda: layer.set_scale("default", 2.5),
        lambda: model.base_model.set_adapter(["default", "other"]),
        model.merge_adapter,
        model.unmerge_adapter,
        model.base_model.disable_adapter_layers,
    ):
        change()
        if not layer.merged:  # merging must leave the output as it was
            exact = exact_output(layer, x)
        assert_exact(function(x), exact)


@pytest.mark.parametrize("kind", ["nf4", "nf4_nested", "int8"])
def test_weight_changes_reach_the_compiled_layer(device, kind):
    layer, x = quantized_layer(kind, device), inputs(device)
    safeq.patch(layer)
    function, _ = compiled(layer, device)
    function(x)
    donors = [quantized_layer(kind, device, seed=seed) for seed in (7, 8, 9)]
    layer.load_state_dict(donors[0].state_dict())
    assert_exact(function(x), exact_output(donors[0], x))
    layer.weight = donors[1].weight
    safeq.patch(layer)  # as the error under fullgraph asks
    assert_exact(function(x), exact_output(donors[1], x))
    layer.weight.data = donors[2].weight.data
    if kind == "int8":
        layer.weight.CB, layer.weight.SCB = layer.weight.data, donors[2].weight.SCB
    else:
        layer.weight.quant_state = copy.deepcopy(donors[2].weight.quant_state)
    assert_exact(function(x), exact_output(donors[2], x))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_damage_stops_the_compiled_layer(device, fullgraph):
    layer, x = quantized_layer("nf4_nested", device), inputs(device)
    safeq.patch(layer)
    function, _ = compiled(layer, device, fullgraph=fullgraph)
    function(x)
    layer.weight.quant_state.state2 = None
    error = torch._dynamo.exc.Unsupported if fullgraph else safeq.QuantStateError
    with pytest.raises(error, match=r"quantization state|state2"):
        function(x)


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_a_weight_swapped_under_a_merged_adapter_reaches_the_compiled_layer(device, kind):
    model, x = lora_model(kind, device), inputs(device)
    safeq.patch(model)
    model.merge_adapter()
    model = copy.deepcopy(model)
    layer, donor = model.base_model.model.proj, quantized_layer(kind, device, seed=7)
    assert torch.equal(compiled(layer, device)[0](x), layer(x))
    function, _ = compiled(layer, device, fullgraph=False)
    function(x)
    weight = layer.base_layer.weight
    weight.data = donor.weight.data
    if kind == "int8":
        weight.CB, weight.SCB = donor.weight.CB, donor.weight.SCB
    else:
        weight.quant_state = donor.weight.quant_state
    assert_exact(function(x), exact_output(donor, x))
