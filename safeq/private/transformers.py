"""transformers' private names."""

from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer

from safeq.private import (
    NO_BUDGET,
    NO_EXPERTS,
    NO_GRAPHS,
    NO_LOAD,
    NO_MERGE,
    expect,
    expect_in_source,
)

# Gradient checkpointing.

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
SHOWS_CHECKPOINTING = expect_in_source(
    "transformers",
    "modeling_layers.py",
    CHECKPOINT_FUNCTION,
    without="Checkpointing that was set by hand is neither found nor repaired. "
    f"{NO_GRAPHS} {NO_BUDGET}",
)

# Graphs.

PREPARE_CACHE, STOPPING_CRITERIA = "_prepare_cache_for_generation", "_get_stopping_criteria"
expect(GenerationMixin, PREPARE_CACHE, STOPPING_CRITERIA, without=NO_GRAPHS)
expect(PreTrainedConfig, "_attn_implementation", without=NO_GRAPHS)

# Where a config keeps `output_attentions`.
OUTPUT_ATTENTIONS = "_output_attentions"
expect_in_source("transformers", "configuration_utils.py", OUTPUT_ATTENTIONS, without=NO_GRAPHS)

# Attributes that never reach a forward pass. Under another name, one only costs replays.
BOOKKEEPING = (
    CHECKPOINT_FUNCTION,
    "_output_capturing_hooks_installed",
    "_require_grads_hook",
    "_require_grads_hooks",
    "_weight_conversions",
)


def attention_name(config: PreTrainedConfig) -> Any:
    return config._attn_implementation


# Loading, merging and saving.

# The model's list of what the last load renamed or rearranged, which saving undoes.
CONVERSIONS = "_weight_conversions"
expect_in_source(
    "transformers",
    "core_model_loading.py",
    CONVERSIONS,
    without=f"{NO_LOAD} {NO_MERGE} {NO_EXPERTS}",
)
HAS_ADAPTER = "_hf_peft_config_loaded"  # makes the model save its adapter alone
expect_in_source("transformers", "modeling_utils.py", HAS_ADAPTER, without=NO_MERGE)
IS_QUANTIZED = "_is_quantized"  # a config's flag, which is never saved

expect(PreTrainedModel, "_keep_in_fp32_modules", without=f"{NO_LOAD} {NO_MERGE}")
expect(PreTrainedModel, "_keep_in_fp32_modules_strict", "_tied_weights_keys", without=NO_MERGE)
expect(PreTrainedModel, "_get_dtype_plan", "_keys_to_ignore_on_load_missing", without=NO_LOAD)
expect_in_source("transformers", "modeling_utils.py", "_is_hf_initialized", without=NO_LOAD)

_QUANTIZER_STEPS = (
    "_process_model_before_weight_loading",
    "_process_model_after_weight_loading",
    "_dequantize",
)
expect(HfQuantizer, *_QUANTIZER_STEPS, without=NO_LOAD)


def kept_in_float32(model: nn.Module, strictly: bool = False) -> list[str]:
    """The modules that stay float32 in a float16 model, or `strictly` in bfloat16 too.

    diffusers' models have the first list under the same name.
    """
    name = "_keep_in_fp32_modules_strict" if strictly else "_keep_in_fp32_modules"
    return list(getattr(model, name, None) or ())


def dtype_plan(model: Any) -> dict[str, torch.dtype]:
    """The patterns of the parameters that load in another dtype than the model's."""
    return model._get_dtype_plan(model.config.dtype)


def optional_keys(model: Any) -> list[str]:
    """The patterns of the parameters that a model's class does not expect in a checkpoint."""
    return list(model._keys_to_ignore_on_load_missing or ())


def mark_initialized(module: Any) -> None:
    """Or loading would give it random weights."""
    module._is_hf_initialized = True


def is_initialized(owner: Any) -> bool:
    """Whether a tensor came from the checkpoint, or a module has all its values."""
    return getattr(owner, "_is_hf_initialized", False)


def declare_ties(model: Any, ties: dict[str, str]) -> None:
    model._tied_weights_keys = ties


# Experts. A model's class overrides these methods, and safeq's forward calls them.

expect_in_source("transformers", "integrations/moe.py", "_apply_gate", without=NO_EXPERTS)
POST_EXPERT_NORM = "_apply_post_expert_norm"  # only some models have it: each layer is asked

IN_PLACE = (*_QUANTIZER_STEPS, "_apply_gate", POST_EXPERT_NORM)
