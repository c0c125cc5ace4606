"""Blocks and decode steps with 4-bit experts, whose routing changes from replay to replay."""

import pytest
import torch

import safeq
from safeq.backends.device import profile_of
from tests.builders import quantization_config, with_lora
from tests.experts.models import STACKS, dense_model
from tests.graphs.models import (
    assert_eager,
    assert_replayed,
    assert_same_step,
    assert_same_text,
    blocks,
    generation_of,
    padded_batch,
    prompt,
    training_of,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    # In float32, a GPU's grouped kernels take only 8 rows an expert.
    sizes = dict(num_hidden_layers=1, num_local_experts=32, moe_intermediate_size=64)
    dense_model(**sizes).save_pretrained(folder)
    return folder


@pytest.fixture
def dtype():
    return torch.float32


@pytest.fixture
def models(folder, device, dtype):
    pair = []
    for replayed in (False, True):
        torch.manual_seed(0)
        config = quantization_config("nf4_nested", dtype)
        base = safeq.load(folder, dtype=dtype, device_map={"": device}, quantization_config=config)
        targets = dict(target_modules=["q_proj"], target_parameters=[*STACKS, "gate.weight"])
        model = with_lora(base, **targets)
        safeq.patch(model, graphs=replayed)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        pair.append(model.train())
    return pair


@pytest.fixture
def routing_on_the_device(device):
    if reason := profile_of(device).unsupported_gpu:
        pytest.skip(f"experts are routed on the host, since {reason}")


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
@pytest.mark.parametrize("checkpointing", [True, False])
def test_training_replays(routing_on_the_device, models, device, repeatable, checkpointing):
    for model in () if checkpointing else models:
        model.gradient_checkpointing_disable()
    for seed in range(2):
        assert_same_step(*models, padded_batch(device, [56], seed=seed), tolerance=0)
    assert_replayed(training_of(models[1]), replayed=2, captured=1)


@pytest.mark.real_gpu("float32 experts take many minutes in Triton's interpreter")
def test_generation_replays_and_follows_the_adapter(models, device, routing_on_the_device):
    inputs = prompt(device)
    assert_same_text(*(model.eval() for model in models), inputs, max_new_tokens=3)
    for model in models:
        blocks(model)[0].mlp.experts.scaling["default"] = 50.0
    assert_same_text(*models, inputs, max_new_tokens=2)
    assert_replayed(generation_of(model), replayed=3, captured=2)


def test_a_backend_that_routes_on_the_host_runs_eagerly(models, device):
    with safeq.use_backend("torch"):
        assert_same_step(*models, padded_batch(device, (20, 9)))
        assert_same_text(*(model.eval() for model in models), prompt(device), max_new_tokens=2)
    assert_eager(training_of(models[1]), "through the host")
    assert_eager(generation_of(models[1]), "through the host")
