"""The swap-in layer classes. Those for peft's layers are in `safeq.nn.lora`."""

from safeq.nn import adoption, lora
from safeq.nn.base import Linear4bit, Linear8bitLt, LinearFP4, LinearNF4, QuantizedLinear
from safeq.nn.lora import LoraLinear
from safeq.nn.replay import replay_key

__all__ = [
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "LoraLinear",
    "QuantizedLinear",
    "adoption",
    "lora",
    "replay_key",
]
