"""Each name in safeq/private exists in the installed libraries. `.ci/versions` runs this too.

Importing safeq.private.torch proves its aliases. The attributes here would go without a sound.
"""

import pytest
import torch
from accelerate import hooks
from peft import LoraConfig
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.integrations import moe
from transformers.quantizers import HfQuantizer

import safeq
from safeq.private import accelerate, diffusers, peft, transformers
from safeq.private import torch as private_torch
from tests import builders


def absent(names, *owners):
    return [name for name in names if not any(hasattr(owner, name) for owner in owners)]


@pytest.fixture
def model():
    return builders.tiny_llama("nf4")


def test_torchs_modules_and_tensors():
    module = nn.Module()
    names = *private_torch.IN_PLACE, private_torch.NAME_METHOD
    assert not absent(set(names) - {"_version"}, module, nn.modules.module)
    assert {*private_torch.CALL_HOOKS} <= private_torch.call_hook_tables(module).keys()
    tensor = torch.zeros(1)
    assert (private_torch.edit_count(tensor), private_torch.edit_count(tensor.add_(1))) == (0, 1)


def test_torchs_autograd():
    assert private_torch.forward_ad_level() < 0
    with torch.autograd.forward_ad.dual_level():
        assert private_torch.forward_ad_level() == 0
    assert private_torch.saved_tensor_hooks() is None
    assert checkpoint(private_torch.saved_tensor_hooks, use_reentrant=False) is not None


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_torchs_cuda_functions():
    assert not absent(["_cuda_getCurrentRawStream", "_cuda_endAllocateToPool"], torch._C)


def test_fsdp_marks_what_it_shards():
    module, store = nn.Sequential(nn.Linear(2, 2)), torch.distributed.HashStore()
    assert not private_torch.is_sharded(module[0])
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    finally:
        torch.distributed.destroy_process_group()
    assert private_torch.is_sharded(module[0])


def test_accelerates_hook():
    module = hooks.add_hook_to_module(nn.Linear(1, 1), hooks.ModelHook())
    assert {accelerate.HOOK, accelerate.OLD_FORWARD} <= vars(module).keys()


def test_pefts_layers():
    assert not absent(peft.IN_PLACE, builders.lora_model().base_model.model.proj)


def test_a_loaded_model(model):
    names = transformers.PREPARE_CACHE, transformers.STOPPING_CRITERIA, transformers.CONVERSIONS
    lists = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict", "_tied_weights_keys"
    assert not absent([*names, *lists], model)
    assert transformers.OUTPUT_ATTENTIONS in vars(model.config)
    assert transformers.attention_name(model.config) == "sdpa"
    assert transformers.dtype_plan(model) == {} and transformers.optional_keys(model) == []
    assert transformers.is_initialized(model.model.norm.weight)
    assert not transformers.is_initialized(nn.Linear(1, 1))
    setattr(model.config, transformers.IS_QUANTIZED, True)
    assert transformers.IS_QUANTIZED not in model.config.to_dict()


def test_what_training_leaves_on_a_model(model):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model(**builders.token_batch(), output_hidden_states=True)
    model.add_adapter(LoraConfig())
    assert not absent(transformers.BOOKKEEPING, *model.modules())
    assert vars(model)[transformers.HAS_ADAPTER] is True


def test_transformers_quantizers_and_experts():
    config = Qwen3MoeConfig(**builders.TINY_SIZES, num_experts=2, moe_intermediate_size=8)
    experts = AutoModelForCausalLM.from_config(config).model.layers[0].mlp.experts
    names = set(transformers.IN_PLACE) - {transformers.POST_EXPERT_NORM}
    assert not absent(names, HfQuantizer, experts)
    # No class has this one unless its model needs it, and safeq refuses such a model without it.
    called = moe.batched_mm_experts_forward.__code__.co_names
    assert ("has_post_expert_norm" in called) == (transformers.POST_EXPERT_NORM in called)


def test_diffusers(tmp_path, monkeypatch):
    library = pytest.importorskip("diffusers")
    from diffusers.hooks import HookRegistry
    from diffusers.models.autoencoders import audio_tokenizer_ace_step
    from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer as Quantizer

    assert hasattr(audio_tokenizer_ace_step, diffusers.ACE_STEP_QUANTIZER)
    monkeypatch.setattr(Quantizer, "validate_environment", lambda *_, **__: None)  # it wants a GPU
    monkeypatch.setattr(Quantizer, "update_device_map", lambda *_: {"": "cpu"})
    cls, quantization = library.PriorTransformer, library.BitsAndBytesConfig(load_in_4bit=True)
    cls(1, 64, num_layers=1, embedding_dim=64).save_pretrained(tmp_path)
    model = cls.from_pretrained(tmp_path, quantization_config=quantization)
    assert diffusers.LOADED_DTYPE in model.config
    diffusers.drop_from_config(model, [diffusers.LOADED_DTYPE])
    assert diffusers.LOADED_DTYPE not in model.config
    assert not diffusers.has_hook(model)
    HookRegistry.check_if_exists_or_initialize(model)
    assert diffusers.has_hook(model)


def test_accelerates_hook_under_another_name_is_not_skipped():
    model = builders.lora_model()
    report, base = safeq.patch(model), model.base_model.model.proj.base_layer
    hooks.add_hook_to_module(base, hooks.AlignDevicesHook("cpu"))
    assert "adapter fused" in next(iter(report.routes))
    base.renamed = vars(base).pop("_hf_hook")
    assert "hooked or offloaded" in next(iter(report.routes))


def test_a_diffusers_config_under_another_name_stops_the_merge():
    """diffusers is optional, so nothing bounds its version."""

    class Pipeline(nn.Module):
        __module__ = "diffusers.models"
        save_pretrained = None

    model = Pipeline()
    model.inner, model.config = builders.lora_model(), {"quantization_config": {}}
    with pytest.raises(RuntimeError, match="_internal_dict"):
        safeq.merge(model)
    assert hasattr(model.inner.base_model.model.proj, "lora_A")
