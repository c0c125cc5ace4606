"""Names in an adapter's config or a skip list that match nothing, which the libraries pass over."""

import difflib
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import peft
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from torch.nn.parameter import is_lazy
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from safeq import experts
from safeq.diagnosis.adapters import Adapted, adapted_parts, plain_name
from safeq.report import Finding
from safeq.weights import layers_and_stacks

Modules = list[tuple[str, Any]]  # with the names that they had before peft wrapped them

# For some tasks peft adds all of these to modules_to_save, and a model has one or two.
_HEADS = {"classifier", "score", "pre_classifier", "qa_outputs"}
_TASKS_WITH_HEADS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
# It adds this to target_parameters for "all-linear", whatever the model's router is called.
_ROUTER = "gate.weight"

# For each model, the adapters that were asked for with "all-linear". peft spells that out.
_all_linear: weakref.WeakKeyDictionary[nn.Module, dict[str, bool]] = weakref.WeakKeyDictionary()


def note_targets(tuner: Any, adapter: str, targets: object) -> None:
    """`targets` is `target_modules` as the user wrote it."""
    asked = isinstance(targets, str) and targets.lower() == "all-linear"
    _all_linear.setdefault(tuner.model, {})[adapter] = asked


def find_unmatched_targets(model: nn.Module, only: str | None = None) -> Iterator[Finding]:
    """In the config of every adapter, or of `only` one."""
    for part in adapted_parts(model):
        modules = _own_modules(part.model)
        paths = _endings(name for name, _ in modules)
        for adapter in part.configs if only is None else [only]:
            found = _unmatched(part.model, modules, paths, part.configs[adapter])
            for option in filter(found.get, found):
                yield _unmatched_finding(part, modules, adapter, option, found[option])
            yield from _experts_left_out(part, modules, adapter)


def _own_modules(module: nn.Module, name: str = "") -> Modules:
    """Without the parts that peft has added, of which many adapters have thousands."""
    modules = [(plain_name(name), module)]
    added = {*getattr(type(module), "adapter_layer_names", ()), "lora_dropout"}
    for role, child in module._modules.items():
        if child is not None and role not in added:
            modules += _own_modules(child, f"{name}.{role}".removeprefix("."))
    return modules


def _unmatched(model: Any, modules: Modules, paths: set[str], config: Any) -> dict[str, list[str]]:
    """By option. peft itself speaks up if a lone regular expression matches nothing."""

    def listed(option: str) -> set[str]:
        value = getattr(config, option, None)
        return set() if isinstance(value, str) else set(value or ())

    parameters = [f"{n}.{m.parameter_name}" for n, m in modules if isinstance(m, lora.ParamWrapper)]
    copied = [name for name, module in modules if isinstance(module, ModulesToSaveWrapper)]
    to_save = listed("modules_to_save") - (
        _HEADS if config.task_type in _TASKS_WITH_HEADS else set()
    )
    targets = listed("target_modules")
    found = {
        "target_modules": set() if targets == _default_targets(model, config) else targets - paths,
        "exclude_modules": listed("exclude_modules") - paths,
        "target_parameters": listed("target_parameters") - _endings([*parameters, _ROUTER]),
        "modules_to_save": {n for n in to_save - paths if not any(c.endswith(n) for c in copied)},
    }
    if config.peft_type == peft.PeftType.LORA:
        adapted = [*parameters, *(n for n, m in modules if isinstance(m, BaseTunerLayer))]
        for option in "rank_pattern", "alpha_pattern":
            patterns = listed(option) - _endings(adapted)
            matchers = {key: re.compile(rf"(.*\.)?({key})$").match for key in patterns}
            found[option] = {key for key in patterns if not any(map(matchers[key], adapted))}
    return {option: sorted(names) for option, names in found.items()}


def _endings(names: Iterable[str]) -> set[str]:
    """What peft takes for a match: "a.b.c", "b.c" and "c"."""
    return {name.split(".", cut)[-1] for name in names for cut in range(name.count(".") + 1)}


def _default_targets(model: Any, config: Any) -> set[str]:
    """peft's own list for an architecture covers all its variants."""
    tuner = peft.PEFT_TYPE_TO_TUNER_MAPPING.get(config.peft_type)
    kind = getattr(getattr(model, "config", None), "model_type", None)
    return set(getattr(tuner, "target_module_mapping", {}).get(kind, ()))


def _unmatched_finding(
    part: Adapted, modules: Modules, adapter: str, option: str, names: list[str]
) -> Finding:
    subject = "no adapted layer" if option.endswith("pattern") else "nothing in the model"
    message = f"In {option} of the adapter {adapter!r}, {_quoted(names)} matches {subject}."
    if len(names) > 1:
        message = message.replace(f" matches {subject}", f" match {subject}")
    fix = "Correct or remove what does not match."
    if option == "target_modules":
        roles = (
            name.rpartition(".")[2] for name, m in modules if isinstance(m, nn.Linear | Conv1D)
        )
        fix += f" The model's linear layers are {_quoted(sorted(set(roles)), 16)}."
    if option in ("target_modules", "target_parameters") and (stacks := _stack_names(part.model)):
        fix += f" Its experts need target_parameters={stacks}."
    return Finding("unmatched-name", part.prefix, message, fix, "warning")


def _stack_names(model: nn.Module) -> list[str]:
    """The experts' stacked weights, as `target_parameters` takes them."""
    names = [name for name, _ in experts.stacks(model)]
    names += [
        name
        for name, parameter in model.named_parameters()
        if "experts" in name and not is_lazy(parameter) and parameter.dim() == 3
    ]
    return sorted({".".join(plain_name(name).split(".")[-2:]) for name in names})


def _experts_left_out(part: Adapted, modules: Modules, adapter: str) -> Iterator[Finding]:
    if not _all_linear.get(part.model, {}).get(adapter) or not (stacks := _stack_names(part.model)):
        return
    adapted = _endings(
        f"{name}.{module.parameter_name}"
        for name, module in modules
        if isinstance(module, lora.ParamWrapper) and adapter in module.lora_A
    )
    if not adapted.intersection(stacks):
        message = (
            f'"all-linear" gave the experts no adapter in {adapter!r}: their weights are stacked '
            "parameters, not linear layers."
        )
        fix = f"Add target_parameters={stacks}. To leave them out, list the target_modules."
        yield Finding("experts-not-adapted", part.prefix, message, fix, "warning")


def find_unmatched_skips(model: nn.Module) -> Iterator[Finding]:
    """In the list that the user gave. A quantized checkpoint's own has been applied already."""
    for prefix, part in model.named_modules():
        if not (skips := _given_skips(vars(part).get("hf_quantizer"))):
            continue
        # An entry must match a layer itself. One that ends a block's name does not reach inside.
        tensors = [plain_name(name) for name, _ in part.named_parameters(remove_duplicate=False)]
        names = {*tensors, *(name.rpartition(".")[0] for name in tensors)}
        for entry in skips:
            if entry not in names and all(should_convert_module(n, [entry]) for n in names):
                message = (
                    f"In llm_int8_skip_modules, {entry!r} matches no layer, and skips nothing."
                )
                yield Finding("unmatched-name", prefix, message, _respell(entry, part), "warning")


def _given_skips(quantizer: Any) -> list[str]:
    if hasattr(quantizer, "requested_skips"):  # safeq.load replaces the config's list
        return quantizer.requested_skips
    if getattr(quantizer, "pre_quantized", True):
        return []
    return getattr(quantizer.quantization_config, "llm_int8_skip_modules", None) or []


def _respell(entry: str, model: nn.Module) -> str:
    quantized = [plain_name(name) for name, _ in layers_and_stacks(model)]
    around = (name.partition(f".{entry}.") for name in quantized)
    if whole := list(dict.fromkeys(f"{start}.{entry}" for start, found, _ in around if found)):
        return f"transformers 5 matches a block by its whole path: write {_quoted(whole)}."
    close = difflib.get_close_matches(entry, {name.rpartition(".")[2] for name in quantized}, 1)
    return "Correct or remove it." + "".join(f" The closest name is {name!r}." for name in close)


def _quoted(names: list[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
