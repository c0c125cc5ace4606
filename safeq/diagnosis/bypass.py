"""Quantized layers that their parent goes around, and the repair: dequantizing them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from safeq.diagnosis.other_kernels import taken_over
from safeq.diagnosis.parents import Read, bypassed_lora, seen_reads, weight_reads
from safeq.diagnosis.skip_list import saved_name
from safeq.nn.dense import decode_in_place
from safeq.nn.merge_steps import base_of
from safeq.report import Finding
from safeq.weights import current_weight, quantized_layers
from safeq.weights.live import LAYER_TYPES, holds_floats, is_writable


def find_bypasses(model: nn.Module) -> Iterator[Finding]:
    """What the known parents do, and what first calls have shown."""
    for name, read in _reads(model):
        if _is_misread(read):
            yield _finding(name, read)
        if read.values and read.always and isinstance(read.layer, BaseTunerLayer):
            yield bypassed_adapter(name, _use(read))
    # "all-linear" reaches such layers in sound models, and the only cost is an idle adapter.
    for name, read in bypassed_lora(model).items():
        if not isinstance(read.layer.base_layer, LAYER_TYPES):
            yield replace(bypassed_adapter(name, _use(read)), severity="warning")
    taken = taken_over(model)
    yield from (other_kernels(n, taken[m]) for n, m in quantized_layers(model) if m in taken)


def decode_read_layers(model: nn.Module) -> list[Finding]:
    """Give a dense weight to each validated layer whose known parent always reads it."""
    reads = [(name, read) for name, read in _reads(model) if read.always and _is_misread(read)]
    return [_repaired(name, read) for name, read in reads if dequantize_for(read, model)]


def dequantize_for(read: Read, model: nn.Module) -> bool:
    """Whether the layer could be given a dense weight."""
    layer = base_of(read.layer)
    # Unmerging needs the quantized weight.
    if not is_writable(layer) or layer.weight.is_meta or getattr(layer, "merged_terms", ()):
        return False
    weight = current_weight(layer)
    assert weight is not None
    decode_in_place(layer, _dense_dtype(model, weight.format.dtype))
    return True


def find_late_repairs(model: nn.Module) -> list[Finding]:
    """The layers that a first call has had dequantized."""
    seen = [(name, layer) for name, layer in quantized_layers(model) if layer in seen_reads]
    return [_repaired(name, Read(layer, *seen_reads[layer])) for name, layer in seen]


def _repaired(name: str, read: Read) -> Finding:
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


def _reads(model: nn.Module) -> Iterator[tuple[str, Read]]:
    """The surest read of each bitsandbytes layer."""
    reads = sorted(weight_reads(model), key=lambda read: (read.always, read.values))
    surest = {base_of(read.layer): read for read in reads}
    return ((name, surest[layer]) for name, layer in quantized_layers(model) if layer in surest)


def _is_misread(read: Read) -> bool:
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


def _dense_dtype(model: nn.Module, default: torch.dtype) -> torch.dtype:
    """That of the largest dense parameter, which peft may have cast to float32."""
    packed = {id(layer.weight) for _, layer in quantized_layers(model)}
    dense = [
        parameter
        for parameter in model.parameters()
        if parameter.is_floating_point()
        and id(parameter) not in packed
        and not hasattr(parameter, "quant_state")
    ]
    return max(dense, key=torch.numel).dtype if dense else default
