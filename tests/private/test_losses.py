"""A private name that goes takes only its own features with it, and is named."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import hooks

import safeq
from safeq import private
from tests.builders import lora_model

# For each name, the features that go. All others must give the right answers.
LOSSES = {
    "torch._C._DisableTorchDispatch": set(),
    "torch._C.DisableTorchFunctionSubclass": set(),
    "torch._utils._unflatten_dense_tensors": set(),
    "torch._foreach_add_": set(),
    "torch._subclasses.FakeTensorMode": set(),
    "torch.storage.UntypedStorage._checkpoint_offset": set(),
    "torch._C._len_torch_dispatch_stack": {"graphs"},
    "torch._C._are_functorch_transforms_active": {"graphs", "experts"},
    "torch.nn.modules.module.Module._forward_hooks": {"fusion", "graphs", "merge", "experts"},
    "torch.Tensor._version": {"graphs"},
    "torch.utils._python_dispatch.TorchDispatchMode": {"graphs"},
    "torch.nn.modules.module._global_forward_hooks": {"fusion", "graphs"},
    "torch.nn.modules.module.Module._state_dict_hooks": {"experts"},
    "torch._is_fsdp_managed_module": {"distributed"},
    "peft.tuners.tuners_utils.BaseTunerLayer._active_adapter": {"fusion", "graphs"},
    "accelerate._hf_hook": {"graphs", "merge"},
    "transformers._gradient_checkpointing_func": {"graphs"},
    "transformers.generation.utils.GenerationMixin._get_stopping_criteria": {"graphs"},
    "transformers._apply_gate": {"experts"},
    "transformers._weight_conversions": {"load", "merge", "experts"},
    "transformers.modeling_utils.PreTrainedModel._get_dtype_plan": {"load"},
    "transformers.modeling_utils.PreTrainedModel._tied_weights_keys": {"merge"},
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    worker = subprocess.run(
        [sys.executable, "-m", "tests.private.worker", tmp_path_factory.mktemp("files"), *LOSSES],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert worker.returncode == 0, worker.stderr
    return json.loads(worker.stdout.splitlines()[-1])


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("name", LOSSES)
def test_only_its_features_go(outcomes, name):
    refused, reported = outcomes[name]
    assert reported == [name]
    assert set(refused) == LOSSES[name], refused
    assert all(name in reason for reason in refused.values()), refused


def test_patch_refuses_without_what_every_layer_needs(monkeypatch):
    monkeypatch.setitem(private.MISSING, "torch.nn.Module._apply", private.NO_PATCH)
    model = lora_model()
    with pytest.raises(RuntimeError, match=r"no longer have torch\.nn\.Module\._apply"):
        safeq.patch(model)
    assert not any(type(module).__module__.startswith("safeq") for module in model.modules())


def test_accelerates_hook_under_another_name_is_not_skipped():
    model = lora_model()
    report, base = safeq.patch(model), model.base_model.model.proj.base_layer
    hooks.add_hook_to_module(base, hooks.AlignDevicesHook("cpu"))
    assert "adapter fused" in next(iter(report.routes))
    base.renamed = vars(base).pop("_hf_hook")
    assert "hooked or offloaded" in next(iter(report.routes))


def test_a_diffusers_config_under_another_name_stops_the_merge():
    class Pipeline(torch.nn.Module):
        __module__ = "diffusers.models"
        save_pretrained = None

    model = Pipeline()
    model.inner, model.config = lora_model(), {"quantization_config": {}}
    with pytest.raises(RuntimeError, match="_internal_dict"):
        safeq.merge(model)
    assert hasattr(model.inner.base_model.model.proj, "lora_A")
