"""The swap-in layer classes. Those for peft's layers are in `safeq.nn.lora`."""

from safeq.nn import adoption, lora
from safeq.nn.adoption import refuse_merge
from safeq.nn.base import Linear4bit, Linear8bitLt, LinearFP4, LinearNF4, QuantizedLinear
from safeq.nn.lora import LoraLinear
from safeq.nn.replay import replay_key
from safeq.nn.tuner import LoraModel

__all__ = [
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "LoraLinear",
    "LoraModel",
    "QuantizedLinear",
    "adoption",
    "lora",
    "refuse_merge",
    "replay_key",
]

for _public in Linear4bit, Linear8bitLt, LinearFP4, LinearNF4, LoraModel, refuse_merge:
    _public.__module__ = __name__  # what pickles name
