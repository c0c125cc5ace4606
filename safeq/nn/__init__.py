"""The swap-in layer classes. Those for peft's layers are in `safeq.nn.lora`."""

from safeq.nn import adoption, dense_lora, lora, saving  # noqa: F401 (each defines a mixin)
from safeq.nn.adoption import refuse_merge
from safeq.nn.base import Linear4bit, Linear8bitLt, LinearFP4, LinearNF4, QuantizedLinear
from safeq.nn.lora import LoraLinear
from safeq.nn.mixins import blank_module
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
    "blank_module",
    "lora",
    "refuse_merge",
    "replay_key",
]

for _public in (
    Linear4bit,
    Linear8bitLt,
    LinearFP4,
    LinearNF4,
    LoraModel,
    blank_module,
    refuse_merge,
):
    _public.__module__ = __name__  # what pickles name
