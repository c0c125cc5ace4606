"""The models' shapes, their cases, and who runs which."""

from typing import Any, NamedTuple

from benchmarks.contenders import EXPERTS4BIT, PARAMETRIZED, PEFT, REPACKED, SAFEQ, UNSLOTH


class Model(NamedTuple):
    sizes: dict[str, Any]  # for transformers' AutoConfig
    format: str = "nf4"
    rank: int = 16
    dropout: float = 0.0
    dtype: str = "bfloat16"


def _sizes(vocabulary: int, width: int, inner: int, blocks: int, heads: int, kv: int) -> dict:
    return dict(
        model_type="llama",
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=kv,
    )


LLAMA_3_8B = _sizes(128256, 4096, 14336, 32, 32, 8)
SMOLLM2_135M = _sizes(49152, 576, 1536, 30, 9, 3)
QWEN3_30B_A3B = _sizes(151936, 2048, 6144, 48, 32, 4) | dict(
    model_type="qwen3_moe",
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)
MODELS = {
    "nf4": Model(LLAMA_3_8B),
    "int8": Model(LLAMA_3_8B, "int8", rank=128, dropout=0.05),
    "A3B": Model(QWEN3_30B_A3B),
    "SmolLM2-bf16": Model(SMOLLM2_135M),
    "SmolLM2-fp32": Model(SMOLLM2_135M, dtype="float32"),
    # 2.7 GB, of which one block's experts are 0.3.
    "A3B-slice": Model(QWEN3_30B_A3B | dict(num_hidden_layers=8, num_experts=32, vocab_size=512)),
}


class ModelCase(NamedTuple):
    label: str  # begins with a key of MODELS
    activity: str  # a method of Session
    contenders: tuple[str, ...]
    batch: int = 0
    length: int = 0  # of a sequence, of the longest sequence, or of the prompt
    repeats: int = 0  # timed steps, or new tokens

    @property
    def group(self) -> str:
        return self.activity if self.activity in ("startup", "loading") else "model"

    @property
    def model(self) -> str:
        return "nf4" if self.activity == "startup" else self.label.split()[0]


WARM_UP_STEPS = 6  # on a GPU, where graphs="auto" captures a shape once it has recurred
EAGER, MEMORY = "safeq+no-graphs", "safeq+memory"
INT8_BACKWARD, INT8_MEMORY = "safeq+int8-backward", "safeq+int8+memory"
UNCHECKPOINTED, UNSLOTH_UNCHECKPOINTED = "safeq+uncheckpointed", "unsloth+uncheckpointed"
_PEERS = (PEFT, "peft+liger", UNSLOTH)
_STEPS = (SAFEQ, *_PEERS, MEMORY, UNCHECKPOINTED, UNSLOTH_UNCHECKPOINTED)
_SHORT, _LONG = (*_STEPS, EAGER), (*_STEPS, INT8_BACKWARD, INT8_MEMORY)
_GENERATING = (SAFEQ, *_PEERS, EAGER)
_EXPERTS = (SAFEQ, UNSLOTH, EXPERTS4BIT, PARAMETRIZED, PEFT)
_LOADING = ModelCase("A3B-slice load", "loading", (SAFEQ, PEFT))


def model_cases(on_gpu: bool) -> list[ModelCase]:
    if not on_gpu:
        small = [name for name in MODELS if name.startswith("SmolLM2")]
        entrants = (SAFEQ, PEFT, REPACKED)
        tokens = [ModelCase(f"{n} token batch 1", "tokens", entrants, 1, 8, 24) for n in small]
        # Without checkpointing, a step is as fast as `memory` could make it.
        entrants = (SAFEQ, MEMORY, UNCHECKPOINTED)
        steps = [
            ModelCase(f"{n} step {batch}x{length}", "steps", entrants, batch, length, repeats)
            for n in small
            for batch, length, repeats in [(1, 128, 9), (2, 256, 5)]
        ]
        return [*tokens, *steps, _LOADING]
    return [
        ModelCase(
            "nf4 step random lengths", "random_lengths", (SAFEQ, EAGER, UNSLOTH), 2, 380, 240
        ),
        ModelCase("nf4 step 2x256", "steps", _SHORT, 2, 256, 5),
        ModelCase("nf4 step 4x2048", "steps", _LONG, 4, 2048, 3),
        ModelCase("nf4 token batch 1", "tokens", _GENERATING, 1, 32, 128),
        ModelCase("nf4 token batch 16", "tokens", _GENERATING, 16, 32, 128),
        ModelCase("int8 step 2x256", "steps", (PEFT, UNSLOTH, SAFEQ), 2, 256, 3),
        ModelCase("int8 step 4x2048", "steps", (*_PEERS, SAFEQ), 4, 2048, 3),
        ModelCase("int8 token batch 1", "tokens", (PEFT, SAFEQ), 1, 32, 128),
        ModelCase("A3B token batch 1", "tokens", _EXPERTS, 1, 32, 128),
        ModelCase("A3B token batch 16", "tokens", _EXPERTS, 16, 32, 128),
        ModelCase("A3B step 2x256", "steps", _EXPERTS, 2, 256, 3),
        ModelCase("A3B step 4x2048", "steps", _EXPERTS, 4, 2048, 3),
        ModelCase("patch", "startup", (SAFEQ,), 2, 256),
        _LOADING,
    ]
