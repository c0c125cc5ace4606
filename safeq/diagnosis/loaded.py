"""Adapters that were loaded as nothing, or as something else."""

import difflib
import re
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from safeq.diagnosis.adapters import Adapted, adapted_parts, is_whole, plain_name, read_together
from safeq.experts import peft_layouts
from safeq.report import Finding

Factors = dict[str, list[Tensor]]  # an adapter's two matrices, by the layer's name
Incoming = Mapping[Tensor, Tensor]  # the values that a load is about to give to parameters

_FACTORS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")
# FSDP's and torch's checkpoint wrappers leave their own names out of a state dict.
_RENAMING_WRAPPER = re.compile(r"\b_\w+_wrapped_module\.")
_RENAME = "Remove that from the keys in the adapter's file, or save the unwrapped model again."

# For each model and adapter whose last load was incomplete: the keys that found no place.
unplaced_keys: weakref.WeakKeyDictionary[nn.Module, dict[str, list[str]]]
unplaced_keys = weakref.WeakKeyDictionary()


def note_load(
    tuner: Any, tensors: Mapping[str, Tensor], prefix: str, unexpected: list[str]
) -> list[Finding]:
    """The faults of the `tensors` that `tuner` is about to load. Their keys lack `prefix`."""
    parameters = dict(tuner.named_parameters(remove_duplicate=False))
    parameters |= {_RENAMING_WRAPPER.sub("", name): p for name, p in parameters.items()}
    incoming = {parameters[key]: tensors[key] for key in tensors.keys() & parameters.keys()}
    strays = [*unexpected, *(prefix + key for key in tensors if key not in parameters)]
    strays = [key for key in strays if ".lora_" in key]
    factors = _factors(tuner.model)
    filled = {
        adapter: [p in incoming for own in factors[adapter].values() for p in own]
        for adapter in tuner.peft_config
    }
    # If no key fits, they are for the last adapter: peft adds one just before it loads it.
    meant = [adapter for adapter in filled if any(filled[adapter])] or [*filled][-1:] * bool(strays)
    records = unplaced_keys.setdefault(tuner.model, {})
    for adapter in meant:
        records.pop(adapter, None)
        if not all(filled[adapter]):
            records[adapter] = strays
    part = Adapted("", tuner.model, {adapter: tuner.peft_config[adapter] for adapter in meant})
    return list(_faults(part, factors, incoming))


def forget_load(tuner: Any, adapter: str) -> None:
    """For a new adapter, which may have a deleted one's name."""
    unplaced_keys.get(tuner.model, {}).pop(adapter, None)


def find_load_faults(model: nn.Module) -> Iterator[Finding]:
    for part in adapted_parts(model):
        yield from _faults(part, _factors(part.model), {})


def _faults(part: Adapted, factors: dict[str, Factors], incoming: Incoming) -> Iterator[Finding]:
    for adapter, config in part.configs.items():
        if config.peft_type != peft.PeftType.LORA:
            continue
        strays = unplaced_keys.get(part.model, {}).get(adapter)
        doubtful = peft_layouts.undecided_stacks(part.model, adapter, config.peft_version)
        # peft sets these two only in a config that it saves.
        loaded = strays is not None or config.inference_mode or config.auto_mapping
        zero = _zero_layers(factors[adapter], incoming) if loaded or doubtful else []
        if zero and loaded:
            yield _zero_finding(part, adapter, zero, len(factors[adapter]), strays or [])
        message = peft_layouts.describe_undecided(config.peft_version)
        for place in (part.place(name) for name in doubtful if name not in zero):
            yield Finding("old-expert-layout", place, message, peft_layouts.UNDECIDED_FIX)


def _factors(model: nn.Module) -> dict[str, Factors]:
    """By adapter."""
    factors: dict[str, Factors] = defaultdict(lambda: defaultdict(list))
    for name, layer in model.named_modules():
        for role in _FACTORS if isinstance(layer, LoraLayer) else ():
            for adapter, factor in getattr(layer, role).items():
                factors[adapter][name].append(getattr(factor, "weight", factor))
    return factors


def _zero_layers(layers: Factors, incoming: Incoming) -> list[str]:
    values = {(name, p): incoming.get(p, p) for name, own in layers.items() for p in own}
    used = read_together({(n, id(p)): t.any() for (n, p), t in values.items() if is_whole(t)})
    return list(dict.fromkeys(name for (name, _), nonzero in used.items() if not nonzero))


def _zero_finding(
    part: Adapted, adapter: str, zero: list[str], total: int, strays: list[str]
) -> Finding:
    extent = "every layer" if len(zero) == total else f"{len(zero)} of {total} layers"
    message = (
        f"The adapter {adapter!r} was loaded, but is all zero in {extent}, and does nothing there."
    )
    cause, fix = _cause(part, adapter, zero, strays)
    # An image tower's adapter rightly stays zero in training on text.
    if strays or len(zero) == total:
        severity: Any = "error" if strays else "warning"
        return Finding("zero-adapter", part.place(zero[0]), f"{message} {cause}", fix, severity)
    message += " Either training never reached them, or their keys in the file matched no layer."
    return Finding("partly-zero-adapter", part.place(zero[0]), message, fix, "warning")


def _cause(part: Adapted, adapter: str, zero: list[str], strays: list[str]) -> tuple[str, str]:
    saved = (part.configs[adapter].auto_mapping or {}).get("base_model_class")
    other = saved if saved and saved != type(part.model).__name__ else "another model class"
    if not strays:
        cause = (
            "Either it was never trained, or its keys matched no layer: it was saved under "
            f"torch.compile (`_orig_mod.` in the keys), or from {other}."
        )
        return cause, "Run `safeq check` on the adapter's folder, which compares its keys."
    key = strays[0]
    if re.search(r"\b_orig_mod\.", key):
        return "It was saved under torch.compile, so its keys have `_orig_mod.` in them.", _RENAME
    if key.startswith("module."):
        return "It was saved under DDP, so its keys begin with `module.`.", _RENAME
    if key.count("base_model.model.") > 1:
        return "peft had wrapped its model twice, so its keys repeat `base_model.model.`.", _RENAME
    theirs = key.partition(".lora_")[0].removeprefix("base_model.model.")
    (ours,) = difflib.get_close_matches(theirs, map(plain_name, zero), 1, 0)
    cause = f"Its keys arrive as {theirs}, where this {type(part.model).__name__} has {ours}."
    renamed = (
        f"load the file's tensors with model.load_state_dict(strict=False), with `.{adapter}` put "
        "before the `.weight` of each key."
    )
    if saved == type(part.model).__name__:
        return f"{cause} peft has renamed them wrongly.", f"Upgrade peft, or {renamed}"
    fix = "Load the base with the class that the adapter was trained on (model_class=)."
    return f"{cause} It was probably saved from {other}.", f"{fix} If this is that class, {renamed}"
