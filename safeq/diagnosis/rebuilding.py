"""What a saved adapter and the base that it names would not give back."""

from collections.abc import Iterator
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from torch.nn.parameter import is_lazy
from transformers import PreTrainedModel

from safeq.diagnosis.adapted import Adapted, adapted_parts, adapter_parameters, plain_name
from safeq.diagnosis.saved_files import saved_keys
from safeq.nn.merge_steps import base_of
from safeq.private.transformers import is_initialized
from safeq.report import Finding
from safeq.weights.live import holds_floats, layers_and_stacks

MERGED_FROM = "merged_from"  # on a model that `safeq.merge` has changed: its `name_or_path` then


def find_rebuilding_faults(model: nn.Module) -> Iterator[Finding]:
    for part in adapted_parts(model):
        if isinstance(part.model, PreTrainedModel):  # others are not rebuilt from a name
            yield from _unsaved(part)
            yield from _other_base(part)


def _unsaved(part: Adapted) -> Iterator[Finding]:
    outside = _outside_adapters(part)
    new = _newly_initialized(part.model, outside)
    for name, (_, parameter) in outside.items():
        if name in new and not parameter.requires_grad:
            layer = plain_name(name).rpartition(".")[0]
            message = (
                f"{layer} is not in the checkpoint, so it is random. It is neither trained nor "
                "saved with the adapter, and the next load will draw other values."
            )
            fix = f"Add {layer!r} to modules_to_save, or load a checkpoint that has it."
            yield Finding("random-layer", part.place(name), message, fix, "warning")
        elif parameter.requires_grad and not ("bias" in name and _saves_biases(part)):
            message = "It is trained, but lies outside the adapters and modules_to_save."
            fix = "Name its module in modules_to_save, so that peft saves it, or save it yourself."
            yield Finding("unsaved-parameter", part.place(name), message, fix, "warning")


def _outside_adapters(part: Adapted) -> dict[str, tuple[nn.Module, nn.Parameter]]:
    """The parameters that an adapter's file leaves out, each with its module."""
    saved: set[nn.Parameter] = set()
    module: Any
    for module in part.model.modules():
        if isinstance(module, ModulesToSaveWrapper):  # its copy stands in for the original
            saved.update(module.parameters())
        elif isinstance(module, BaseTunerLayer):
            own = (child for role, child in module.named_children() if role != "base_layer")
            saved.update(p for child in own for p in child.parameters())
            saved.update(module.parameters(recurse=False))
        else:
            saved.update(p for _, p in adapter_parameters(module))
    return {
        name: (module, parameter)
        for prefix, module in part.model.named_modules()
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if parameter not in saved and not is_lazy(parameter) and "flat_param" not in name
    }


def _saves_biases(part: Adapted) -> bool:
    return any(getattr(config, "bias", "none") != "none" for config in part.configs.values())


def _newly_initialized(model: Any, parameters: dict[str, tuple[Any, nn.Parameter]]) -> list[str]:
    """The matrices that transformers drew at random, because the checkpoint has none of the name.

    It marks each tensor that it loads. But a cast or a copy can lose the mark, and a load can
    rename a key, so a matrix counts only if it has neither. The files are opened only then.
    """
    packed = {layer.weight for _, layer in layers_and_stacks(model) if not holds_floats(layer)}
    tied = vars(model).get("all_tied_weights_keys", {})
    loaded = {
        name: is_initialized(p)
        for name, (module, p) in parameters.items()
        if is_initialized(module) and p.dim() > 1
        if not (p.is_meta or p in packed or plain_name(name) in tied)
    }
    unmarked = [name for name in loaded if not loaded[name]]
    if not unmarked or not any(loaded.values()) or MERGED_FROM in vars(model):
        return []
    keys = saved_keys(model.name_or_path)
    ends = {name: ".".join(plain_name(name).split(".")[-3:]) for name in unmarked}
    return [
        name
        for name, end in ends.items()
        if keys and not any(key.endswith(end) or end.endswith(f".{key}") for key in keys)
    ]


def _other_base(part: Adapted) -> Iterator[Finding]:
    """An adapter's config names its base by the folder or the repository that was loaded."""
    source = part.model.name_or_path
    adapted = {
        base_of(module)
        for module in part.model.modules()
        if getattr(module, "merged", False) is True
    }
    unloaded = any(
        getattr(layer, "merged_terms", ()) and getattr(layer, "owner", layer) not in adapted
        for _, layer in layers_and_stacks(part.model)
    )
    if not source or not (unloaded or vars(part.model).get(MERGED_FROM) == source):
        return
    for adapter, config in part.configs.items():
        if (config.base_model_name_or_path or source) == source:
            message = (
                f"An earlier adapter was merged into this model in memory, but {adapter!r} will be "
                f"saved with {source} as its base, which lacks that merge."
            )
            fix = (
                "Save the merged model, and load it again before you add the adapter. If it is "
                f"saved, set peft_config[{adapter!r}].base_model_name_or_path to its folder."
            )
            yield Finding("merged-base", part.prefix, message, fix, "warning")
