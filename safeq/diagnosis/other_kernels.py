"""Layers that a framework computes by itself, with a method that it has bound to their parent.

axolotl's LoRA kernels do: they dequantize the weight and add the adapter. The result is right,
but the layer is never called, so safeq does not run there.
"""

import inspect
from types import FunctionType, MethodType

from torch import nn

from safeq.diagnosis.code_names import own_names, package_of
from safeq.nn.merge_steps import base_of
from safeq.weights.live import LAYER_TYPES

_FRAMEWORKS = ("axolotl", "unsloth")  # a trial step shows those of any other


def taken_over(model: nn.Module) -> dict[nn.Module, str]:
    """For each such bitsandbytes layer, the name of the function that stands in for it."""
    taken: dict[nn.Module, str] = {}
    for module in model.modules():
        for method in vars(module).values():
            function = inspect.unwrap(method.__func__) if type(method) is MethodType else None
            if not isinstance(function, FunctionType) or package_of(function) not in _FRAMEWORKS:
                continue
            path = f"{function.__module__}.{function.__name__}"
            for name in own_names(function) if "lora" in path else ():
                child = module._modules.get(name)
                if child is not None and isinstance(base := base_of(child), LAYER_TYPES):
                    taken[base] = path
    return taken
