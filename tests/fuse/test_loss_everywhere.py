"""The loss without the logits in every causal architecture, and under DDP and FSDP."""

import contextlib
import copy
import dataclasses

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.experts.architectures import SPECIAL, TINY
from tests.fuse.heads import (
    batch_for,
    counts_of,
    patched,
    small_chunks,  # noqa: F401
)
from tests.fuse.sharded_worker import CASES
from tests.integration.test_distributed import run_workers

pytestmark = pytest.mark.slow
_OTHER_NAMES = dict(n_embd=64, n_layer=2, n_head=4, d_model=64, ffn_dim=48, word_embed_proj_dim=64)
CHUNKED = {
    *("llama", "mistral", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma2", "gemma3_text", "phi3"),
    *("gpt_oss", "gpt2", "opt", "cohere", "granite"),
}


def tiny_model(name):
    """None if these sizes do not make a small model of it."""
    with contextlib.suppress(Exception):
        cls = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
        fields = {field.name for field in dataclasses.fields(cls.config_class)}
        sizes = {key: size for key, size in (TINY | _OTHER_NAMES).items() if key in fields}
        config = cls.config_class(**sizes | SPECIAL.get(name, {}), experts_implementation="eager")
        if "qwen3_5" in name:
            config.layer_types = ["linear_attention", "full_attention"]
        if "text_config" in config.sub_configs:
            return None
        with torch.device("meta"):
            size = cls(copy.deepcopy(config)).num_parameters()
        return cls(config).eval() if size < 2e6 else None
    return None


def step(model):
    """The head is frozen, and its weight large enough for a soft cap to show."""
    model.zero_grad()
    outputs = model(**batch_for("cpu"), use_cache=False)
    outputs.loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return outputs.loss.detach(), torch.cat(gradients), outputs.logits.detach()


@pytest.mark.parametrize("name", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_an_architecture(name):
    model, expected = tiny_model(name), None
    with contextlib.suppress(*() if name in CHUNKED else [Exception]):
        model.get_output_embeddings().requires_grad_(False).weight.normal_()
        torch.manual_seed(0)
        expected = step(model)
    if expected is None:
        pytest.skip("stock does not run at these sizes")
    torch.manual_seed(0)
    for found, stock in zip(step(patched(model)), expected, strict=True):
        limit = 1e-5 * stock.nan_to_num().abs().max().item()
        torch.testing.assert_close(found, stock, rtol=0, atol=limit, equal_nan=True)
    assert name not in CHUNKED or counts_of(model).losses == 1


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_workers("tests.fuse.sharded_worker", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_several_processes(ranks, case):
    for rank in ranks:
        stock, ours, paths = rank[case]
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
        assert paths == (3, 1)  # every loss was chunked, and only the test read any logits
