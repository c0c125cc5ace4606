"""The parts of a model that peft has adapted, and what is wrong with the parameters that train."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn

from safeq.report import Finding
from safeq.weights import quantized_layers

Key = TypeVar("Key")
_WRAPPED = (".base_layer", ".original_module")  # what peft adds to a layer's name
_ORDINARY_UPDATE = 2e-4  # LoRA's usual learning rate, which is about the size of Adam's steps
_SAMPLED = 1024  # values of each parameter
_TO_FLOAT32 = "Before making the optimizer, set p.data = p.data.float() for each trainable p."
_TORCH_WRAPPERS = re.compile(r"\b_(\w+_wrapped_module|orig_mod)\b\.?")  # FSDP's, compile's, ...


class Adapted(NamedTuple):
    """A model that adapters were added to."""

    prefix: str  # its name in the model that is being diagnosed
    model: Any
    configs: dict[str, Any]  # by adapter

    def place(self, name: str) -> str:
        return f"{self.prefix}.{name}".strip(".")


def adapted_parts(model: nn.Module) -> list[Adapted]:
    configs: dict[nn.Module, dict[str, Any]] = {}
    parts = []
    for name, module in model.named_modules():
        if isinstance(module, BaseTuner):
            configs[module.model] = module.peft_config
        elif isinstance(module, PeftModel):  # prompt learning has no tuner
            configs[module.base_model] = module.peft_config
        elif found := configs.get(module) or vars(module).get("peft_config"):
            parts.append(Adapted(name, module, found))
    return parts


def saved_name(name: str) -> str:
    """A layer's name in the model before peft wrapped it."""
    for part in _WRAPPED:
        name = name.replace(part, "")
    return name


def plain_name(name: str) -> str:
    """A module's or a parameter's name before peft and torch wrapped anything."""
    return _TORCH_WRAPPERS.sub("", saved_name(name)).removesuffix(".")


def adapter_parameters(layer: Any) -> Iterator[tuple[str, nn.Parameter]]:
    """(adapter's name, parameter) for the parameters that peft has added to a layer."""
    for role in getattr(type(layer), "adapter_layer_names", ()):
        if (container := layer._modules.get(role)) is not None:
            for name, parameter in container.named_parameters():
                yield name.partition(".")[0], parameter


def is_whole(tensor: torch.Tensor) -> bool:
    """Reading a shard's values would make every process of FSDP wait for this one."""
    return type(tensor) in (nn.Parameter, torch.Tensor) and bool(tensor.data_ptr())


def read_together(scalars: Mapping[Key, torch.Tensor]) -> dict[Key, float]:
    """Their values, with one wait for each device."""
    by_device: dict[torch.device, list[Key]] = defaultdict(list)
    for key, scalar in scalars.items():
        by_device[scalar.device].append(key)
    values: dict[Key, float] = {}
    for keys in by_device.values():
        values.update(zip(keys, torch.stack([scalars[key] for key in keys]).tolist(), strict=True))
    return {key: float(values[key]) for key in scalars}


def find_adapter_faults(model: nn.Module) -> Iterator[Finding]:
    yield from _wrapped_twice(model)
    yield from _wrapped_as_plain(model)
    yield from _not_finite(model)
    yield from _frozen(model)
    # As loaded, every dense parameter requires a gradient until peft freezes it.
    if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        yield from _float16(trainable)
        yield from _rounded_updates(trainable)


def _wrapped_twice(model: nn.Module) -> Iterator[Finding]:
    message = (
        "peft has wrapped this model twice. The adapters' names get a second prefix, so saved "
        "ones match no layer when they are loaded, and the outputs lack them."
    )
    fix = (
        "Call get_peft_model or PeftModel.from_pretrained once, on a freshly loaded base model. "
        "Add further adapters with model.add_adapter or model.load_adapter."
    )
    for name, module in model.named_modules():
        if isinstance(module, BaseTuner) and isinstance(module.model, PeftModel | BaseTuner):
            yield Finding("wrapped-twice", name, message, fix)


def _wrapped_as_plain(model: nn.Module) -> Iterator[Finding]:
    for name, layer in quantized_layers(model):
        parent, _, role = name.rpartition(".")
        method, _, file = type(model.get_submodule(parent)).__module__.rpartition(".")
        # Only some of peft's methods have classes for bitsandbytes. The others use one for all.
        plain = role == "base_layer" and method.startswith("peft.tuners.") and file == "layer"
        if plain and find_spec(f"{method}.bnb"):
            message = (
                f"peft wrapped this {type(layer).__name__} as an unquantized layer. Its adapter "
                "may be made in the packed bytes' dtype, and merging would add to those bytes."
            )
            fix = "Set model.is_loaded_in_4bit (or _8bit) to True before get_peft_model."
            yield Finding("wrapped-as-plain", parent, message, fix)


def _not_finite(model: nn.Module) -> Iterator[Finding]:
    added = {p for module in model.modules() for _, p in adapter_parameters(module) if is_whole(p)}
    finite = read_together(
        {n: p.isfinite().all() for n, p in model.named_parameters() if p in added}
    )
    if bad := [name for name in finite if not finite[name]]:
        message = f"{len(bad)} of {len(finite)} adapter parameters hold NaN or infinity."
        fix = "Load an earlier checkpoint. If training diverged, lower the rate or use bfloat16."
        yield Finding("non-finite-adapter", bad[0], message, fix)


def _frozen(model: nn.Module) -> Iterator[Finding]:
    """Active adapters that were made for training, and of which no part trains."""
    trains: dict[str, bool] = defaultdict(bool)
    for_inference = set()
    for module in model.modules():
        configs = vars(module).get("peft_config", {})
        for_inference |= {name for name, config in configs.items() if config.inference_mode}
        if isinstance(module, BaseTunerLayer) and not module.disable_adapters:
            for adapter, parameter in adapter_parameters(module):
                if adapter in module.active_adapters:
                    trains[adapter] |= parameter.requires_grad
    fix = (
        "Call prepare_model_for_kbit_training before get_peft_model, or model.set_adapter(name) "
        "after it. If the model is only for inference, nothing is wrong."
    )
    for adapter, trainable in trains.items():
        if not trainable and adapter not in for_inference:
            message = f"The adapter {adapter!r} was made trainable, but a later step froze it."
            yield Finding("frozen-adapter", "", message, fix, "warning")


def _float16(trainable: dict[str, nn.Parameter]) -> Iterator[Finding]:
    if names := [name for name, p in trainable.items() if p.dtype == torch.float16]:
        message = (
            f"{len(names)} trainable parameters are float16. The gradient scaler of fp16=True "
            "refuses them, and without one Adam's steps can underflow to NaN."
        )
        yield Finding("float16-trainable", names[0], message, _TO_FLOAT32, "warning")


def _rounded_updates(trainable: dict[str, nn.Parameter]) -> Iterator[Finding]:
    stuck = {}
    for name, parameter in trainable.items():
        if parameter.dtype in (torch.bfloat16, torch.float16) and is_whole(parameter):
            values = parameter.detach().flatten()
            # An odd stride does not stay in one column.
            sample = values[:: len(values) // _SAMPLED | 1].abs()
            stuck[name] = (sample + _ORDINARY_UPDATE == sample).float().mean()
    if names := [name for name, share in read_together(stuck).items() if share > 0.75]:
        dtype = str(trainable[names[0]].dtype).removeprefix("torch.")
        message = (
            f"{len(names)} trainable parameters are {dtype}, which rounds an update of "
            f"{_ORDINARY_UPDATE} away from most of their values. They will not learn, unless the "
            "optimizer keeps float32 copies or rounds stochastically."
        )
        yield Finding("rounded-updates", names[0], message, _TO_FLOAT32, "warning")
