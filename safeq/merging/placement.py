"""Whether the merged model fits, and putting it on one device."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from safeq.memory.meters import host_free_bytes
from safeq.merging import layers
from safeq.merging.dtypes import plain_parameters
from safeq.nn.hooks import bring_in
from safeq.nn.merge_steps import base_of, is_adapter_layer, written_by
from safeq.weights import GuardedLayer
from safeq.weights.moving import move_state

_GIB = 2**30


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return host_free_bytes()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def check_fit(
    model: nn.Module, dtype: torch.dtype, device: torch.device | None, quantized: bool = False
) -> None:
    """The old dense tensors live until the end, so that a failure loses nothing."""
    needed: Counter[torch.device] = Counter()
    scratch: Counter[torch.device] = Counter()
    for module, count in _rebuilt(model):
        target = device or layers.device_of(module)
        if quantized and layers.stays_quantized(module):
            packed = sum(parameter.nbytes for parameter in module.parameters())
            needed[target] += packed * (target != layers.device_of(module))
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
        if isinstance(module, layers.BITSANDBYTES_LAYERS):
            yield module, module.in_features * module.out_features
        elif layers.is_quantized(module):
            yield module, module.dense_numel()
        elif is_adapter_layer(module) and not layers.is_quantized(base_of(module)):
            written.update(written_by(module))
    for module, name in written:
        yield module, module.get_parameter(name).numel()


def gather(model: nn.Module, device: torch.device) -> None:
    """Put the whole model on `device`, ending accelerate's dispatch and offloading."""
    for module in model.modules():
        bring_in(module)
        vars(module).pop("hf_device_map", None)
        if isinstance(module, layers.BITSANDBYTES_LAYERS) and not isinstance(module, GuardedLayer):
            move_state(module, lambda tensor: tensor.to(device))  # `to` leaves some scales behind
    nn.Module.to(model, device)  # transformers' own `to` still takes the model for quantized
