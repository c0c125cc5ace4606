"""Stacks of equal quantized layers, made on the device from one seeded set of tensors."""

import copy
from typing import Any, NamedTuple

import bitsandbytes as bnb
import peft
import torch
from torch import nn

from benchmarks.cases import Case

SCALING = 2.0
Module = Any  # peft and bitsandbytes add their attributes at run time


class Parameters(NamedTuple):
    """One layer in float32, its weight decoded by bitsandbytes: what results are checked with."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    A: torch.Tensor | None
    B: torch.Tensor | None


class Stack(NamedTuple):
    model: Module  # peft's wrapper, if the layers have adapters
    layers: nn.ModuleList
    exact: Parameters


def build(case: Case, depth: int, device: torch.device) -> Stack:
    torch.manual_seed(0)
    k, n, dtypes = case.in_features, case.out_features, case.dtypes
    dense = torch.randn(n, k, device=device, dtype=dtypes.compute).mul_(k**-0.5)
    bias = torch.randn(n, device=device, dtype=dtypes.compute).mul_(0.3) if case.bias else None
    layers: Module = nn.ModuleList(quantize(dense, bias, case.format) for _ in range(depth))
    exact = Parameters(_decode(layers[0]), None if bias is None else bias.float(), None, None)
    model: nn.Module = nn.ModuleDict({"layers": layers})
    if case.rank:
        model = add_adapters(model, case, r"layers\.\d+", device)
        # The adapter's term is a third of the output, so that leaving it out fails the check.
        A = (torch.randn(case.rank, k, device=device) * k**-0.5).to(dtypes.adapter)
        B = (torch.randn(n, case.rank, device=device) * 0.16 * case.rank**-0.5).to(dtypes.adapter)
        for layer in layers:
            layer.lora_A.default.weight.data = A.clone()
            layer.lora_B.default.weight.data = B.clone()
        exact = exact._replace(A=A.float(), B=B.float())
    return Stack(model.train(case.group == "training"), layers, exact)


def quantize(dense: torch.Tensor, bias: torch.Tensor | None, form: str) -> nn.Module:
    """A frozen bitsandbytes layer, set up as transformers does it."""
    n, k = dense.shape
    layer: Module
    if form == "int8":
        layer = bnb.nn.Linear8bitLt(k, n, False, False, threshold=6.0, device="meta")
        data, scales, _ = bnb.functional.int8_vectorwise_quant(dense.half())
        layer.weight = bnb.nn.Int8Params(data, requires_grad=False, CB=data, SCB=scales)
    else:
        nested, kind = form == "nf4", form[:3]
        layer = bnb.nn.Linear4bit(k, n, False, dense.dtype, nested, kind, device="meta")
        layer.weight = bnb.nn.Params4bit(
            dense, compress_statistics=nested, quant_type=kind, module=layer
        )
        layer.weight = layer.weight.to(dense.device)  # the move quantizes it
    if bias is not None:
        layer.bias = nn.Parameter(bias.clone(), requires_grad=False)
    return layer


def add_adapters(model: nn.Module, case: Case, targets: str, device: torch.device) -> nn.Module:
    # peft picks its bitsandbytes layers by these marks, which transformers leaves on loading.
    setattr(model, "is_loaded_in_8bit" if case.format == "int8" else "is_loaded_in_4bit", True)
    config = peft.LoraConfig(
        r=case.rank,
        lora_alpha=int(SCALING * case.rank),
        lora_dropout=case.dropout,
        target_modules=targets,
    )
    with device:
        return peft.get_peft_model(model, config)


def _decode(layer: Module) -> torch.Tensor:
    if layer.weight.dtype == torch.int8:
        return bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    state = copy.copy(layer.weight.quant_state)
    state.dtype = torch.float32
    return bnb.functional.dequantize_4bit(layer.weight.data, state)
