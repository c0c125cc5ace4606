"""Quantized layers that their parent goes around, by reading the weight or with its own kernels."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType, MethodType

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from safeq.diagnosis.adapters import saved_name
from safeq.diagnosis.parents import (
    Read,
    bypassed_lora,
    own_names,
    package_of,
    seen_reads,
    weight_reads,
)
from safeq.nn.swap import base_of
from safeq.report import Finding
from safeq.weights import LAYER_TYPES, holds_floats, quantized_layers

_FRAMEWORKS = ("axolotl", "unsloth")  # a trial step shows those of any other


def find_bypasses(model: nn.Module) -> Iterator[Finding]:
    """What the known parents do, and what first calls have shown."""
    for name, read in surest_reads(model):
        if is_misread(read):
            yield _finding(name, read)
        if read.values and read.always and isinstance(read.layer, BaseTunerLayer):
            yield bypassed_adapter(name, _use(read))
    # "all-linear" reaches such layers in models that work, and the only cost is an idle adapter.
    for name, read in bypassed_lora(model).items():
        if not isinstance(read.layer.base_layer, LAYER_TYPES):
            yield replace(bypassed_adapter(name, _use(read)), severity="warning")
    taken = taken_over(model)
    yield from (other_kernels(n, taken[m]) for n, m in quantized_layers(model) if m in taken)


def find_late_repairs(model: nn.Module) -> list[Finding]:
    """The layers that a first call has had dequantized."""
    seen = [(name, layer) for name, layer in quantized_layers(model) if layer in seen_reads]
    return [repaired(name, Read(layer, *seen_reads[layer])) for name, layer in seen]


def repaired(name: str, read: Read) -> Finding:
    message = f"{_use(read)}, so the weight has been dequantized and stays dense."
    return Finding("weight-read", name, message, skip_it(name), "repaired")


def skip_it(name: str) -> str:
    role = saved_name(name).rpartition(".")[2]
    return (
        f'Load the model with "{role}" in llm_int8_skip_modules. Outside safeq.load that list '
        "replaces transformers' own, so name the output head too."
    )


def bypassed_adapter(name: str, cause: str) -> Finding:
    message = f"{cause}, so its adapter has no effect there."
    fix = "Leave the layer out of target_modules, or make its parent call it."
    return Finding("adapter-bypassed", name.removesuffix(".base_layer"), message, fix)


def surest_reads(model: nn.Module) -> Iterator[tuple[str, Read]]:
    """The surest read of each bitsandbytes layer."""
    reads = sorted(weight_reads(model), key=lambda read: (read.always, read.values))
    surest = {base_of(read.layer): read for read in reads}
    return ((name, surest[layer]) for name, layer in quantized_layers(model) if layer in surest)


def is_misread(read: Read) -> bool:
    layer = base_of(read.layer)
    # A float `quant_storage` gives the parent a dtype that it can cast to.
    return not holds_floats(layer) and (read.values or not layer.weight.is_floating_point())


def _use(read: Read) -> str:
    if not read.values:
        return f"{read.reader} casts to the dtype of this layer's .weight"
    return f"{read.reader} uses this layer's .weight directly"


def _finding(name: str, read: Read) -> Finding:
    if read.always:
        fix = f"Call safeq.patch(model), which dequantizes the layer. Better: {skip_it(name)}"
        return Finding("weight-read", name, f"{_use(read)}, which holds packed integers.", fix)
    message = (
        f"On some paths, such as a fused kernel's, {_use(read)}. Those would get packed integers."
    )
    return Finding("weight-read", name, message, skip_it(name), "warning")


def other_kernels(name: str, function: str) -> Finding:
    message = f"{function} dequantizes this layer's weight itself, so safeq does not run there."
    fix = "To use safeq's kernels, turn the framework's own off."
    if function.startswith("axolotl."):
        fix = "Set lora_mlp_kernel, lora_qkv_kernel and lora_o_kernel to false in axolotl's config."
    return Finding("other-kernels", name.removesuffix(".base_layer"), message, fix, "warning")


def taken_over(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that a framework computes by itself, each with the name of its function.

    axolotl binds LoRA kernels to a parent, which dequantize the weight and add the adapter. The
    result is right, but the layer is never called, so safeq does not run there.
    """
    taken: dict[nn.Module, str] = {}
    for module in model.modules():
        for method in vars(module).values():
            function = inspect.unwrap(method.__func__) if type(method) is MethodType else None
            if not isinstance(function, FunctionType) or package_of(function) not in _FRAMEWORKS:
                continue
            path = f"{function.__module__}.{function.__name__}"
            for name in own_names(function) if "lora" in path else ():
                child = module._modules.get(name)
                if child is not None and isinstance(base := base_of(child), LAYER_TYPES):
                    taken[base] = path
    return taken
