"""Making quantized layers dense, as the copies that peft's `modules_to_save` trains must be."""

from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from safeq import ops
from safeq.nn.merged import MergeTarget
from safeq.weights import current_weight, holds_floats, layers_and_stacks
from safeq.weights.bnb.layers import plain_torch
from safeq.weights.bnb.write import keep_dense

_MARK = "holds_trainable_copies"


def dequantize_in_place(layer: Any, dtype: torch.dtype) -> None:
    """Give a quantized layer its dequantized weight, which then stays dense."""
    with plain_torch():
        weight = current_weight(layer)
        assert weight is not None
        keep_dense(layer, ops.dequantize(weight, torch.float32).view(weight.shape).to(dtype))
    current_weight(layer)  # lets go of the packed bytes


def dequantize_copies(parent: nn.Module, name: str, child: nn.Module) -> None:
    """For the registration hook. peft adds an empty dict to its wrapper, then each copy to it."""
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
