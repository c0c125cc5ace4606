"""Tiny models for the tests of fused operations, and what a pass through them launches."""

import collections
import contextlib
from unittest import mock

import torch
import transformers

import safeq
from safeq import backends
from safeq.ops import fusion
from tests import builders

EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)


def dense_model(name="llama", **options):
    """In float32, with every parameter trained, and norms whose weights are not constant."""
    sizes = builders.TINY_SIZES | dict(head_dim=16, bos_token_id=1, eos_token_id=2) | options
    config = transformers.AutoConfig.for_model(name, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def lora_llama(device="cpu", dtype=torch.bfloat16, targets="all-linear", **config):
    return builders.with_lora(
        builders.tiny_llama("nf4_nested", device, dtype=dtype, **config), target_modules=targets
    )


def patch(model, **options):
    return safeq.patch(model, **dict(dedup=False, graphs=False) | options)


def as_on_a_gpu():
    """Every call is fused. On a CPU the operations then run their kernels' versions in torch."""
    return mock.patch.object(fusion, "has_kernels", lambda *_: True)


@contextlib.contextmanager
def counted(backend=None):
    """How often each kernel ran in the block."""
    counts = collections.Counter()
    with backends.record() as log:
        yield counts
    counts.update(kernel for kernel, where in log if backend in (None, where))


def step(model, **options):
    """The logits, and the gradients as one vector."""
    ids = builders.token_batch(model.device, **options)["input_ids"]
    model.zero_grad()
    logits = model(ids, use_cache=False).logits
    logits.double().log_softmax(-1).gather(-1, ids.roll(1)[..., None]).sum().backward()
    return logits, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_close(found, expected, limit=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert builders.relative_error(ours, theirs) <= limit
