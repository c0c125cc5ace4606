"""After any change, a graph is either still right, or captured again, or not used."""

import contextlib
import copy
import gc
import pickle
import re
import weakref

import pytest
import torch

import safeq
from safeq.graphs import cache, capture
from safeq.weights import current_weight
from tests.builders import quantized_layer, relative_error
from tests.graphs.models import (
    ROUNDING,
    assert_eager,
    assert_replayed,
    assert_same_step,
    assert_same_text,
    blocks,
    generation_of,
    gradients,
    padded_batch,
    pair,
    prompt,
    step,
    training_of,
    wrapper_of,
)
from tests.memory.counting import allocator_limited_to

pytestmark = pytest.mark.gpu


def projection(model):
    return blocks(model)[1].mlp.down_proj


def rescale(model):
    projection(model).scaling["default"] = 20.0


def tensor_scaling(model):
    projection(model).scaling["default"] = torch.tensor(20.0, device=model.device)


def edit_in_place(model):
    projection(model).lora_B["default"].weight.data.mul_(10)


def replace_data(model):
    weight = projection(model).lora_B["default"].weight
    weight.data = weight.data * 10


def replace_parameter(model):
    up = projection(model).lora_B["default"]
    up.weight = torch.nn.Parameter(up.weight.data * 10)


def add_adapter(model):
    torch.manual_seed(2)
    config = copy.deepcopy(model.peft_config["default"])
    config.init_lora_weights, config.r = False, 4
    model.add_adapter("other", config)
    model.set_adapter("other")


def replace_norm_data(model):
    weight = blocks(model)[1].input_layernorm.weight
    weight.data = weight.data * 2


def change_attribute(model):
    blocks(model)[1].self_attn.scaling *= 3


def replace_module(model):
    blocks(model)[1].mlp.act_fn = torch.nn.Tanh()


def replace_forward(model):
    blocks(model)[1].mlp.act_fn.forward = torch.tanh


def requantize(model):
    other = quantized_layer("nf4_nested", model.device, shape=(64, 128), dtype=torch.float32)
    projection(model).base_layer.weight = other.weight


CHANGES = [
    rescale,
    tensor_scaling,
    edit_in_place,
    replace_data,
    replace_parameter,
    add_adapter,
    replace_norm_data,
    change_attribute,
    replace_module,
    replace_forward,
    requantize,
]


@pytest.mark.parametrize("change", CHANGES)
def test_training_sees(device, change):
    models, batch = pair(device), padded_batch(device, (20, 9))
    before, _ = step(models[1], batch)
    for model in models:
        change(model)
    assert_same_step(*models, batch)
    assert relative_error(step(models[0], batch)[0], before) > 0.01
    assert_replayed(training_of(models[1]), replayed=4)


@pytest.mark.parametrize("change", CHANGES)
def test_generation_sees(device, change):
    models, inputs = [model.eval() for model in pair(device)], prompt(device)
    before, _ = assert_same_text(*models, inputs, max_new_tokens=2)
    for model in models:
        change(model)
    after, _ = assert_same_text(*models, inputs, max_new_tokens=2)
    assert relative_error(after.logits[1], before.logits[1]) > 0.01
    assert_replayed(generation_of(models[1]), replayed=2)


def test_modes_that_come_and_go_keep_their_graphs(device, repeatable):
    models, batch = pair(device, lora=dict(lora_dropout=0.2)), padded_batch(device, (56, 9))
    for _ in range(2):
        assert_same_step(*models, batch, tolerance=0)
        assert_same_step(*models, batch, tolerance=0, autocast=torch.bfloat16)
        for model in models:
            projection(model).lora_dropout.eval()
        assert_same_step(*models, batch, tolerance=0)
        for model in models:
            with model.eval().disable_adapter(), torch.no_grad():
                model(**batch)
            model.train()
    assert_replayed(training_of(model), replayed=12, captured=5)


def test_optimizer_steps_reach_graphs_captured_under_autocast(device, repeatable):
    models, batch = pair(device), padded_batch(device, (56, 9))
    for model in models:  # autocast caches the casts of a plain trainable Linear
        torch.manual_seed(2)
        blocks(model)[0].mlp.act_fn = torch.nn.Linear(128, 128).to(device)
    for _ in range(2):
        assert_same_step(*models, batch, tolerance=0, autocast=torch.bfloat16)
        for model in models:
            torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert_replayed(training_of(model), replayed=4, captured=2)


def test_a_cast_a_backend_and_an_attention_change_capture_again(device, repeatable):
    models, batch = pair(device), padded_batch(device, (56, 9))
    assert_same_step(*models, batch, tolerance=0)
    with safeq.use_backend("torch"):
        assert_same_step(*models, batch, tolerance=0)
    for model in models:
        model.set_attn_implementation("eager")
    assert_same_step(*models, batch, tolerance=0)
    assert_same_step(*(model.to(torch.bfloat16) for model in models), batch, tolerance=0)
    assert_replayed(training_of(model), replayed=8, captured=8)


def test_a_merged_adapter_generates_the_same_text(device):
    models = [model.eval() for model in pair(device)]
    assert_same_text(*models, prompt(device))
    for model in models:
        model.merge_adapter()
        edit_in_place(model)  # a merged adapter no longer reads its parameters
    assert_same_text(*models, prompt(device))
    assert_replayed(generation_of(model), replayed=10, captured=2)


def test_a_scalar_on_the_host_is_in_the_key(device):
    models, batch = pair(device), padded_batch(device, (20, 9))
    for model in models:
        activation = blocks(model)[1].mlp.act_fn
        activation.gain = torch.tensor(1.0)
        activation.forward = lambda x, module=activation: x * module.gain
    assert_same_step(*models, batch)
    for model in models:
        blocks(model)[1].mlp.act_fn.gain.fill_(3)
    assert_same_step(*models, batch)
    assert_replayed(training_of(model), replayed=4, captured=3)


def test_a_mask_edited_between_passes_is_read_again(device):
    models, batch = pair(device), padded_batch(device, (20, 20))
    mask = batch["attention_mask"] = torch.ones(2, 1, 20, 20, device=device).tril().bool()
    assert_same_step(*models, batch)
    mask.data[..., 10:, :5] = False
    assert_same_step(*models, batch)
    assert_replayed(training_of(models[1]), replayed=4, captured=2)


@pytest.mark.parametrize(
    "change", [replace_data, replace_norm_data, requantize, add_adapter, rescale]
)
def test_a_change_between_forward_and_backward_is_named(device, change):
    _, model = pair(device)
    loss = model(**padded_batch(device, (20, 9))).loss
    change(model)
    with pytest.raises(RuntimeError, match="between the forward and the backward pass"):
        loss.backward()


def test_a_norm_that_is_replaced_between_the_passes_does_not_reach_the_gradients(device):
    (eager, model), batch = pair(device), padded_batch(device, (20, 9))
    loss = model(**batch).loss
    norm = blocks(model)[1].input_layernorm
    norm.weight = torch.nn.Parameter(norm.weight * 2, requires_grad=False)
    model(**batch)  # which lets go of the old state
    loss.backward()
    assert relative_error(gradients(model), step(eager, batch)[1]) <= ROUNDING


def test_damaged_state_raises_instead_of_replaying(device):
    _, model = pair(device)
    batch = padded_batch(device, (20, 9))
    step(model, batch)
    projection(model).base_layer.weight.quant_state.absmax = None
    with pytest.raises(safeq.QuantStateError):
        step(model, batch)


def test_the_store_is_bounded_and_does_not_thrash(device, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 2)
    monkeypatch.setattr(cache, "PATIENCE", 3)
    models, captures = pair(device, num_hidden_layers=1), []
    for count in range(2, 9):
        assert_same_step(*models, padded_batch(device, [5] + [4] * count))
        captures.append(training_of(models[1]).captured)
    assert captures == [1, 2, 2, 2, 3, 3, 3]
    assert len(wrapper_of(models[1]).features.graphs.blocks[blocks(models[1])[0]].captured) == 2
    assert_eager(training_of(models[1]), "more than 2 shapes")


@pytest.fixture
def live_graphs(device, monkeypatch):
    alive, recorder = weakref.WeakSet(), capture.Recorder

    def tracked(*args, original=recorder.capture):
        graph = original(*args)
        alive.add(graph)
        return graph

    monkeypatch.setattr(recorder, "capture", tracked)
    return alive


def exercise(model, device):
    step(model.train(), padded_batch(device, (20, 9)))
    model.eval().generate(**prompt(device), max_new_tokens=3)


def test_unpatch_frees_every_graph_and_leaves_no_trace(device, live_graphs):
    eager, model = pair(device)
    report = safeq.patch(model, graphs=True)
    exercise(model, device)
    exercise(eager, device)
    assert len(live_graphs) == 5
    assert "replayed 2 block calls" in str(report) and "replayed 2 decoding steps" in str(report)
    safeq.unpatch(model)
    safeq.unpatch(eager)
    assert not live_graphs
    for ours, theirs in zip(model.modules(), eager.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
        assert len(ours._forward_pre_hooks) == len(theirs._forward_pre_hooks)
    assert blocks(model)[0]._gradient_checkpointing_func.func is torch.utils.checkpoint.checkpoint
    safeq.patch(model, graphs=True)
    exercise(model, device)
    assert_replayed(training_of(model), replayed=2)


def test_moving_the_model_frees_the_graphs(device, live_graphs):
    _, model = pair(device)
    exercise(model, device)
    model.to(device)
    assert len(live_graphs) == 5
    model.to(torch.bfloat16)
    assert not live_graphs


@pytest.mark.parametrize("is_scarce", [False, True])
def test_training_frees_what_generation_holds_if_it_may_need_it(device, live_graphs, is_scarce):
    _, model = pair(device)
    exercise(model, device)
    with allocator_limited_to(2**28) if is_scarce else contextlib.nullcontext():
        step(model.train(), padded_batch(device, (20, 9)))
    assert len(live_graphs) == 5 - is_scarce


def test_replaced_weights_are_let_go(device):
    _, model = pair(device)
    batch = padded_batch(device, (20, 9))
    step(model, batch)
    old = weakref.ref(current_weight(projection(model).base_layer).tables)
    requantize(model)
    step(model, batch)
    gc.collect()
    assert old() is None


def test_a_pickle_holds_only_the_options(device):
    _, model = pair(device)
    model.disable_input_require_grads()
    exercise(model, device)
    named = re.findall(rb"safeq\.(?:graphs|blocks)[\w.]*\n[\w.]+", pickle.dumps(model, protocol=2))
    assert set(named) == {b"safeq.blocks\nSavedOptions"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_graphs_of_its_own(device, duplicate):
    eager, model = pair(device)
    model.disable_input_require_grads()  # transformers' hook cannot be pickled
    exercise(model, device)
    twin = duplicate(model)
    edit_in_place(model)
    assert_same_text(eager.eval(), twin, prompt(device))
    assert_same_step(eager.train(), twin.train(), padded_batch(device, (20, 9)))
    assert wrapper_of(twin) is not wrapper_of(model)
    assert_replayed(training_of(twin), replayed=2)
    assert_replayed(generation_of(twin), replayed=5)
