"""Python warnings for the faults that ruin a run without another sign, since few print the report.

Most programs patch before they have added an adapter or turned checkpointing on. So a patched model
is looked at again when peft adds or loads an adapter, and at its optimizer's first step.
"""

import functools
import warnings
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any

import peft
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safeq.diagnosis import find_setup_faults, loaded, unmatched
from safeq.diagnosis.rebuilding import find_rebuilding_faults
from safeq.experts import peft_layouts
from safeq.repairs import first_call
from safeq.report import Finding, Report
from safeq.weights import layers_and_stacks

_URGENT_WARNINGS = {
    "dense-experts",
    "experts-not-adapted",
    "merged-base",
    "not-quantized",
    "random-layer",
    "rounded-updates",
    "unmatched-name",
    "unsaved-parameter",
    "zero-adapter",
}

# The models that wait for their first step, each with the optimizers that proved to be others'.
_waiting: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()
# What has been said, by a model's first quantized layer, which stays when peft wraps the model.
_said: weakref.WeakKeyDictionary[Any, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


def watch(model: nn.Module, findings: Iterable[Finding]) -> None:
    """The last step of `patch`, with the findings of its report."""
    first_call.watch_first_calls(model)
    _wait_for_step(model)
    _said.pop(_anchor(model), None)
    _warn(model, findings)


def stop_watching(model: nn.Module) -> None:
    """Leave no hook on the model."""
    first_call.stop_watching_calls(model)
    for module in model.modules():
        _waiting.pop(module, None)


def adapter_added(tuner: Any, adapter: str, targets: object) -> None:
    """`targets` is `target_modules` as it was before peft spelled it out."""
    loaded.forget_load(tuner, adapter)
    unmatched.note_targets(tuner, adapter, targets)
    first_call.watch_through(tuner)
    _wait_for_step(tuner.model)
    _warn(tuner, unmatched.find_unmatched_targets(tuner, adapter))


def adapter_loading(
    tuner: Any, state_dict: MutableMapping[str, torch.Tensor], prefix: str, unexpected: list[str]
) -> None:
    """Before `tuner` takes its part of a state dict. An older peft's layout is converted."""
    tensors = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items()}
    for adapter, config in tuner.peft_config.items():
        if peft_layouts.reorient(tuner, adapter, config.peft_version, tensors):
            state_dict.update({prefix + key: tensor for key, tensor in tensors.items()})
            config.peft_version = peft.__version__
    findings = loaded.note_load(tuner, tensors, prefix, unexpected)
    # Inference has no first step at which to warn.
    if [config.inference_mode for config in tuner.peft_config.values()] == [True]:
        findings += [f for f in find_rebuilding_faults(tuner) if f.code == "random-layer"]
    _warn(tuner, findings)


def _warn(model: nn.Module, findings: Iterable[Finding]) -> None:
    said = _said.setdefault(_anchor(model), set())
    urgent = [f for f in findings if f.severity == "error" or f.code in _URGENT_WARNINGS]
    if new := [f for f in urgent if (f.code, f.message) not in said]:
        said.update((f.code, f.message) for f in new)
        warnings.warn(str(Report(new)), stacklevel=4)


def _anchor(model: nn.Module) -> Any:
    return next((layer for _, layer in layers_and_stacks(model)), model)


def _wait_for_step(model: nn.Module) -> None:
    _install()
    _waiting[model] = weakref.WeakSet()


@functools.cache
def _install() -> None:
    """A hook on the model would keep graphs from replaying, and end up in copies."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _waiting:
        return
    for model, others in list(_waiting.items()):
        if optimizer in others:
            continue
        trained = {p for group in optimizer.param_groups for p in group["params"]}
        if trained.isdisjoint(model.parameters()):
            others.add(optimizer)
        else:
            del _waiting[model]
            _warn(model, find_setup_faults(model))
