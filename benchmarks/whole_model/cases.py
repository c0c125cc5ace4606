"""The whole-model cases, and who runs which."""

from dataclasses import dataclass

CONTENDERS = (
    "peft",
    "peft+liger",
    "unsloth",
    "safeq",
    "safeq+liger",
    "safeq+graphs",
    "safeq+graphs+liger",
)
REFERENCE = "peft"
# The rank and the dropout of the adapter on all seven projections.
ADAPTERS = {"nf4": (16, 0.0), "int8": (128, 0.05)}

LLAMA_3_8B = dict(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)
TINY = dict(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)


@dataclass(frozen=True)
class Case:
    name: str
    activity: str  # "steps", "random_lengths" or "tokens"
    batch: int
    length: int  # of a sequence, of the longest sequence, or of the prompt
    count: int  # timed steps, or new tokens
    contenders: tuple[str, ...]

    def __repr__(self) -> str:
        return self.name

    @property
    def quantization(self) -> str:
        return self.name.split()[0]


_BEST = "safeq+graphs+liger"
_SHORT = tuple(name for name in CONTENDERS if name != "safeq+liger")
_LONG = tuple(name for name in CONTENDERS if "graphs" not in name)  # too large to be replayed
_GENERATING = ("peft", "unsloth", "safeq", "safeq+graphs", _BEST)

CASES = (
    Case("nf4 step 2x256", "steps", 2, 256, 5, _SHORT),
    Case("nf4 token batch 1", "tokens", 1, 32, 128, _GENERATING),
    Case("nf4 token batch 16", "tokens", 16, 32, 128, _GENERATING),
    Case("nf4 step 4x2048", "steps", 4, 2048, 3, _LONG),
    Case("int8 step 2x256", "steps", 2, 256, 3, ("peft", "unsloth", _BEST)),
    Case("int8 token batch 1", "tokens", 1, 32, 128, ("peft", _BEST)),
    Case("int8 step 4x2048", "steps", 4, 2048, 3, ("peft", "peft+liger", "unsloth", _BEST)),
    Case("nf4 step random lengths", "random_lengths", 2, 380, 240, ("unsloth", _BEST)),
)
