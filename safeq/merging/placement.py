"""The dtype and the device of each parameter of the merged model, and whether it fits there."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from safeq.backends.memory import free_bytes
from safeq.merging.config import pretrained_parts
from safeq.merging.sites import device_of, is_quantized, stays_quantized, targets, written_by
from safeq.nn.hooks import bring_in
from safeq.nn.swap import base_of, is_adapter_layer
from safeq.private.diffusers import LOADED_DTYPE
from safeq.private.transformers import kept_in_float32
from safeq.weights import LAYER_TYPES, GuardedLayer, is_finite, is_packed
from safeq.weights.bnb.write import move_state
from safeq.weights.rounding import narrow

_GIB = 2**30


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


def check_fit(
    model: nn.Module, dtype: torch.dtype, device: torch.device | None, quantized: bool = False
) -> None:
    """The old dense tensors live until the end, so that a failure loses nothing."""
    needed: Counter[torch.device] = Counter()
    scratch: Counter[torch.device] = Counter()
    for module, count in _rebuilt(model):
        target = device or device_of(module)
        if quantized and stays_quantized(module):
            packed = sum(parameter.nbytes for parameter in module.parameters())
            needed[target] += packed * (target != device_of(module))
            scratch[target] = max(scratch[target], packed)
            continue
        needed[target] += count * dtype.itemsize
        scratch[target] = max(scratch[target], count * torch.float32.itemsize)
    for parameter in plain_parameters(model):
        target = device or parameter.device
        if target.type != "meta" and (target != parameter.device or dtype != parameter.dtype):
            needed[target] += parameter.numel() * dtype.itemsize
    kind = "merged" if quantized else f"dense {dtype}"
    for target, size in (needed + scratch).items():
        if size > (free := free_bytes(target)):
            raise torch.OutOfMemoryError(
                f"The {kind} model needs {size / _GIB:.2f} GiB more on {target}, which has "
                f"{free / _GIB:.2f} GiB free. Nothing has changed. Choose a roomier device or a "
                'smaller dtype, as in safeq.merge(model, device="cpu", dtype=torch.bfloat16).'
            )


def _rebuilt(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    """Each module that gets new weights, and their number."""
    module: Any
    written: set[tuple[nn.Module, str]] = set()
    for module in model.modules():
        if is_quantized(module):
            yield module, sum(each.in_features * each.out_features for each in targets(module))
        elif is_adapter_layer(module) and not is_quantized(base_of(module)):
            written.update(written_by(module))
    for module, name in written:
        yield module, module.get_parameter(name).numel()


def gather(model: nn.Module, device: torch.device) -> None:
    """Put the whole model on `device`, ending accelerate's dispatch and offloading."""
    for module in model.modules():
        bring_in(module)
        vars(module).pop("hf_device_map", None)
        if isinstance(module, LAYER_TYPES) and not isinstance(module, GuardedLayer):
            move_state(module, lambda tensor: tensor.to(device))  # `to` leaves some scales behind
    nn.Module.to(model, device)  # transformers' own `to` still takes the model for quantized
