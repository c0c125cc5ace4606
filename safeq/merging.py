"""Turning a quantized model and its adapters into a dense model."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import peft
import psutil
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from accelerate.utils import extract_model_from_parallel, has_offloaded_params
from torch import nn

from safeq import graphs
from safeq.nn import adoption, lora
from safeq.nn.base import saving_with_adapters
from safeq.nn.dense import dense_layer
from safeq.nn.hooks import loaded, share_hooks
from safeq.weights import is_sharded, quantized_layers

_GIB = 2**30


def merge(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> nn.Module:
    """Return the dense model, its active adapters summed in float32 and rounded once.

    Like peft's `merge_and_unload`, this consumes `model`: use the result. `dtype` defaults to that
    of the parameters that are not quantized, and `device` to where each layer is. If the result
    would not fit, `torch.OutOfMemoryError` is raised and nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"safeq.merge takes a torch.nn.Module, not {type(model).__name__}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    # A tensor resolves "cuda" to an index, and fails early on a device that is not there.
    return _merge(model, dtype, None if device is None else torch.empty(0, device=device).device)


class LoraModel(peft.LoraModel):
    """peft's tuner on a patched model: the methods that concern all layers at once."""

    def merge_and_unload(
        self,
        progressbar: bool = False,
        safe_merge: bool = False,
        adapter_names: list[str] | None = None,
    ) -> nn.Module:
        """The same dense model as `safeq.merge`."""
        return _merge(self, None, None, progressbar, safe_merge, adapter_names)

    def merge_adapter(self, *args: Any, **kwargs: Any) -> None:
        if _calling_module().startswith("trl."):
            raise RuntimeError(
                "This version of TRL merges the adapter and sends the quantized weights to vLLM. "
                "They cannot hold it, so vLLM would sample from the base model. Upgrade TRL: 1.21 "
                "adds the adapter to a dense copy."
            )
        super().merge_adapter(*args, **kwargs)

    def delete_adapter(self, adapter_name: str) -> None:
        if lora.is_merged(self, adapter_name):
            raise ValueError(
                f"Cannot delete the adapter {adapter_name!r} while it is merged. Unmerge it first, "
                "or call safeq.merge(model) for a dense model that includes it."
            )
        super().delete_adapter(adapter_name)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with saving_with_adapters():
            return super().state_dict(*args, **kwargs)


adoption.register(LoraModel)


def _calling_module() -> str:
    """The name of the module whose code called into peft."""
    modules = (entry.frame.f_globals.get("__name__", "") for entry in inspect.stack(0))
    return next((name for name in modules if not name.startswith(("safeq.", "peft."))), "")


def _merge(
    model: nn.Module,
    dtype: torch.dtype | None,
    device: torch.device | None,
    progressbar: bool = False,
    safe: bool = False,
    names: list[str] | None = None,
) -> nn.Module:
    if any(is_sharded(layer) for _, layer in quantized_layers(model)):
        raise RuntimeError(
            "Cannot merge a model that FSDP has sharded. Save the adapter, then load it onto the "
            "base model in one process and call safeq.merge there."
        )
    lora.check_mergeable(model, names)
    root = nn.ModuleDict({"model": model})  # so that `model` itself can be the layer to replace
    quantized = {layer for _, layer in quantized_layers(model)}
    places = list(_places(root, quantized))
    layers = list(dict.fromkeys(layer for _, _, layer in places))
    inside = {id(p) for layer in layers for p in layer.parameters()}
    others = [p for p in model.parameters() if id(p) not in inside and p.is_floating_point()]
    dtype = dtype or _usual_dtype(others, quantized)
    _check_fit([lora.base_of(layer) for layer in layers], others, dtype, device)

    # Every dense layer is built before any is put in place, so a failure loses nothing.
    dense = {}
    for layer in layers:
        base = lora.base_of(layer)
        steps = lora.pending_merges(layer, names, safe)
        dense[layer] = dense_layer(base, steps, dtype, device or _device_of(base))

    graphs.remove(model)
    for parent, name, layer in places:
        parent._modules[name] = dense[layer]
    for layer, replacement in dense.items():
        base = lora.base_of(layer)
        share_hooks(base, replacement)
        if device is None and hasattr(base, "_hf_hook"):
            hook = AlignDevicesHook(_device_of(base), io_same_device=has_offloaded_params(base))
            add_hook_to_module(replacement, hook)
    merged = lora.unload(root["model"], progressbar, safe, names)
    if device is not None:
        _gather(merged, device)
    _cast(merged, dtype)
    _forget_quantization(merged, dtype)
    return merged


def _places(parent: nn.Module, quantized: set[Any]) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """(parent, name, layer) for every quantized layer, or for the adapter layer around it."""
    for name, child in parent._modules.items():
        if child is not None and lora.base_of(child) in quantized:
            yield parent, name, child
        elif child is not None:
            yield from _places(child, quantized)


def _usual_dtype(others: list[nn.Parameter], quantized: set[Any]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    # Trainable copies are often float32 in a 16-bit model.
    for parameter in [p for p in others if not p.requires_grad] or others:
        sizes[parameter.dtype] += parameter.numel()
    if not sizes:
        sizes.update(getattr(layer, "compute_dtype", None) or torch.float32 for layer in quantized)
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def _device_of(layer: Any) -> torch.device:
    return torch.device("cpu") if has_offloaded_params(layer) else layer.weight.device


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _check_fit(
    layers: list[Any], others: list[nn.Parameter], dtype: torch.dtype, device: torch.device | None
) -> None:
    needed: Counter[torch.device] = Counter()
    scratch: Counter[torch.device] = Counter()
    for layer in layers:
        target, count = device or _device_of(layer), layer.in_features * layer.out_features
        needed[target] += count * dtype.itemsize
        scratch[target] = max(scratch[target], count * torch.float32.itemsize)
    for parameter in others:
        target = device or parameter.device
        if target.type != "meta" and (target != parameter.device or dtype != parameter.dtype):
            needed[target] += parameter.numel() * dtype.itemsize
    for target, size in (needed + scratch).items():
        if size > (free := free_bytes(target)):
            raise torch.OutOfMemoryError(
                f"The dense {dtype} model needs {size / _GIB:.2f} GiB more on {target}, which has "
                f"{free / _GIB:.2f} GiB free. Nothing has changed. Choose a roomier device or a "
                'smaller dtype, as in safeq.merge(model, device="cpu", dtype=torch.bfloat16).'
            )


def _gather(model: nn.Module, device: torch.device) -> None:
    """Put the whole model on `device`, ending accelerate's dispatch and offloading."""
    for module in model.modules():
        with loaded(module):
            tensors = dict(module._parameters), dict(module._buffers)
        remove_hook_from_module(module)
        module._parameters.update(tensors[0])
        module._buffers.update(tensors[1])
        vars(module).pop("hf_device_map", None)
    nn.Module.to(model, device)  # transformers' own `to` still takes the model for quantized


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Dense layers, unlike quantized ones, need their input's dtype. Buffers keep theirs."""
    spared = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        spared.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        keep = parameter.dtype == torch.float32 and any(f".{s}." in f".{name}." for s in spared)
        if parameter.is_floating_point() and parameter.dtype != dtype and not keep:
            parameter.data, parameter.grad = parameter.data.to(dtype), None


def _forget_quantization(model: nn.Module, dtype: torch.dtype) -> None:
    """Or transformers would save a config that quantizes the weights again on loading."""
    for module in model.modules():
        state = vars(module)
        if "hf_quantizer" in state:
            state["hf_quantizer"].remove_quantization_config(module)
            # Saving would undo the renamings of the last load, which may have been an adapter's.
            state.pop("_weight_conversions", None)
        for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
            state.pop(flag, None)
        config = getattr(state.get("config"), "__dict__", {})
        if config.pop("_is_quantized", False):
            config["dtype"] = dtype
