"""Where a model's adapters are merged, and each such weight with its adapters as a `Sum`.

A site is an outermost adapter layer, or a quantized module without one. Nothing here changes it.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from peft import PeftMixedModel, PeftModel
from peft.tuners import lora
from peft.tuners.lora.variants import DoraEmbeddingVariant, DoraLinearVariant
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from safeq.experts import Experts, Stack
from safeq.merging.math import Sum
from safeq.merging.other_methods import term_of
from safeq.nn.hooks import loaded
from safeq.nn.lora import STOCK_LAYERS
from safeq.nn.merged import Merged, MergeTarget, map_weight, own_terms
from safeq.nn.swap import adapter_layers, adapters_of, base_of, is_adapter_layer, stock_class
from safeq.weights import LAYER_TYPES, QuantizedWeight, current_weight, is_finite, keeps_floats
from safeq.weights.bnb.tracking import final_weight
from safeq.weights.format import is_flipped

LINEAR_LORA = (*STOCK_LAYERS, lora.Linear)


def is_quantized(module: nn.Module) -> bool:
    return isinstance(module, (*LAYER_TYPES, Experts))


def stays_quantized(module: nn.Module) -> bool:
    """In a quantized merge. A bitsandbytes layer that keeps floats becomes a dense one."""
    return is_quantized(module) and not (isinstance(module, LAYER_TYPES) and keeps_floats(module))


def unloads_itself(layer: nn.Module) -> bool:
    """Some of peft's layers have more to undo than their wrapping."""
    return hasattr(type(layer), "unload_and_optionally_merge_module")


def device_of(module: nn.Module) -> torch.device:
    """Where a module's dense form goes by default."""
    offloaded = has_offloaded_params(module)
    return torch.device("cpu") if offloaded else next(module.parameters()).device


def unwrapped(model: nn.Module) -> nn.Module:
    """The model within peft's, whose wrappers are no part of a layer's name."""
    if isinstance(model, PeftModel | PeftMixedModel):
        return unwrapped(model.base_model)
    return unwrapped(model.model) if isinstance(model, BaseTuner) else model


def quantized_sites(model: nn.Module) -> dict[Any, str]:
    """The sites that stay quantized, and their names."""
    module = unwrapped(model)
    found: dict[Any, str] = {}
    if stays_quantized(base_of(module)):
        return {module: ""}
    for name, child in module.named_children():
        for site, path in quantized_sites(child).items():
            found.setdefault(site, f"{name}.{path}".rstrip("."))
    return found


def targets(site: nn.Module) -> list[Any]:
    """What holds a quantized site's weights: its linear layer, or its stacks of experts."""
    base = base_of(site)
    return base.stacks() if isinstance(base, Experts) else [base]


def written_by(layer: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The parameters that peft's merge of an adapter layer writes to."""
    for inner in filter(is_adapter_layer, layer.modules()):
        base = base_of(inner)
        target = vars(inner).get("parameter_name")  # from `target_parameters`
        for name, _ in base.named_parameters(recurse=False):
            if target in (None, name):
                yield base, name


def pending(layer: Any, names: list[str] | None) -> list[str]:
    """Those of `names`, or of the active adapters, that the layer has and has not merged."""
    held = adapters_of(layer)
    wanted = dict.fromkeys(layer.active_adapters if names is None else names)
    return [name for name in wanted if name in held and name not in layer.merged_adapters]


@contextmanager
def naming_layer(path: str) -> Iterator[None]:
    """Say which layer an error is about. Its class stays, since callers catch peft's."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        if len(error.args) == 1:
            error.args = (f"Cannot merge {path or 'the layer'}. {error}",)
        raise


def describe(
    weight: QuantizedWeight | Tensor, owner: Any, shape: Sequence[int] | None = None
) -> Sum:
    """A weight of the module `owner`, with the way in which it lies in memory.

    `shape` is given for a parameter that peft adapts as such, like a stack of experts.
    """
    if isinstance(owner, Stack):
        owner, shape = owner.owner, owner.shape
    if shape is not None and len(shape) == 3:
        flipped = isinstance(weight, QuantizedWeight) and is_flipped(weight.format.kind)
        return Sum(weight, (), shape[0], getattr(owner, "is_transposed", False) and not flipped)
    dense_layer = shape is None and isinstance(weight, Tensor)
    return Sum(weight, transposed=dense_layer and isinstance(owner, Conv1D | nn.Embedding))


@torch.no_grad()
def unmerged(layer: Any, device: torch.device | None = None) -> tuple[Sum, Tensor | None]:
    """The layer's weight with the adapters that it has merged, and a float32 bias without them."""
    with loaded(layer):
        packed = final_weight(layer) if isinstance(layer, LAYER_TYPES) else None
        if isinstance(layer, MergeTarget):
            packed = layer.unmerged_weight(packed)
            floats, bias = layer.unmerged_float("weight"), layer.unmerged_float("bias")
        else:
            floats, bias = layer.weight, getattr(layer, "bias", None)
        weight = map_weight(packed, lambda t: t.to(device)) if packed else floats.data.to(device)
        total = describe(weight, layer).plus(*getattr(layer, "merged_terms", ()))
        return total, None if bias is None else bias.to(total.device, torch.float32, copy=True)


def with_pending(
    site: nn.Module, target: Any, names: list[str] | None, device: torch.device | None = None
) -> tuple[Sum, Tensor | None]:
    """`unmerged` of one of the site's `targets`, with the adapters that a merge has yet to add."""
    total, bias = unmerged(target, device)
    for layer in adapter_layers(site):
        elsewhere = isinstance(target, Stack) and layer.merge_target() is not target
        if elsewhere or not (own := pending(layer, names)):
            continue
        if isinstance(target, Stack) or isinstance(layer, LINEAR_LORA):
            total = total.plus(*copy_adapters(layer, own))
        else:
            term = term_of(layer, own, *unmerged(target))
            require_finite(term.name, term)
            total = total.plus(term)
    return total, bias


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


def require_finite(name: str, tensors: Iterable[Any]) -> None:
    if not all(is_finite(tensor) for tensor in tensors if isinstance(tensor, Tensor)):
        raise ValueError(
            f"NaNs detected in the merged weights. The adapter {name} seems to be broken: it holds "
            "NaN or infinity."
        )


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
    term = Merged(name, A, B, float(layer.scaling[name]), bias, None)
    if name in layer.lora_variant:
        magnitude = _copy(layer.lora_magnitude_vector[name], "weight")
        term = _read_by_dora(layer, base or unmerged(base_of(layer))[0]).dora(term, magnitude)
    require_finite(name, (*term, torch.tensor(term.scaling)))
    return term


def _read_by_dora(layer: Any, total: Sum) -> Sum:
    """The weight in DoRA's norm, as in peft's forward.

    That leaves out the layer's own adapters. Those that an unloaded layer left are in it as the
    packed bytes show them, rounding noise included: the magnitude started from that too.
    """
    own = own_terms(layer, total.terms)
    earlier = replace(total, terms=tuple(s for i, s in enumerate(total.terms) if i not in own))
    if not (earlier.terms and isinstance(total.base, QuantizedWeight)):
        return earlier
    with loaded(base_of(layer)):
        shown: Any = earlier.quantized() if own else current_weight(base_of(layer))
    return replace(total, base=shown, terms=())


def _copy(module: nn.Module, name: str) -> Any:
    with loaded(module):
        tensor = getattr(module, name)
    return None if tensor is None else tensor.detach().clone()
