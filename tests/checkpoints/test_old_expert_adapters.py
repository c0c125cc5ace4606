"""Adapters on experts from releases of peft that laid their factors out otherwise."""

import pytest
import torch
from safetensors.torch import load_file

from safeq import QuantStateError
from safeq.checkpoints import check_checkpoint
from tests.checkpoints.saved import codes, edit_json, rewrite
from tests.experts.models import STACKS, dense_model
from tests.merging.tuned import tensors_in, tuned

ADAPTER, RANK = "adapter_model.safetensors", 4


def adapted(folder, family, stacks):
    """One of each family's two stacks is square."""
    sizes = dict(intermediate_size=64) if family == "gpt_oss" else dict(moe_intermediate_size=32)
    dense = dense_model(family, num_hidden_layers=1, **sizes)
    return tuned(
        folder, dense, None, dtype=torch.float32, target_modules=[], target_parameters=stacks
    )


def as_saved_by(job, version, transposed):
    def transpose(tensors):
        for a in [key for key in tensors if "lora_A" in key]:
            A, B = tensors[a], tensors[b := a.replace("lora_A", "lora_B")]
            count = len(A) // RANK
            tensors[a] = torch.cat([B[:, expert::count].T for expert in range(count)])
            tensors[b] = torch.stack([part.T for part in A.split(RANK)], -1).flatten(1)

    def name_version(config):
        del config["peft_version"]
        config.update({"peft_version": version} if version else {})

    if transposed:
        rewrite(job.adapter, transpose, ADAPTER)
    edit_json(job.adapter / "adapter_config.json", name_version)


@pytest.mark.parametrize(
    ("family", "version", "transposed"),
    [
        ("qwen3_moe", "0.18.1", True),
        ("qwen3_moe", None, True),
        ("qwen3_moe", "0.18.1", False),  # an old config, used again for new training
        ("gpt_oss", "0.18.1", False),
        ("gpt_oss", "0.19.0", True),
    ],
)
def test_the_shapes_show_the_layout(family, version, transposed, tmp_path):
    job = adapted(tmp_path, family, STACKS)
    as_saved_by(job, version, transposed)
    assert codes(check_checkpoint(job.adapter)) == ({"old-expert-layout"} if transposed else set())
    job.merge()
    job.model.merge_and_unload().save_pretrained(tmp_path / "peft")
    torch.testing.assert_close(tensors_in(job.dst), load_file(tmp_path / "peft/model.safetensors"))


def test_square_stacks_alone_are_refused_by_name(tmp_path):
    job = adapted(tmp_path, "qwen3_moe", ["experts.gate_up_proj"])
    assert check_checkpoint(job.adapter).findings == []
    as_saved_by(job, "0.18.1", transposed=True)
    assert not check_checkpoint(job.adapter).ok
    with pytest.raises(QuantStateError, match=r"peft 0\.18\.1.*transposed"):
        job.merge()
