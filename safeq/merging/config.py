"""Making the config agree with the merged weights, so that `from_pretrained` gives them back."""

import copy
from typing import Any

import torch
from peft import PeftMixedModel, PeftModel
from torch import nn
from transformers import PreTrainedModel

from safeq.diagnosis.erased import RECORD
from safeq.diagnosis.rebuilding import MERGED_FROM
from safeq.experts.interface import save_as_they_are
from safeq.nn.hooks import loaded
from safeq.private.diffusers import LOADED_DTYPE, drop_from_config
from safeq.private.transformers import CONVERSIONS, HAS_ADAPTER, IS_QUANTIZED, declare_ties
from safeq.repairs.skip_list import record_dense_layers
from safeq.weights import is_packed
from safeq.weights.snapshot import configs_within

# What the loaders of transformers and diffusers leave on a quantized model.
_LEFTOVERS = (
    "hf_quantizer",
    "quantization_method",
    "is_quantized",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "is_4bit_serializable",
    "is_8bit_serializable",
)
_CONFIG_LEFTOVERS = ("quantization_config", LOADED_DTYPE, IS_QUANTIZED)


def pretrained_parts(model: nn.Module) -> list[Any]:
    """The modules that a config rebuilds when they are loaded, outermost first."""
    parts = [module for module in model.modules() if hasattr(type(module), "save_pretrained")]
    return [part for part in parts if not isinstance(part, PeftModel | PeftMixedModel)]


def forget_quantization_and_adapters(model: nn.Module, dtype: torch.dtype) -> None:
    """Or saving would write an adapter, or a config that quantizes the weights again."""
    _forget(model, dtype, _LEFTOVERS)
    for part in pretrained_parts(model):
        if isinstance(part, PreTrainedModel):
            for config in part.config, *configs_within(part.config):
                for name in _CONFIG_LEFTOVERS:
                    vars(config).pop(name, None)
        else:
            drop_from_config(part, _CONFIG_LEFTOVERS)


def forget_adapters(model: nn.Module, dtype: torch.dtype) -> None:
    """Make a model that stays quantized save as itself, with a true list of its dense layers."""
    _forget(model, dtype, ())
    record_dense_layers(model, always=True)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and (packed := _packed_names(part)):
            save_as_they_are(part, packed)
            settings: Any = getattr(part.config, "quantization_config", None)
            if getattr(settings, "llm_int8_enable_fp32_cpu_offload", False):
                # With it, stock takes whatever a later load puts on the CPU for dense.
                part.config.quantization_config = settings = copy.copy(settings)
                settings.llm_int8_enable_fp32_cpu_offload = False


def _packed_names(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if is_packed(parameter)]


def _forget(model: nn.Module, dtype: torch.dtype, leftovers: tuple[str, ...]) -> None:
    for module in model.modules():
        state = vars(module)
        if isinstance(module, PreTrainedModel) and "peft_config" in state:
            state[MERGED_FROM] = module.name_or_path  # which a later adapter would name as its base
        if "hf_quantizer" in state or "peft_config" in state:
            # Saving would undo the renamings of the last load, which may have been an adapter's.
            state.pop(CONVERSIONS, None)
        for name in ("peft_config", HAS_ADAPTER, *leftovers):
            state.pop(name, None)
        if isinstance(module, PreTrainedModel):
            for config in module.config, *configs_within(module.config):
                config.dtype = dtype


def leave_record(model: nn.Module, entry: dict[str, Any] | None) -> None:
    """Put this merge's record in the config, in the place of an earlier one's."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    for part in _outermost(parts):
        vars(part.config).pop(RECORD, None)
        if entry is not None:
            setattr(part.config, RECORD, entry)


def reconcile_ties(model: nn.Module) -> None:
    """Untie the weights that now differ, and share no others than the config declares."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    declared = [(part, part.get_expanded_tied_weights_keys()) for part in parts]
    for part, ties in declared:
        intact = {target: source for target, source in ties.items() if _tie(part, target, source)}
        if intact == ties:
            continue
        declare_ties(part, intact)  # or a later `tie_weights()` would discard one side
        # In T5's family the flag also scales the logits. Loading unties what is saved different.
        if not part.config.is_encoder_decoder:
            for config in part.config, part.config.get_text_config():
                config.tie_word_embeddings = False
    for part in parts:
        part.all_tied_weights_keys = part.get_expanded_tied_weights_keys(all_submodels=True)
    for part in _outermost(parts):
        _copy_undeclared(part)


def _outermost(parts: list[Any]) -> list[Any]:
    inner = {module for part in parts for child in part.children() for module in child.modules()}
    return [part for part in parts if part not in inner]


def _tie(model: nn.Module, target: str, source: str) -> bool:
    """Whether the two are equal. If so they share memory again, where they can."""
    (module, name), (other, other_name) = _owner(model, target), _owner(model, source)
    mine, theirs = getattr(module, name), getattr(other, other_name)
    if mine is theirs:
        return True
    with loaded(module), loaded(other):
        first, second = getattr(module, name), getattr(other, other_name)
        equal = torch.equal(first, second.to(first))
    if equal and mine.device == theirs.device and not mine.is_meta:
        setattr(module, name, theirs)
    return equal


def _copy_undeclared(model: Any) -> None:
    """Saving keeps one of the tensors that share memory, and loading ties only declared ones."""
    ties = model.all_tied_weights_keys
    copies: dict[int, dict[str, nn.Parameter]] = {}
    for path, parameter in list(model.named_parameters(remove_duplicate=False)):
        source = path
        for _ in ties:  # a tie's source may be tied in turn
            source = ties.get(source, source)
        versions = copies.setdefault(id(parameter), {source: parameter})
        if source not in versions:
            versions[source] = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
        module, name = _owner(model, path)
        module._parameters[name] = versions[source]


def _owner(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return model.get_submodule(parent), name
