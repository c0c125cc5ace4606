import pytest
import torch

import safeq
from tests.builders import relative_error, token_batch
from tests.experts.architectures import architectures, tiny_model
from tests.experts.models import decoded, load, with_adapter

pytestmark = pytest.mark.slow
REQUIRED = {"qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "glm4_moe", "gemma4", "qwen3_next"}


def output(model):
    return model(input_ids=token_batch()["input_ids"], use_cache=False)[0]


def test_the_sweep_finds_the_best_known_architectures():
    assert set(architectures()) >= REQUIRED


@pytest.mark.parametrize("name", architectures())
def test_architecture_matches_stock_peft_on_the_decoded_weights(name, tmp_path):
    dense = tiny_model(name)
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", model_class=type(dense))
    stacks = [key for key, _ in safeq.experts.stacks(model)]
    assert len(stacks) == 2 * sum(map(safeq.experts.is_supported, dense.modules())) > 0
    oracle = decoded(dense, model)

    model.save_pretrained(tmp_path / "packed")
    again = safeq.load(tmp_path / "packed", model_class=type(dense), device_map="cpu")
    assert torch.equal(output(again), output(model))

    results = []
    for base in (model, oracle):
        adapted = with_adapter(base, target_modules=[], target_parameters=stacks)
        y = output(adapted)
        weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
        trainable = [p for _, p in sorted(adapted.named_parameters()) if p.requires_grad]
        # A layer for image tokens gets no gradient from text.
        grads = torch.autograd.grad(y, trainable, weights, materialize_grads=True)
        results.append((y, grads))
    (y, grads), (exact, exact_grads) = results
    assert relative_error(y, exact) < 1e-5
    assert len(grads) == 2 * len(stacks)
    assert sum(bool(grad.any()) for grad in exact_grads) >= 4
    for ours, theirs in zip(grads, exact_grads, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
