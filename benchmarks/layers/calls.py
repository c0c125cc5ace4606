"""How each contender computes one layer's output, or its dense weight."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import bitsandbytes as bnb
import torch
from torch import nn

import safeq
from benchmarks import contenders
from benchmarks.layers.cases import Case
from benchmarks.layers.stacks import SCALING, Module, Parameters

Forward = Callable[[torch.Tensor], torch.Tensor]


def forward(contender: str, case: Case, layer: Module, exact: Parameters) -> Forward:
    if contender == contenders.FLOOR:
        dtype = case.dtypes.compute
        bias = None if exact.bias is None else exact.bias.to(dtype)
        return partial(nn.functional.linear, weight=exact.weight.to(dtype, copy=True), bias=bias)
    if contender == contenders.UNSLOTH:
        kernels = contenders.unsloth().kernels
        if case.group == "training":
            return partial(kernels.apply_lora_o, SimpleNamespace(o_proj=layer))
        return partial(kernels.fast_linear_forward, layer)
    if case.functional and contenders.is_ours(contender):
        weight, bias = safeq.QuantizedWeight.from_layer(layer.base_layer), layer.base_layer.bias
        A, B = layer.lora_A.default.weight, layer.lora_B.default.weight
        dropout = case.dropout
        return lambda x: safeq.lora_linear(x, weight, A, B, SCALING, bias=bias, dropout=dropout)
    return layer


def dequantize(contender: str, case: Case, layer: Module) -> Callable[[], torch.Tensor]:
    dtype, weight = case.dtypes.compute, layer.weight
    if contenders.is_ours(contender):
        return partial(safeq.dequantize, safeq.QuantizedWeight.from_layer(layer), dtype)
    if contender == contenders.UNSLOTH:
        return partial(contenders.unsloth().kernels.fast_dequantize, weight, weight.quant_state)
    if case.format == "int8":
        return lambda: bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB).to(dtype)
    return partial(bnb.functional.dequantize_4bit, weight.data, weight.quant_state)


def merge(contender: str, case: Case, model: Module) -> Module:
    if contenders.is_ours(contender):
        return safeq.merge(model, dtype=case.dtypes.compute)
    return model.merge_and_unload()
