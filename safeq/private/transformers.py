"""transformers' private names."""

from typing import Any

import torch
from torch import nn

# Gradient checkpointing.

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"

# Graphs.

PREPARE_CACHE, STOPPING_CRITERIA = "_prepare_cache_for_generation", "_get_stopping_criteria"

# Where a config keeps `output_attentions`.
OUTPUT_ATTENTIONS = "_output_attentions"

# Attributes that never reach a forward pass. Under another name, one only costs replays.
BOOKKEEPING = (
    CHECKPOINT_FUNCTION,
    "_output_capturing_hooks_installed",
    "_require_grads_hook",
    "_require_grads_hooks",
    "_weight_conversions",
)


def attention_name(config: Any) -> Any:
    return config._attn_implementation


def with_attention(config: Any, name: str) -> Any:
    """A shallow copy. The setter would also change the sub-configs, which the two share."""
    copy = object.__new__(type(config))
    vars(copy).update(vars(config), _attn_implementation_internal=name)
    return copy


# Loading, merging and saving.

# The model's list of what the last load renamed or rearranged, which saving undoes.
CONVERSIONS = "_weight_conversions"
HAS_ADAPTER = "_hf_peft_config_loaded"  # makes the model save its adapter alone
IS_QUANTIZED = "_is_quantized"  # a config's flag, which is never saved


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


# Experts. Only some models have this method, so each layer is asked.

POST_EXPERT_NORM = "_apply_post_expert_norm"

IN_PLACE = (
    # A quantizer's steps, which safeq's overrides.
    "_process_model_before_weight_loading",
    "_process_model_after_weight_loading",
    "_dequantize",
    # A model's experts override these, and safeq's forward calls them.
    "_apply_gate",
    POST_EXPERT_NORM,
)
