"""Fused operations under all the ways to run a backward pass."""

import contextlib
import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from safeq.ops import fusion
from safeq.private.torch import TorchDispatchMode
from tests import builders
from tests.fuse.blocks import as_on_a_gpu, assert_close, counted, dense_model, patch, step


@pytest.fixture
def twins():
    model = dense_model(num_hidden_layers=1, attn_implementation="eager")
    stock = copy.deepcopy(model)
    patch(model)
    with as_on_a_gpu(), overwriting(), counted() as counts:
        yield model, stock
    assert counts["rms_norm"] and counts["rope"]


@contextlib.contextmanager
def overwriting():
    """As Liger's backward pass does, unseen by autograd."""
    kernel = fusion.kernel

    def overwrite(spec):
        def run(dy, gate, up):
            results = kernel(spec)(dy, gate, up)
            return gate.data.copy_(results[0]), up.data.copy_(results[1])

        return run if spec.kernel == "gate_back" else kernel(spec)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fusion, "kernel", overwrite)
        yield


def loss_of(model):
    return model(builders.token_batch()["input_ids"], use_cache=False).logits.square().mean()


def gradient(loss, model, **options):
    parts = torch.autograd.grad(loss, list(model.parameters()), **options)
    return torch.cat([part.flatten() for part in parts])


def test_a_retained_graph_gives_the_same_gradients_again(twins):
    model, stock = twins
    loss = loss_of(model)
    first, second = gradient(loss, model, retain_graph=True), gradient(loss, model)
    assert torch.equal(first, second)
    assert_close([first], [gradient(loss_of(stock), stock)])


def test_gradients_of_gradients(twins):
    def second(model):
        first = gradient(loss := loss_of(model), model, create_graph=True)
        gradient(loss, model, retain_graph=True)
        return gradient(loss + 100 * first.square().sum(), model)

    assert_close(*([second(model)] for model in twins))


def test_several_gradients_at_once(twins):
    options = dict(grad_outputs=torch.tensor([1.0, -2.0]), is_grads_batched=True)
    assert_close(*([gradient(loss_of(model), model, **options)] for model in twins))


@pytest.mark.parametrize("name", ["q_proj", "gate_proj", "up_proj", "act_fn", "input_layernorm"])
def test_what_a_hook_keeps_is_not_overwritten(twins, name):
    def kept(model):
        tensors = []

        def keep(module, args, output):
            tensors.extend([*args, output])
            output.register_hook(tensors.append)

        [module] = [m for key, m in model.named_modules() if key.endswith(name)]
        module.register_forward_hook(keep)
        step(model)
        return tensors

    assert_close(*map(kept, twins))


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, Passive])
def test_a_recomputation_matches_its_forward_pass(twins, reentrant, mode):
    """Also the first one, and where only the forward pass runs in torch."""
    model, stock = twins
    model.train().gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    with mode():
        loss = loss_of(model)
    loss.backward()
    found = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert_close([found], [gradient(loss_of(stock), stock)])


def test_autocast_and_counting_operations(twins):
    for model in twins:
        model.model.layers[0].input_layernorm.bfloat16()
    counters, results = [FlopCounterMode(display=False) for _ in twins], []
    for model, counter in zip(twins, counters, strict=True):
        with torch.autocast("cpu", torch.bfloat16):
            results.append(step(model))
            with counter:
                step(model)
    assert_close(*results, limit=2 * torch.finfo(torch.bfloat16).eps)
    assert counters[0].get_total_flops() == counters[1].get_total_flops()
