"""Recognizing the modules on transformers' experts interface."""

import math
from typing import Any

from torch import nn
from transformers.integrations import moe

from safeq import private
from safeq.experts.liger import is_liger
from safeq.private.transformers import POST_EXPERT_NORM

Shape = tuple[int, int, int]  # experts, rows and columns, as stored

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
BLOCKSIZE = 64  # the only one that transformers quantizes with


def is_supported(module: nn.Module) -> bool:
    """Whether `module` is a layer of experts, of the kind that `safeq.load` quantizes.

    Liger's class, which stands in for a model's own, has the usual layout and none of the flags.
    """
    if is_liger(type(module).forward):
        return type(module).__name__ == "LigerExperts"
    return all(flag in vars(module) for flag in ("is_transposed", "has_gate", "has_bias"))


def stack_names(module: nn.Module) -> tuple[str, str]:
    """The names of the stack that widens and of the one that narrows again."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def obstacle(module: nn.Module, shapes: dict[str, Any], blocksize: int = BLOCKSIZE) -> str | None:
    """Why safeq cannot run these experts in 4 bits, if it cannot."""
    if reason := private.obstacle(private.NO_EXPERTS):
        return reason
    if getattr(module, "has_post_expert_norm", False) and not hasattr(module, POST_EXPERT_NORM):
        return f"its class has no {POST_EXPERT_NORM}"
    forward = type(module).forward
    if not (is_liger(forward) or getattr(forward, "__globals__", None) is vars(moe)):
        return "its class has a forward of its own"
    for name in stack_names(module):
        shape = shapes.get(name, ())
        if len(shape) != 3:
            return f"its {name} is not a stack of matrices"
        if math.prod(shape[1:]) % blocksize:
            return f"an expert's {name} of {list(shape[1:])} is not whole blocks of {blocksize}"
    return None
