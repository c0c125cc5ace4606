"""Sound set-ups get no finding, and no warning on the way."""

import re
from contextlib import suppress

import peft
import pytest
import torch
import transformers

import safeq
from tests.builders import token_batch, with_lora
from tests.diagnosis.setups import checkpoint, load, said, said_in_training
from tests.experts.architectures import architectures, tiny_model

pytestmark = pytest.mark.slow

# What is true of a tiny model, or of an architecture however it is set up.
EXPECTED = {"dense-weights", "dense-experts", "data-parallel", "no-gradient", "no-loss"}
EXPECTED |= {"adapter-bypassed"}  # "all-linear" reaches LongCat's router, which is never called
# Stock peft refuses or breaks a layer of these under "all-linear".
ONLY_EXPERTS = {"deepseek_v4", "nemotron_h", "phimoe"}


def assert_nothing_is_said(base, cls, adapter, batch, **config):
    with said() as texts:
        model = with_lora(load(base, cls), **config)
        with suppress(ValueError):  # the architecture has no checkpointing
            model.gradient_checkpointing_enable(dict(use_reentrant=False))
        reports = [safeq.check(model, batch), safeq.patch(model)]
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad]).step()
        model.save_pretrained(adapter)
        again = peft.PeftModel.from_pretrained(load(base, cls), adapter)
        reports.append(safeq.patch(again))
    codes = {finding.code for report in reports for finding in report.findings}
    codes.update(re.findall(r"^  \w+ \[([a-z-]+)\]", "\n".join(texts), re.MULTILINE))
    # peft's own renaming of keys loses a part of some architectures' adapters.
    lost = any("lora_B" in name and not p.any() for name, p in again.named_parameters())
    assert codes - EXPECTED == ({"zero-adapter"} if lost else set())
    return model


@pytest.mark.parametrize("name", architectures())
def test_mixtures_of_experts(name, tmp_path):
    dense, base = tiny_model(name), tmp_path / "base"
    dense.save_pretrained(base)
    stacks = {
        f"{path.rpartition('.')[2]}.{stack}"
        for path, module in dense.named_modules()
        for stack, parameter in module.named_parameters(recurse=False)
        if safeq.experts.is_supported(module) and parameter.dim() == 3
    }
    config = dict(
        target_modules=[] if name in ONLY_EXPERTS else "all-linear",
        target_parameters=sorted(stacks),
    )
    batch = token_batch() | dict(use_cache=False)
    assert_nothing_is_said(base, type(dense), tmp_path / "adapter", batch, **config)


@pytest.mark.parametrize("targets", [None, "all-linear"])
@pytest.mark.parametrize(
    ("kind", "task"),
    [
        *((kind, "CAUSAL_LM") for kind in ("llama", "qwen3", "gemma2", "gpt2", "bloom", "opt")),
        *((kind, "SEQ_CLS") for kind in ("llama", "bert", "roberta", "gpt2")),
    ],
)
def test_dense_architectures(kind, task, targets, tmp_path):
    causal = transformers.AutoModelForCausalLM
    cls = causal if task == "CAUSAL_LM" else transformers.AutoModelForSequenceClassification
    sizes = dict(head_dim=16, ffn_dim=64, word_embed_proj_dim=64)
    base = checkpoint(
        tmp_path / "base", kind, transformers.AutoModel if kind == "bert" else causal, **sizes
    )
    batch = token_batch() | ({} if cls is causal else dict(labels=torch.tensor([0, 1])))
    config = dict(task_type=task, target_modules=targets)
    model = assert_nothing_is_said(base, cls, tmp_path / "adapter", batch, **config)
    assert not said_in_training(model, batch)
