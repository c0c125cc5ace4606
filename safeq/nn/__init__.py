"""The swap-in layer classes. Those for peft's layers are in `safeq.nn.lora`."""

from typing import Any

from safeq.nn import lora, swap
from safeq.nn.linear import Linear4bit, Linear8bitLt, LinearFP4, LinearNF4, QuantizedLinear
from safeq.nn.lora import LoraLinear
from safeq.nn.swap import blank_module, refuse_merge

__all__ = [
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "LoraLinear",
    "LoraModel",
    "QuantizedLinear",
    "blank_module",
    "lora",
    "refuse_merge",
]

for _public in Linear4bit, Linear8bitLt, LinearFP4, LinearNF4, blank_module, refuse_merge:
    _public.__module__ = __name__  # what pickles name


def __getattr__(name: str) -> Any:
    if name == "LoraModel":  # the tuner, which pickles look for here
        return swap.load_swapping().LoraModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
