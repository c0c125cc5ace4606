"""Adapters on stacks of experts, as releases of peft before 0.19.1 saved them.

Up to 0.18, A spanned the second axis of every stack and B the third. Since 0.19.1 that holds only
for stacks that are marked `is_transposed`, and 0.19.0 had the mark the wrong way round. peft
converts nothing: it raises a size mismatch, or on a square stack loads the update's transpose.
"""

import re
from collections.abc import MutableMapping
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

UNDECIDED_FIX = (
    "Merge it with the peft that trained it. If that was 0.19.1 or later, set peft_version in "
    "adapter_config.json to that release."
)


def undecided_stacks(model: nn.Module, adapter: str, version: str | None) -> list[str]:
    """The layers whose factors may be transposed, with no shape in the adapter to tell.

    `version` is the config's `peft_version`, or None if the file had none. It is no proof: peft
    keeps it when an old config is used for new training.
    """
    suspects = _suspects(model, adapter, version)
    return list(suspects) if all(map(_is_square, suspects.values())) else []


def describe_undecided(version: str | None) -> str:
    return (
        f"The config is from peft {version or 'before 0.18'}, which saved these experts' factors "
        "transposed. The stacks are square, so the shapes cannot confirm it, and the installed "
        "peft would load either form without an error."
    )


def reorient(
    model: nn.Module, adapter: str, version: str | None, tensors: MutableMapping[str, Tensor]
) -> list[str]:
    """Transpose the factors that their shapes show to be in the old layout, and name the layers.

    `tensors` has the keys of `model.state_dict()`. Square stacks follow the others.
    """
    layers, evidence = {}, []
    for name, layer in _suspects(model, adapter, version).items():
        keys = [f"{name}.lora_{side}.{adapter}.weight" for side in "AB"]
        if all(key in tensors for key in keys):
            layers[name] = layer, *keys
            A, B = (tensors[key] for key in keys)
            needed = layer.lora_B[adapter].weight.T.shape, layer.lora_A[adapter].weight.T.shape
            if needed != (A.shape, B.shape):
                return []
            evidence.append(not _is_square(layer))
    if not any(evidence):
        return []
    for layer, a, b in layers.values():
        # A's rows go expert by expert, and B's columns rank by rank.
        A, B, experts = tensors[a], tensors[b], layer.num_experts  # type: ignore[union-attr]
        tensors[a] = B.unflatten(1, (-1, experts)).permute(2, 1, 0).reshape(len(A), -1)
        tensors[b] = A.unflatten(0, (experts, -1)).permute(2, 1, 0).reshape(-1, len(A))
    return list(layers)


def _suspects(model: nn.Module, adapter: str, version: str | None) -> dict[str, Any]:
    """The layers that `version` may have laid out otherwise than the installed peft does."""
    release = tuple(map(int, re.findall(r"\d+", str(version))[:3]))
    unreleased = "dev" in str(version)  # it lies before the release that it is named for
    if release > (0, 19, 1) or (release == (0, 19, 1) and not unreleased):
        return {}
    every_stack = release >= ((0, 18, 2) if unreleased else (0, 19, 0))
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, lora.ParamWrapper)
        and adapter in layer.lora_A
        and layer.num_experts > 1
        and (every_stack or not getattr(layer.get_base_layer(), "is_transposed", False))
    }


def _is_square(layer: Any) -> bool:
    return layer.in_features == layer.out_features
