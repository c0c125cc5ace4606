"""The parts of a model that peft has adapted, and a quick way to read many of their values."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from safeq.diagnosis.skip_list import saved_name

Key = TypeVar("Key")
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
