"""Mixtures of experts in 4 bits: the swap-ins for transformers' experts and for peft's wrapper."""

from safeq.experts.interface import is_supported
from safeq.experts.lora import ParamWrapper
from safeq.experts.module import Experts, quantize, stacks
from safeq.experts.patching import check_release, plan_adoption, release
from safeq.experts.stack import Stack

__all__ = [
    "Experts",
    "ParamWrapper",
    "Stack",
    "check_release",
    "is_supported",
    "plan_adoption",
    "quantize",
    "release",
    "stacks",
]

for _public in (Experts, Stack, ParamWrapper):
    _public.__module__ = __name__  # what pickles name
Experts.blank.__module__ = __name__
