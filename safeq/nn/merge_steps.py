"""Reading the adapters to be merged out of peft's layers. Nothing here changes a layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.lora import bnb as stock
from peft.tuners.lora.variants import DoraEmbeddingVariant, DoraLinearVariant
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from safeq.nn.dense import unmerged
from safeq.nn.hooks import loaded
from safeq.nn.mixins import stock_class
from safeq.nn.other_methods import step_of
from safeq.nn.sums import Sum
from safeq.nn.terms import Merged
from safeq.weights import QuantizedWeight, current_weight
from safeq.weights.live import LAYER_TYPES

LINEAR_LORA = (stock.Linear4bit, stock.Linear8bitLt, lora.Linear)


def is_adapter_layer(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer)


def base_of(layer: Any) -> Any:
    """The innermost layer under an adapter layer; any other module is its own base."""
    return layer.get_base_layer() if is_adapter_layer(layer) else layer


def base_prefix(layer: Any) -> str:
    """What the keys of `base_of(layer)` start with in the layer's state dict."""
    return "base_layer." + base_prefix(layer.base_layer) if is_adapter_layer(layer) else ""


def adapters_of(layer: Any) -> set[str]:
    return {name for part in layer.adapter_layer_names for name in getattr(layer, part)}


@contextmanager
def naming_layer(path: str) -> Iterator[None]:
    """Say which layer an error is about. Its class stays, since callers catch peft's."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        if len(error.args) == 1:
            error.args = (f"Cannot merge {path or 'the layer'}. {error}",)
        raise


def pending(layer: Any, names: list[str] | None) -> list[str]:
    """Those of `names`, or of the active adapters, that the layer has and has not merged."""
    held = adapters_of(layer)
    wanted = dict.fromkeys(layer.active_adapters if names is None else names)
    return [name for name in wanted if name in held and name not in layer.merged_adapters]


def written_by(layer: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The parameters that peft's merge of an adapter layer writes to."""
    for inner in filter(is_adapter_layer, layer.modules()):
        base = base_of(inner)
        target = vars(inner).get("parameter_name")  # from `target_parameters`
        for name, _ in base.named_parameters(recurse=False):
            if target in (None, name):
                yield base, name


def require_bias(layer: Any, names: list[str]) -> None:
    biased = [name for name in names if getattr(layer, "lora_bias", {}).get(name)]
    if biased and getattr(base_of(layer), "bias", None) is None:
        raise RuntimeError(
            f"The adapter {biased[0]!r} has lora_bias=True, but the base layer has no bias to hold "
            "it, so saving would drop it. Keep the adapter unmerged."
        )


def require_finite(name: str, tensors: Any) -> None:
    if not all(t.isfinite().all() for t in tensors if isinstance(t, torch.Tensor)):
        raise ValueError(
            f"NaNs detected in the merged weights. The adapter {name} seems to be broken: it holds "
            "NaN or infinity."
        )


def can_copy(layer: Any, names: list[str]) -> bool:
    """Whether `copy_adapters` takes these adapters of a LoRA layer that is not quantized."""
    base = base_of(layer)
    linear = stock_class(layer) is lora.Linear and isinstance(base, nn.Linear | Conv1D)
    known = linear or (stock_class(layer) is lora.Embedding and isinstance(base, nn.Embedding))
    # DoRA's norm needs the weight without the layer's merged adapters.
    knows_base = not layer.merged or bool(getattr(layer, "merge_backup", None))
    return known and knows_base and all(_is_plain_or_dora(layer, name) for name in names)


def copy_adapters(layer: Any, names: list[str], base: Sum | None = None) -> tuple[Merged, ...]:
    """Copies of a LoRA layer's adapters as they are now. DoRA's norm may be given its `base`."""
    with torch.inference_mode(False), torch.no_grad():  # a later backward may save the copies
        return tuple(_copy_adapter(layer, name, base) for name in names)


def pending_steps(layer: Any, names: list[str] | None) -> tuple[Merged, ...]:
    """Copies of the adapters that a merge has yet to add. A bare layer has none."""
    if not (is_adapter_layer(layer) and (names := pending(layer, names))):
        return ()
    if isinstance(layer, LINEAR_LORA) or not isinstance(base_of(layer), LAYER_TYPES):
        return copy_adapters(layer, names)
    step = step_of(layer, names)
    require_finite(step.name, step)
    return (step,)


def own_terms(layer: Any, steps: tuple[Merged, ...]) -> list[int]:
    """Where among its base layer's `steps` the adapters that `layer` has merged are.

    The others were left by an adapter layer that has been unloaded, and may have the same names.
    """
    last = {step.name: index for index, step in enumerate(steps)}
    return [last[name] for name in layer.merged_adapters if name in last]


def _is_plain_or_dora(layer: Any, name: str) -> bool:
    dora = DoraLinearVariant, DoraEmbeddingVariant
    return name not in layer.lora_variant or type(layer.lora_variant[name]) in dora


def _copy_adapter(layer: Any, name: str, base: Sum | None) -> Merged:
    if not _is_plain_or_dora(layer, name):
        kind = type(layer.lora_variant[name]).__name__
        raise ValueError(f"The adapter {name!r}, a {kind}, cannot be merged.")
    if name in layer.lora_embedding_A:
        A, B, bias = _copy(layer.lora_embedding_A, name), _copy(layer.lora_embedding_B, name), None
    else:
        down, up = layer.lora_A[name], layer.lora_B[name]
        A, B, bias = _copy(down, "weight"), _copy(up, "weight"), _copy(up, "bias")
    step = Merged(name, A, B, float(layer.scaling[name]), bias, None)
    if name in layer.lora_variant:
        magnitude = _copy(layer.lora_magnitude_vector[name], "weight")
        step = _read_by_dora(layer, base or unmerged(base_of(layer))[0]).dora(step, magnitude)
    require_finite(name, (*step, torch.tensor(step.scaling)))
    return step


def _read_by_dora(layer: Any, total: Sum) -> Sum:
    """The weight in DoRA's norm, as in peft's forward.

    That leaves out the layer's own adapters. Those that an unloaded layer left are in it as the
    packed bytes show them, rounding noise included: the magnitude started from that too.
    """
    own = own_terms(layer, total.steps)
    earlier = replace(total, steps=tuple(s for i, s in enumerate(total.steps) if i not in own))
    if not (earlier.steps and isinstance(total.base, QuantizedWeight)):
        return earlier
    with loaded(base_of(layer)):
        shown: Any = earlier.quantized() if own else current_weight(base_of(layer))
    return replace(total, base=shown, steps=())


def _copy(module: nn.Module, name: str) -> Any:
    with loaded(module):
        tensor = getattr(module, name)
    return None if tensor is None else tensor.detach().clone()
