"""Dense weights for the copies that peft's `modules_to_save` trains, since bytes cannot learn."""

from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from safeq.nn.dense import dequantize_in_place
from safeq.nn.merged import MergeTarget
from safeq.weights import holds_floats, layers_and_stacks

_MARK = "holds_trainable_copies"


def dequantize_copies(parent: nn.Module, name: str, child: nn.Module) -> None:
    """A registration hook. peft adds an empty dict to its wrapper, and then each copy to that."""
    if _MARK in vars(parent):
        for layer in _packed_layers(child):
            dequantize_in_place(layer, torch.float32)
    elif name == "modules_to_save" and isinstance(parent, ModulesToSaveWrapper):
        for layer in _packed_layers(parent.original_module):
            # Only a linear layer's dense weight would be saved as the dense model holds it.
            if "owner" in vars(layer) or getattr(layer, "source_cls", None) is Conv1D:
                raise TypeError(
                    f"modules_to_save cannot train this {type(parent.original_module).__name__}, "
                    "which holds quantized experts or a quantized Conv1D. Name it in "
                    "llm_int8_skip_modules too."
                )
            vars(child)[_MARK] = True


def _packed_layers(module: nn.Module) -> list[Any]:
    layers = (layer for _, layer in layers_and_stacks(module))
    return [layer for layer in layers if isinstance(layer, MergeTarget) and not holds_floats(layer)]
