"""What only real streams and graphs can show."""

import pytest
import torch

from safeq.graphs.block import TOLERANCE
from safeq.graphs.capture import own_stream
from tests.graphs.models import (
    assert_eager,
    assert_replayed,
    assert_same_step,
    assert_same_text,
    blocks,
    padded_batch,
    pair,
    prompt,
    training_of,
)

pytestmark = pytest.mark.gpu


def test_the_capture_stream_is_not_one_of_torchs(device):
    pooled = {torch.cuda.Stream().cuda_stream for _ in range(64)}
    own = {own_stream(device).cuda_stream for _ in range(2)}
    assert len(own) == 2 and not own & pooled


@pytest.mark.parametrize("checkpointing", [True, False])
def test_the_callers_stream_may_change(device, checkpointing):
    models, batch = pair(device, checkpointing=checkpointing), padded_batch(device, (20, 9))
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            assert_same_step(*(model.train() for model in models), batch)
            assert_same_text(*(model.eval() for model in models), prompt(device))
    assert_replayed(training_of(models[1]), replayed=4, captured=2)


@pytest.mark.parametrize("checkpointing", [True, False])
def test_dropout_masks_survive_a_capture_while_the_gpu_lags(device, repeatable, checkpointing):
    models = pair(device, lora=dict(lora_dropout=0.5), checkpointing=checkpointing)
    for model in models:
        stack = model.base_model.model.model
        stack.rotary_emb.register_forward_hook(lambda *_: torch.cuda._sleep(10**8))
    for lengths in ((56, 9), (128, 9), (56, 30)):
        assert_same_step(*models, padded_batch(device, lengths), tolerance=0)
    assert_replayed(training_of(model), replayed=6, captured=4)


@pytest.mark.parametrize("lengths", [(56, 56), (56, 30)], ids=["flash", "masked"])
def test_attentions_dropout_seeds_are_kept_on_the_tape(device, lengths):
    options = dict(dtype=torch.bfloat16, attention_dropout=0.3, checkpointing=False)
    models = pair(device, **options)
    for seed in range(2):  # other masks would give quite other gradients
        assert_same_step(*models, padded_batch(device, lengths, seed=seed), TOLERANCE)
    assert_replayed(training_of(models[1]), replayed=4, captured=2)


def test_the_process_recovers_from_a_capture_that_cuda_refuses(device):
    models, batch = pair(device, lora=dict(lora_dropout=0.1)), padded_batch(device, (56, 9))

    def waiting(x):
        torch.cuda.current_stream().synchronize()
        return x

    for model in models:
        blocks(model)[0].mlp.act_fn.forward = waiting
    for _ in range(2):
        assert_same_step(*models, batch)
    assert_eager(training_of(model), "CUDA refused the capture")
    assert training_of(model).replayed == 2
    assert torch.rand(4, device=device).isfinite().all()
    torch.cuda.empty_cache()
