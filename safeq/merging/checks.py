"""What cannot be merged into a model that computes the same, and why."""

from collections import Counter
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from torch.nn import functional as F
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from safeq.diagnosis.parents import bypassed_lora
from safeq.experts import Experts
from safeq.merging import sites
from safeq.merging.sites import LINEAR_LORA, is_quantized, naming_layer, unloads_itself
from safeq.nn.hooks import forward_replaced, loaded
from safeq.nn.merged import MergeTarget, MergingLayer
from safeq.nn.swap import STOCK, SWAP_IN, adapter_layers, base_of, is_adapter_layer
from safeq.private import diffusers
from safeq.weights import LAYER_TYPES, is_finite, is_packed, is_sharded

_SPLIT_EXPERTS = [entry["module_name"] for entry in MODULES_TO_PATCH_FOR_QUANTIZATION.values()]
_LIBRARIES = ("transformers.", "peft.", "accelerate.", "safeq.")  # whose hooks change no output


def check_model(model: nn.Module, names: list[str] | None, quantized: bool = False) -> None:
    _check_names(names)
    uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for path, module in model.named_modules():
        state, base = vars(module), base_of(module)
        in_place = quantized or not is_quantized(base)
        if isinstance(module, lora.LoraLayer) and in_place and uses[base] > uses[module]:
            raise ValueError(f"Cannot merge {path}: the model also calls it without its adapter.")
        if type(module) in _SPLIT_EXPERTS and not quantized:
            raise TypeError(
                f"Cannot merge {path}: transformers splits these experts for quantized checkpoints "
                "only, and would load the saved model without them. Load the adapter onto the "
                "model's 16-bit checkpoint, and merge there."
            )
        if is_sharded(module):
            raise RuntimeError(
                "Cannot merge a model that FSDP has sharded. Save the adapter, then load it onto "
                "the base model in one process and call safeq.merge there."
            )
        if isinstance(module, PeftModel) and not isinstance(module.base_model, BaseTuner):
            raise TypeError("A prompt-learning adapter has no weights that could be merged.")
        if isinstance(module, BaseTuner) and not set(names or ()) <= set(module.peft_config):
            raise ValueError(f"Cannot merge {names}: the adapters are {list(module.peft_config)}.")
        if state.get("quantization_method", "bitsandbytes") != "bitsandbytes":
            method = state["quantization_method"]
            raise TypeError(f"safeq.merge takes bitsandbytes' weights, not those of {method}.")
        wraps = is_adapter_layer(module) or isinstance(module, AuxiliaryTrainingWrapper)
        if wraps and names is None and module.disable_adapters:
            raise ValueError(
                f"Cannot merge while the adapters are disabled, as in {path}. Enable them, or call "
                "unload() first for a model without them."
            )
        # `bias="all"` and new heads train parameters that no adapter layer holds.
        for name, parameter in module.named_parameters(recurse=False):
            plain = not (parameter.is_meta or is_packed(parameter) or ".lora_" in path)
            if plain and (name == "bias" or parameter.requires_grad) and parameter.isnan().any():
                raise ValueError(f"NaNs detected in {path}.{name}, so it cannot be merged.")
    _check_bypasses(model, names)


def check_layer(layer: Any, names: list[str] | None, saves: bool) -> None:
    """What every merge into a new model asks of a site."""
    base, around = base_of(layer), adapter_layers(layer)
    if isinstance(base, LAYER_TYPES):
        if len(around) > 1:
            raise TypeError("peft has wrapped it twice. Load the adapters onto one peft model.")
        if around and unloads_itself(layer):
            kind = f"{type(layer).__module__}.{type(layer).__name__}"
            raise TypeError(f"A {kind} cannot be merged into a quantized layer.")
        if type(base) not in SWAP_IN | STOCK or forward_replaced(base):
            raise _own_code("It")
    if not around:
        return
    if not type(layer).__module__.startswith(("peft.", "safeq.")) or forward_replaced(layer):
        raise _own_code("Its adapter layer")
    for wrapper in around if isinstance(base, Experts) else ():
        if not isinstance(wrapper, MergingLayer):
            target = getattr(wrapper, "parameter_name", "the whole layer")
            raise TypeError(f"safeq.merge takes adapters on the experts' stacks, not on {target}.")
    if not (pending := sites.pending(layer, names)):
        return
    if not is_quantized(base):
        _check_dense(base, vars(layer).get("parameter_name", "weight"))
    if isinstance(layer, TrainableTokensLayer) and getattr(base, "bias", None) is not None:
        _check_bias_is_used(layer, base)
    if saves:
        require_bias(layer, pending)
    parts = [base] if isinstance(base, nn.Linear) else []
    for name in pending if isinstance(layer, LINEAR_LORA) else ():
        parts += [layer.lora_A[name], layer.lora_B[name]]
    if any(map(_has_users_hook, parts)):
        raise ValueError(
            "A forward hook on its base_layer, lora_A or lora_B may change what the adapter adds, "
            "and merged weights have no such parts. Remove the hook first."
        )


def check_stays_quantized(site: nn.Module) -> None:
    """What a quantized merge asks of a site, beyond `check_layer`."""
    base = base_of(site)
    if any(parameter.is_meta for parameter in base.parameters()):
        raise RuntimeError(
            "Its weight is offloaded or was never loaded, so it cannot be replaced. Load the whole "
            "model, or save the adapter and run `safeq merge --quantized`."
        )
    if base is not site and forward_replaced(base):
        raise _own_code("It")


def check_in_place(model: nn.Module, layers: dict[Any, str], names: list[str] | None) -> None:
    """What `merge_adapter` asks of the adapter layers before it changes the first."""
    _check_names(names)
    uses: Counter[int] = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for layer, path in layers.items():
        pending = sites.pending(layer, names)
        shared = uses[id(getattr(base_of(layer), "weight", None))] > places[layer]
        with naming_layer(path):
            if pending and shared and isinstance(layer, lora.LoraLayer):
                raise RuntimeError(
                    "Its weight is tied to another layer's, which merging in place would change "
                    "too. Call safeq.merge(model), which unties them."
                )
            require_bias(layer, pending)
            for name in pending:
                own = (p for key, p in layer.named_parameters() if name in key.split(".")[1:2])
                sites.require_finite(name, (p for p in own if not p.is_meta))


def check_target(base: nn.Module) -> None:
    """Whether a quantized layer can hold merged adapters."""
    # diffusers' hooks replace the forward, but only to move or cast the weights.
    replaced = forward_replaced(base) and not diffusers.has_hook(base)
    if replaced or not isinstance(base, MergeTarget):
        raise TypeError(
            f"The base layer, a {type(base).__name__}, has a class or a forward of its own, "
            "which would then apply to the adapter too. Keep the adapter unmerged."
        )


def check_loadable(model: nn.Module, quantized: bool) -> None:
    """That no packed parameter is left which a load would take for floats."""
    for name, parameter in model.named_parameters():
        if ".parametrizations." in name and not parameter.is_floating_point():
            raise TypeError(
                f"Cannot merge {name}: it is quantized, but not in a linear layer, so the saved "
                "model could not be loaded. If these are experts, call safeq.patch(model) first."
            )
        if is_packed(parameter) and not quantized:
            raise TypeError(
                f"Cannot merge {name}: it is quantized, but not in a linear layer, so the saved "
                "model could not be loaded as a dense one. Keep the adapter unmerged."
            )


def require_bias(layer: Any, names: list[str]) -> None:
    biased = [name for name in names if getattr(layer, "lora_bias", {}).get(name)]
    if biased and getattr(base_of(layer), "bias", None) is None:
        raise RuntimeError(
            f"The adapter {biased[0]!r} has lora_bias=True, but the base layer has no bias to hold "
            "it, so saving would drop it. Keep the adapter unmerged."
        )


def require_finite(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if not (parameter.is_meta or is_packed(parameter) or is_finite(parameter)):
            raise ValueError(f"NaNs detected in the merged weights: {name} is not finite.")


def _check_names(names: list[str] | None) -> None:
    if isinstance(names, str):
        raise TypeError(f"adapter_names must be a list of names, not the string {names!r}.")


def _check_bypasses(model: nn.Module, names: list[str] | None) -> None:
    for path, read in bypassed_lora(model).items():
        layer: Any = read.layer
        if not (isinstance(layer, LINEAR_LORA) and isinstance(base_of(layer), nn.Linear)):
            continue
        if any(term.B.any() for term in sites.copy_adapters(layer, sites.pending(layer, names))):
            raise ValueError(
                f"Cannot merge {path}: {read.reader} uses its .weight directly, so the adapter has "
                "no effect now and would have one afterwards. Leave it out of target_modules."
            )


def _check_dense(base: Any, name: str) -> None:
    """Architectures subclass Linear and Embedding freely. Most still compute the same."""
    if hasattr(base, name) and name not in base._parameters:
        raise TypeError(
            f"Its {name} is computed on each call, as by weight_norm. Remove that first, or for "
            "4-bit experts call safeq.patch(model)."
        )
    if is_packed(getattr(base, name, None)):
        raise TypeError("It is quantized, but not a linear layer. Keep the adapter unmerged.")
    inherited = type(base).forward.__module__.startswith("torch.nn.")
    if inherited and not forward_replaced(base):
        return
    if not isinstance(base, nn.Linear | nn.Embedding):
        return
    with loaded(base), torch.no_grad():
        weight = base.weight
        if isinstance(base, nn.Embedding):
            x = torch.arange(min(8, len(weight)), device=weight.device)[None]
            expected = F.embedding(x, weight) * getattr(base, "embed_scale", 1)  # as peft scales
        else:
            x = (30 * torch.arange(2.0 * base.in_features).sin()).view(1, 2, -1).to(weight)
            expected = F.linear(x, weight, base.bias)
        found = base.forward(x)
    same = isinstance(found, torch.Tensor) and found.shape == expected.shape
    if not same or (found.to(expected) - expected).float().norm() > 0.02 * expected.float().norm():
        raise _own_code("It")


@torch.no_grad()
def _check_bias_is_used(layer: Any, head: Any) -> None:
    with loaded(head):
        if head.bias.any() and not layer(head.weight.new_zeros(1, head.in_features)).any():
            raise ValueError(
                "With trainable_token_indices, peft before 0.22 leaves out this head's bias, which "
                "the merged model would add. Upgrade peft, and check the adapter with it."
            )


def _has_users_hook(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(not getattr(hook, "__module__", "").startswith(_LIBRARIES) for hook in hooks)


def _own_code(subject: str) -> TypeError:
    return TypeError(
        f"{subject} has a class or a forward of its own, which merged weights would not "
        "reproduce. Restore the stock one, or keep the adapter unmerged."
    )
