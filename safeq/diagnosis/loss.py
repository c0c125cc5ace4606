"""Finding the loss in a model's output as Trainer would, or saying why there is none."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from safeq.report import Finding


def find_loss(
    model: nn.Module, batch: Any, output: Any
) -> tuple[torch.Tensor | None, list[Finding]]:
    if isinstance(output, Mapping):
        loss = output.get("loss")
        if loss is None and getattr(output, "loss", None) is not None:
            return None, [_assigned_late("The output has a loss attribute, but no such key")]
    elif isinstance(output, tuple | list):
        loss = output[0] if output else None
    else:
        loss = getattr(output, "loss", output)
    if isinstance(loss, torch.Tensor) and (loss.numel() == 1 or loss.dim() == 1):
        return loss, []

    if not _label_names(model) and any(map(_is_diffusers, model.modules())):
        # Its training loop computes the loss, so any loss on the prediction stands in for that.
        prediction = next(iter(output.values())) if isinstance(output, Mapping) else loss
        if isinstance(prediction, torch.Tensor):
            return (prediction.float() - 1).square().mean(), []
    if misnamed := find_misnamed_labels(model, batch):
        return None, misnamed
    expected = _label_names(model)
    if expected and not _has_labels(batch, expected):
        message = f"The batch has no `{expected[0]}`, so the model computes no loss."
        fix = f"Add `{expected[0]}` to the batch. For a causal language model, copy input_ids."
    elif isinstance(output, Mapping) and hasattr(vars(model).get("forward"), "__wrapped__"):
        return None, [_assigned_late("The wrapped forward returns no loss")]
    else:
        message = f"The model returns a {type(output).__name__} without a loss."
        fix = "Return the loss first or under the key `loss`, or use a model class with a head."
    return None, [Finding("no-loss", "output", message, fix)]


def find_misnamed_labels(model: nn.Module, batch: Any) -> list[Finding]:
    """A key such as `label`, which the model swallows or rejects, in place of `labels`."""
    expected = _label_names(model)
    if not isinstance(batch, Mapping) or _has_labels(batch, expected):
        return []
    keys = [str(key) for key, value in batch.items() if value is not None]
    for name in expected:
        similar = difflib.get_close_matches(name, keys, n=1, cutoff=0.65)
        for key in similar or [key for key in keys if "label" in key.lower()]:
            message = f"The batch says `{key}` where the model takes `{name}`, so there is no loss."
            return [Finding("no-loss", "batch", message, f"Rename `{key}` to `{name}`.")]
    return []


def _assigned_late(symptom: str) -> Finding:
    message = (
        f"{symptom}, as when `outputs.loss` is assigned after the output object was built. "
        "accelerate's mixed-precision wrapper rebuilds the object from its keys, without the loss."
    )
    fix = 'Pass loss= to the output\'s constructor, or set outputs["loss"].'
    return Finding("no-loss", "output", message, fix)


def _has_labels(batch: Any, expected: list[str]) -> bool:
    return not isinstance(batch, Mapping) or any(batch.get(name) is not None for name in expected)


def _is_diffusers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("diffusers.") for kind in type(module).mro())


def _label_names(model: nn.Module) -> list[str]:
    """The label arguments of the outermost module that has any. Wrappers take only **kwargs."""
    for module in model.modules():
        if _is_diffusers(module):
            break  # its `class_labels` are an input
        arguments = inspect.signature(type(module).forward).parameters
        if names := [name for name in arguments if "label" in name or name == "start_positions"]:
            return sorted(names, key=lambda name: name != "labels")
    return []
