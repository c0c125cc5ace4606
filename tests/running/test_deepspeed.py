"""`safeq run` steps aside under ZeRO-3. Only DeepSpeed's configuration is needed for that."""

import json
import sys
from types import ModuleType

import pytest
import torch
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from transformers import Qwen3MoeForCausalLM
from transformers.integrations import deepspeed

from safeq.cli.run.pretrained import from_pretrained
from tests.builders import quantization_config
from tests.experts.models import dense_model


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("source", ["trainer", "launcher's flag", "launcher's file"])
def test_only_zero_3_gets_a_stock_model(source, stage, tmp_path, monkeypatch, recwarn):
    dense_model(num_hidden_layers=1).save_pretrained(tmp_path)
    settings = {"zero_optimization": {"stage": stage}}
    if source == "trainer":
        config = HfDeepSpeedConfig(settings)  # transformers holds it weakly
        deepspeed.set_hf_deepspeed_config(config)
        monkeypatch.setitem(sys.modules, "deepspeed", ModuleType("deepspeed"))
    else:
        monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    if source == "launcher's flag":
        monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", str(stage))
    if source == "launcher's file":
        (tmp_path / "zero.json").write_text(json.dumps(settings))
        monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(tmp_path / "zero.json"))

    cls, options = Qwen3MoeForCausalLM, dict(quantization_config=quantization_config("nf4"))
    try:
        model = from_pretrained(cls.from_pretrained, cls, tmp_path, **options)
    finally:
        deepspeed.unset_hf_deepspeed_config()
    ours = any(type(module).__module__.startswith("safeq") for module in model.modules())
    warned = any("ZeRO-3" in str(warning.message) for warning in recwarn)
    assert (ours, warned) == (stage == 2, stage == 3)
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.uint8
