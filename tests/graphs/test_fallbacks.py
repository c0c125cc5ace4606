"""What cannot be replayed runs eagerly, gives the eager answer, and says why."""

import functools

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import safeq
from safeq.graphs import capture, training
from tests.graphs.models import (
    assert_eager,
    assert_same_step,
    assert_same_text,
    blocks,
    generation_of,
    padded_batch,
    pair,
    prompt,
    training_of,
)
from tests.memory.jobs import budget_counts_of

pytestmark = pytest.mark.gpu


class Routed(torch.nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Tracking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total.add_(x.detach().sum())
        return x


class Listing(torch.nn.Module):
    def forward(self, x):
        return x * x.detach().mean((1, 2)).tolist()[0]


def with_activation(kind):
    def change(model):
        for block in blocks(model):
            block.mlp.act_fn = kind().to(model.device)

    return change


def hook_mlp(model):
    for block in blocks(model):
        block.mlp.register_forward_hook(lambda module, args, output: output * 2)


def hook_adapter(model):
    for block in blocks(model):
        block.mlp.up_proj.lora_B["default"].register_forward_hook(lambda m, args, out: out * 9)


def offload(model):
    for block in blocks(model):
        hook = AlignDevicesHook(execution_device=block.mlp.up_proj.weight.device, offload=True)
        add_hook_to_module(block.input_layernorm, hook)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hook_mlp, "mlp has a hook"),
        (hook_adapter, "the adapter is hooked"),
        (offload, "input_layernorm is offloaded"),
        (with_activation(Routed), "data-dependent routing"),
        (with_activation(Listing), "through the host (tolist)"),
        (with_activation(Counting), "changes the module's own attributes"),
        (with_activation(Tracking), "changes the module's own attributes or buffers"),
    ],
)
def test_a_change_after_capture_falls_back(device, change, reason):
    models, batch = pair(device), padded_batch(device, (20, 9))
    assert_same_step(*models, batch)
    for model in models:
        change(model)
    for _ in range(2):
        assert_same_step(*models, batch)
    assert_same_text(*(model.eval() for model in models), prompt(device), max_new_tokens=3)
    assert training_of(model).replayed == 2 and not generation_of(model).replayed
    assert_eager(training_of(model), reason)
    assert_eager(generation_of(model), reason)


def test_host_access_in_the_backward_pass_is_found(device):
    def clipped(x):
        x = x + 0
        x.register_hook(lambda gradient: gradient / max(gradient.norm().item(), 1e-3))
        return x

    models = pair(device)
    for model in models:
        for block in blocks(model):
            block.mlp.act_fn.forward = clipped
    assert_same_step(*models, padded_batch(device, (56, 9)))
    assert_eager(training_of(model), "through the host")


def test_the_extra_runs_leave_a_buffer_as_it_was(device):
    models = pair(device)
    for model in models:
        with_activation(Tracking)(model)
    assert_same_step(*models, padded_batch(device, (20, 9)))
    torch.testing.assert_close(*(blocks(model)[0].mlp.act_fn.total for model in models))


def test_a_block_with_dropout_that_sees_the_length_is_not_padded(device, repeatable):
    models = pair(device, lora=dict(lora_dropout=0.1))
    for model in models:
        for block in blocks(model):
            block.mlp.act_fn.forward = lambda x: x * 20 / x.shape[1]
    assert_same_step(*models, padded_batch(device, (20, 9)), tolerance=0)
    assert training_of(model).replayed == 2


def test_replay_resumes_when_a_hook_is_removed(device):
    models, batch, calls = pair(device), padded_batch(device, (20, 9)), []
    assert_same_step(*models, batch)
    with blocks(models[1])[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1)):
        assert_same_step(*models, batch)
    assert_same_step(*models, batch)
    counts = training_of(models[1])
    assert (len(calls), counts.replayed, counts.captured, counts.eager.total()) == (2, 5, 2, 1)


def test_asking_for_hidden_states_once_does_not_end_replay(device):
    models, batch = pair(device), padded_batch(device, (20, 9))
    ours, theirs = (m(**batch, output_hidden_states=True).hidden_states for m in models)
    assert len(ours) == 3 and all(map(torch.equal, ours, theirs))
    assert_same_step(*models, batch)
    assert training_of(models[1]).replayed == 2
    assert_eager(training_of(models[1]), "output_hidden_states")


def test_a_mixture_of_experts(device):
    lora = dict(target_modules=["q_proj", "v_proj"])
    models = pair(device, "mixtral", lora=lora, num_local_experts=4)
    for model in models:
        model.set_experts_implementation("eager")
    assert_same_step(*models, padded_batch(device, (20, 9)))
    assert_eager(training_of(model), "data-dependent routing")


def test_selective_checkpointing(device):
    models = pair(device)
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    for model in models:
        model.gradient_checkpointing_enable(dict(use_reentrant=False, context_fn=contexts))
    assert_same_step(*models, padded_batch(device, (20, 9)))
    assert_eager(training_of(model), "selective")


def test_a_compiled_model_is_left_to_the_compiler(device):
    eager, model = pair(device)
    safeq.patch(model, graphs=True, memory=0.9)
    compiled = torch.compile(model, backend="eager")
    assert_same_step(eager, compiled, padded_batch(device, (20, 9)), use_cache=False)
    assert not training_of(model).replayed and not budget_counts_of(model).calls


def test_a_batch_that_keeps_the_gpu_busy(device, monkeypatch):
    monkeypatch.setattr(training, "GPU_BOUND", 2 * 20 * 64)
    models = pair(device)
    assert_same_step(*models, padded_batch(device, (20, 9)))
    assert_eager(training_of(models[1]), "large enough")


def test_a_trainable_tensor_outside_the_block_keeps_its_gradient(device):
    found = []
    for model in pair(device):
        gain = torch.ones((), device=device, requires_grad=True)
        for block in blocks(model):
            block.mlp.act_fn.forward = lambda x, gain=gain: x * gain
        model(**padded_batch(device, (20, 9))).loss.backward()
        found.append(gain.grad)
    torch.testing.assert_close(*found)
    assert_eager(training_of(model), "not one of its parameters")


class Smuggling(torch.autograd.Function):
    """Keeps a tensor past the checkpoint, where the next block's graph overwrites it."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x + 0
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * ctx.x * dy


def test_a_graph_that_disagrees_with_eager_is_not_used(device):
    models = pair(device)
    for model in models:
        for block in blocks(model):
            block.mlp.act_fn.forward = Smuggling.apply
    assert_same_step(*models, padded_batch(device, (20, 9)))
    assert_eager(training_of(model), "disagreed with the eager call")


def test_a_decode_graph_that_disagrees_with_eager_is_not_used(device, monkeypatch):
    monkeypatch.setattr(
        "safeq.graphs.kv_cache._BucketLayer.update", lambda self, *_, **__: (self.keys * 0,) * 2
    )
    models = [model.eval() for model in pair(device)]
    assert_same_text(*models, prompt(device))
    assert_eager(generation_of(models[1]), "disagreed with the eager call (logits)")


@pytest.mark.parametrize("failures", [1, 2])
def test_a_capture_that_runs_out_of_memory_is_tried_once_more(device, monkeypatch, failures):
    recorder = capture.Recorder
    errors = [torch.OutOfMemoryError("no room")] * failures

    def failing(*args, original=recorder.capture):
        if errors:
            raise errors.pop()
        return original(*args)

    monkeypatch.setattr(recorder, "capture", failing)
    models = pair(device)
    assert_same_step(*models, padded_batch(device, (20, 9)))
    refused = {"capture failed with OutOfMemoryError: no room": 1} if failures == 2 else {}
    assert training_of(models[1]).eager == refused


def test_the_users_own_error_passes_through(device):
    _, model = pair(device)
    blocks(model)[0].mlp.act_fn.forward = lambda x: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model(**padded_batch(device, (20, 9)))
    assert all(type(p) is torch.nn.Parameter for p in model.parameters() if p.requires_grad)
