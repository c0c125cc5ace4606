"""A hook in place of a method behaves as that method does, under whatever other libraries do."""

import copy
import functools
import inspect
import io
import pickle
import types
from functools import partial

import accelerate
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module

import safeq
from safeq.blocks import model as wrappers
from safeq.graphs.capture import NotReplayable
from safeq.graphs.key import StateReader
from safeq.nn.optimization import Method
from tests.graphs.models import base_model, generation_of, padded_batch, pair, prompt, training_of

CPU = torch.device("cpu")
IDS = padded_batch(CPU, (5, 5))["input_ids"]


@pytest.fixture
def calls(monkeypatch):
    """The modules whose hook has run. Every model, stack, block, MLP and norm gets one."""
    called = []

    class Noting:
        def __init__(self, model, stacks):
            kinds = "ForCausalLM", "LlamaModel", "Layer", "MLP", "Norm"
            names = {module: type(module).__name__ for module in model.modules()}
            self.modules = [m for m in names if names[m].endswith(kinds) and "Llama" in names[m]]

        def methods(self):
            def noted(module, stock, *args, **kwargs):
                called.append(module)
                return stock(*args, **kwargs)

            return [Method(module, "forward", partial(noted, module)) for module in self.modules]

        def describe(self):
            return ()

    monkeypatch.setattr(wrappers, "Dedup", Noting)
    return called


@pytest.fixture
def model(calls):
    model = base_model(CPU, num_hidden_layers=1)
    safeq.patch(model, fuse=False)
    return model


def test_it_shows_the_methods_name_code_and_signature(model):
    stock = types.MethodType(type(model).forward, model)
    assert inspect.signature(model.forward) == inspect.signature(stock)
    assert inspect.signature(model.forward.__func__) == inspect.signature(stock.__func__)
    for name in "__name__", "__code__", "__self__":
        assert getattr(model.forward, name) == getattr(stock, name)


def test_under_accelerates_mixed_precision_a_copy_runs_its_own_weights(model, calls):
    expected = model(IDS).logits
    forget = functools.partial(accelerate.state.AcceleratorState._reset_state, True)
    forget()  # an earlier test's trainer may have chosen the GPU
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        model.is_loaded_in_4bit = False  # accelerate would look for its GPU
        accelerator.prepare_model(model, device_placement=False)
        twin = copy.deepcopy(model)
        twin.lm_head.weight.data.zero_()
        assert not twin(IDS).logits.any() and model(IDS).logits.any()
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        forget()
    calls.clear()
    assert torch.equal(model(IDS).logits, expected) and calls.count(model) == 1


@pytest.mark.parametrize("first", ["safeq", "accelerate"])
def test_accelerates_device_hooks_outlive_it(model, calls, first):
    mlp, expected = model.model.layers[0].mlp, model(IDS).logits
    if first == "accelerate":
        safeq.patch(model, dedup=False, fuse=False)
    add_hook_to_module(mlp, AlignDevicesHook(CPU))
    for dedup in True, False:
        safeq.patch(model, dedup=dedup, fuse=False)
        assert torch.equal(model(IDS).logits, expected)
    remove_hook_from_module(mlp)
    assert type(mlp.forward) is types.MethodType


def test_a_pickle_or_a_copy_of_a_block_holds_no_more_than_the_block(model, calls):
    block = model.model.layers[0]
    assert b"lm_head" not in pickle.dumps(block.mlp)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in copy.deepcopy(model), loaded:
        calls.clear()
        twin(IDS)
        assert len(calls) == 7 and set(calls) <= set(twin.modules())


def test_a_replica_of_data_parallel_has_none(model):
    replica = model.model.norm._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_a_compiled_model_goes_past_them(model, calls):
    torch.compiler.reset()
    norm, x = model.model.norm, torch.randn(2, model.config.hidden_size)
    for compiled in norm, norm.forward, lambda x: norm(x):
        actual = torch.compile(compiled, backend="eager", fullgraph=True)(x)
        assert torch.equal(actual, type(norm).forward(norm, x)) and not calls


@pytest.mark.parametrize("copied", [False, True])
def test_a_graph_break_does_not_lead_back_to_them(model, calls, copied):
    torch.compiler.reset()
    mlp, x = model.model.layers[0].mlp, torch.randn(2, model.config.hidden_size)
    mlp = copy.deepcopy(mlp) if copied else mlp
    mlp.act_fn.forward = torch.compiler.disable(mlp.act_fn.forward)
    assert torch.equal(torch.compile(mlp, backend="eager")(x), type(mlp).forward(mlp, x))
    assert not calls


def test_a_graphs_key_looks_through_it(model):
    mlp, gains = model.model.layers[0].mlp, [1.0]
    assert StateReader(mlp, lambda: None).state()
    mlp.forward = lambda x: x * gains[0]
    safeq.patch(model, fuse=False)
    with pytest.raises(NotReplayable, match="gains of an enclosing function"):
        StateReader(mlp, lambda: None).state()


def test_a_blocks_hook_stays_beside_that_of_graphs(calls):
    _, model = pair(CPU, checkpointing=False, dedup=True, num_hidden_layers=1)
    block = model.base_model.model.model.layers[0]
    for _ in range(2):
        calls.clear()
        model(IDS)
        assert calls.count(block) == 1
    assert training_of(model).eager.total() == 2


@pytest.mark.parametrize("checkpointing", [False, True])
def test_on_a_cpu_the_default_says_nothing_about_graphs(checkpointing):
    model, _ = pair(CPU, checkpointing=checkpointing, num_hidden_layers=1)
    report = safeq.patch(model)
    model(**padded_batch(CPU, (9, 5))).loss.backward()
    model.eval().generate(**prompt(CPU), max_new_tokens=2)
    assert not training_of(model).eager and not generation_of(model).eager
    assert "graph" not in str(report).lower()
