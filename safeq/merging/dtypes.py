"""Which dtype each parameter of the merged model gets."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from safeq.merging.layers import is_finite, is_packed, is_quantized
from safeq.merging.saving import pretrained_parts
from safeq.nn.merge_steps import base_of
from safeq.private.diffusers import LOADED_DTYPE
from safeq.private.transformers import kept_in_float32
from safeq.weights.narrowing import narrow


class Precision:
    """One dtype, but for the modules that the architecture keeps in float32."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self.dtype = dtype or _loaded_dtype(model)
        self.spared: set[str] = set()
        for part in pretrained_parts(model):
            self.spared.update(kept_in_float32(part, strictly=True))
            # transformers heeds this list only in float16, and diffusers always.
            if self.dtype == torch.float16 or isinstance(getattr(part, "config", None), dict):
                self.spared.update(kept_in_float32(part))

    def dtype_of(self, tensor: torch.Tensor, name: str) -> torch.dtype:
        """What a dense layer's parameter becomes. `name` is its path in the model."""
        spared = any(f".{module}." in f".{name}." for module in self.spared)
        return torch.float32 if spared and tensor.dtype == torch.float32 else self.dtype

    def cast(self, module: nn.Module, path: str, quantized: bool = False) -> None:
        """Dense layers, unlike quantized ones, need their input's dtype. Buffers keep theirs."""
        for name, parameter in module.named_parameters():
            if is_packed(parameter) or not parameter.is_floating_point():
                continue
            dtype = self.dtype if quantized else self.dtype_of(parameter, f"{path}.{name}")
            if parameter.dtype == dtype:
                continue
            cast = narrow(parameter.data, dtype)
            if not (cast.is_meta or is_finite(cast)) and is_finite(parameter):
                raise ValueError(
                    f"NaNs detected in the merged weights: {name} overflows {self.dtype}. "
                    "Call safeq.merge(model, dtype=torch.bfloat16)."
                )
            parameter.data, parameter.grad = cast, None


def plain_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The float parameters outside quantized modules and their adapters."""
    layers = [module for module in model.modules() if is_quantized(base_of(module))]
    inside = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return [p for p in model.parameters() if id(p) not in inside and p.is_floating_point()]


def _loaded_dtype(model: nn.Module) -> torch.dtype:
    plain = plain_parameters(model)
    # Trainable copies are often float32 in a 16-bit model.
    plain = [parameter for parameter in plain if not parameter.requires_grad] or plain
    sizes: Counter[torch.dtype] = Counter()
    for parameter in plain:
        sizes[parameter.dtype] += parameter.numel()
    if not sizes:
        layers = filter(is_quantized, model.modules())
        sizes.update(getattr(layer, "compute_dtype", None) or torch.float32 for layer in layers)
    usual = max(sizes, key=sizes.__getitem__, default=torch.float32)
    parts = pretrained_parts(model)
    if usual != torch.float32 or not parts:
        return usual
    # `prepare_model_for_kbit_training` widens every parameter, but leaves the config.
    config: Any = getattr(parts[0], "config", None)
    stated = getattr(config, LOADED_DTYPE, None) or getattr(config, "dtype", None)
    if isinstance(stated, str) and plain:
        # Saving has overwritten it with the widened dtype's name. The values still tell.
        return _narrowest(max(plain, key=lambda p: 0 if p.is_meta else p.numel()))
    return stated if isinstance(stated, torch.dtype) else usual


def _narrowest(parameter: nn.Parameter) -> torch.dtype:
    sample = parameter.detach().flatten()[: 1 << 20]
    for dtype in () if sample.is_meta else (torch.bfloat16, torch.float16):
        if torch.equal(sample.to(dtype).to(sample), sample):
            return dtype
    return torch.float32
