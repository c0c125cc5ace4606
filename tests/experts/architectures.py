"""A tiny model of each architecture on transformers' experts interface."""

import dataclasses
import importlib
from pathlib import Path

import transformers

from tests.experts.models import randomized

_FIELDS = {
    128: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    64: "hidden_size moe_hidden_size",
    48: "intermediate_size moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size",
    32: "shared_expert_intermediate_size shared_intermediate_size q_lora_rank kv_lora_rank "
    "moe_shared_expert_intermediate_size dense_intermediate_size intermediate_size_mlp "
    "o_lora_rank share_expert_dim",
    16: "head_dim global_head_dim v_head_dim index_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state "
    "ssm_state_size swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim mamba_chunk_size chunk_size",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads "
    "linear_num_heads index_n_heads mamba_n_heads mamba_num_heads swa_num_attention_heads "
    "swa_num_key_value_heads",
    2: "num_hidden_layers num_experts_per_tok top_k_experts moe_k moe_topk o_groups",
    1: "first_k_dense_replace num_dense_layers n_group topk_group n_shared_experts n_groups "
    "eos_token_id bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
TINY = {name: size for size, names in _FIELDS.items() for name in names.split()}
_SPARSE = dict(mlp_layer_types=["dense", "sparse"])


def _rope(sections):
    return dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=sections))


SPECIAL = {
    "beam": _SPARSE,
    "deepseek_ocr2": _SPARSE,
    "ernie4_5_vl_moe": dict(moe_intermediate_size=[48, 32]) | _rope([3, 3, 2]),
    "flint": dict(mlp_only_layers=[0]),
    "gemma4": dict(enable_moe_block=True),
    "glm4v_moe": _rope([1, 1, 2]),
    "glm5_next": dict(qk_rope_head_dim=0) | _SPARSE,
    "hy_v4_vl": _rope([1, 1, 2]),
    "kolibri1_1": dict(index_num_heads=1, mlp_only_layers=[0]),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "longcat_flash": dict(head_dim=8, num_layers=1, zero_expert_num=2),
    "mimo_v2_flash": dict(num_key_value_heads=2),
    "qwen3_next": dict(layer_types=["linear_attention", "full_attention"]),
    "step3p7": dict(sliding_window=8) | _SPARSE,
    "zaya": dict(num_experts_per_tok=1),
}


def architectures():
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    found = {
        f.parent.name for f in files if "\n@use_experts_implementation" in f.read_text("utf-8")
    }
    return sorted(found)


def text_model_class(name):
    """The architecture's language model: with its head if there is one, and without vision."""
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    classes = [
        cls
        for cls in vars(module).values()
        if isinstance(cls, type)
        and issubclass(cls, transformers.PreTrainedModel)
        and cls.__module__ == module.__name__
        and "text_config" not in getattr(cls.config_class, "sub_configs", {})
    ]
    for ending in ("ForCausalLM", "TextModel", "EncoderModel", "Model"):
        for cls in classes:
            if cls.__name__.endswith(ending) and "PreTrained" not in cls.__name__:
                return cls
    raise LookupError(name)


def tiny_model(name):
    cls = text_model_class(name)
    fields = {field.name for field in dataclasses.fields(cls.config_class)}
    sizes = {key: size for key, size in TINY.items() if key in fields} | SPECIAL.get(name, {})
    config = cls.config_class(**sizes, experts_implementation="eager")
    return randomized(cls(config))
