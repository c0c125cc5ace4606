"""transformers' layers of experts: recognizing them, and keeping others off their packed stacks."""

import math
import re
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter
from transformers.integrations import moe

from safeq.private.torch import NAME_METHOD
from safeq.private.transformers import CONVERSIONS, POST_EXPERT_NORM
from safeq.weights.format import BLOCKSIZE

Shape = tuple[int, int, int]  # experts, rows and columns, as stored

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")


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


def unsupported(
    module: nn.Module, shapes: dict[str, Any], blocksize: int = BLOCKSIZE
) -> str | None:
    """Why safeq cannot run these experts in 4 bits, if it cannot."""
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


def is_liger(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("liger_kernel.")


class KeepsForward(nn.Module):
    """Drops the forward that Liger Kernel puts on an instance, since that needs dense stacks."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "forward" in self.__dict__:
            self.drop_liger()
        return super().__call__(*args, **kwargs)

    def drop_liger(self) -> None:
        if is_liger(self.__dict__.get("forward")):
            del self.__dict__["forward"]
            self.__dict__.pop(NAME_METHOD, None)

    def __getstate__(self) -> dict[str, Any]:
        self.drop_liger()
        return super().__getstate__()


def builds_stacks(conversion: Any) -> bool:
    return conversion.target_patterns[0].rpartition(".")[2] in STACK_NAMES


def save_as_they_are(model: Any, names: Collection[str]) -> None:
    """Drop the conversions that produce the named parameters.

    Saving runs those of the last load backwards, or else the architecture's. They would split a
    stack by expert, as if its packed bytes were matrices.
    """
    conversions = vars(model).get(CONVERSIONS)
    if conversions is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [c for c in usual if not isinstance(c, PrefixChange)]

    def produces_any(conversion: Any) -> bool:
        if not (isinstance(conversion, WeightConverter) or builds_stacks(conversion)):
            return False
        patterns = [target.replace("*", ".*") for target in conversion.target_patterns]
        return any(re.search(pattern, name) for pattern in patterns for name in names)

    vars(model)[CONVERSIONS] = [c for c in conversions if not produces_any(c)]
