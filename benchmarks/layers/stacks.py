"""Stacks of equal quantized layers, made on the device from one seeded set of tensors."""

import copy
import math
from typing import Any, NamedTuple

import bitsandbytes as bnb
import bitsandbytes.functional as F
import peft
import torch
from torch import nn

from benchmarks.layers.cases import Case

SCALING = 2.0
Module = Any  # peft and bitsandbytes add their attributes at run time


class Parameters(NamedTuple):
    """One layer in float32, its weight dequantized by bitsandbytes, to check results with."""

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
    bias = torch.randn(n, device=device, dtype=dtypes.compute).mul_(0.3) if case.bias else None
    layers: Module = nn.ModuleList(_frozen_layer(case, bias, device) for _ in range(depth))
    exact = Parameters(_dequantize(layers[0]), None if bias is None else bias.float(), None, None)
    model: nn.Module = nn.ModuleDict({"layers": layers})
    if case.rank:
        model = _add_adapters(model, case, device)
        # The adapter's term is a third of the output, so that leaving it out fails the check.
        A = (torch.randn(case.rank, k, device=device) * k**-0.5).to(dtypes.adapter)
        B = (torch.randn(n, case.rank, device=device) * 0.16 * case.rank**-0.5).to(dtypes.adapter)
        for layer in layers:
            layer.lora_A.default.weight.data = A.clone()
            layer.lora_B.default.weight.data = B.clone()
        exact = exact._replace(A=A.float(), B=B.float())
    return Stack(model.train(case.group == "training"), layers, exact)


def _frozen_layer(case: Case, bias: torch.Tensor | None, device: torch.device) -> nn.Module:
    """The same layer every time. Its codes are drawn directly: quantizing takes a CPU seconds."""
    k, n, dtype = case.in_features, case.out_features, case.dtypes.compute
    generator = torch.Generator(device).manual_seed(0)

    def draw(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Bytes for the weight, and `count` scales that keep an output's variance near one."""
        size = n * k if case.format == "int8" else n * k // 2
        codes = torch.empty(size, 1, dtype=torch.uint8, device=device).random_(generator=generator)
        return codes, (1.5 + torch.rand(count, device=device, generator=generator)) * k**-0.5

    layer: Module
    if case.format == "int8":
        layer = bnb.nn.Linear8bitLt(k, n, False, False, threshold=6.0, device="meta")
        codes, scales = draw(n)
        data = codes.view(torch.int8).view(n, k).clamp_(min=-127)
        layer.weight = bnb.nn.Int8Params(data, requires_grad=False, CB=data, SCB=scales)
    else:
        nested, kind = case.format == "nf4", case.format[:3]
        layer = bnb.nn.Linear4bit(k, n, False, dtype, nested, kind, device="meta")
        (codes, scales), code = draw(math.ceil(n * k / 64)), F.get_4bit_type(kind, device)
        state = F.QuantState(scales, torch.Size((n, k)), code, 64, kind, dtype)
        if nested:
            state.nested, state.offset = True, scales.mean()
            state.absmax, state.state2 = F.quantize_blockwise(scales - state.offset, blocksize=256)
        layer.weight = bnb.nn.Params4bit.from_prequantized(
            codes, state.as_dict(), device=device, module=layer
        )
    if bias is not None:
        layer.bias = nn.Parameter(bias.clone(), requires_grad=False)
    return layer


def _add_adapters(model: nn.Module, case: Case, device: torch.device) -> nn.Module:
    # peft picks its bitsandbytes layers by these marks, which transformers leaves on loading.
    setattr(model, "is_loaded_in_8bit" if case.format == "int8" else "is_loaded_in_4bit", True)
    config = peft.LoraConfig(
        r=case.rank,
        lora_alpha=int(SCALING * case.rank),
        lora_dropout=case.dropout,
        target_modules=r"layers\.\d+",
    )
    with device:
        return peft.get_peft_model(model, config)


def _dequantize(layer: Module) -> torch.Tensor:
    if layer.weight.dtype == torch.int8:
        return F.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    state = copy.copy(layer.weight.quant_state)
    state.dtype = torch.float32
    return F.dequantize_4bit(layer.weight.data, state)
