"""Letting peft merge what is not a product of two factors, into a float32 copy of the layer."""

import copy
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from safeq.nn.dense import unmerged
from safeq.nn.hooks import FORWARD_SLOTS, loaded
from safeq.nn.mixins import stock_class
from safeq.nn.terms import Merged
from safeq.private.accelerate import HOOK

_TOLERANCE = 0.05  # of the adapter's effect, by which the merged layer's output may differ
_TF32_ERROR = 2e-3  # of the output


def merged_copy(layer: Any, names: list[str]) -> nn.Module:
    """A float32 copy of a dense base layer, into which peft has merged. Nothing else changes."""
    base = copy.copy(layer.get_base_layer())
    base._parameters = {
        name: None if p is None else nn.Parameter(p.to(torch.float32, copy=True), False)
        for name, p in base._parameters.items()
    }
    _twin(layer, base).merge(adapter_names=names)
    return base


@torch.no_grad()
def step_of(layer: Any, names: list[str]) -> Merged:
    """What OFT, VeRA, RoAd and the like add to a quantized layer's weight and bias."""
    total, bias = unmerged(layer.get_base_layer())
    weight = total.dense(torch.float32)
    dense: Any = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    dense.weight = nn.Parameter(weight.clone(), False)
    dense.bias = None if bias is None else nn.Parameter(bias.clone(), False)
    twin = _twin(layer, dense)
    vars(twin).update(_active_adapter=names, merged_adapters=[], fan_in_fan_out=False)
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(weight.device.type, enabled=False))
        for module in list(twin.modules())[1:]:
            stack.enter_context(loaded(module))
            stack.callback(setattr, module, "training", module.training)
        _merge_and_compare(twin.eval(), dense, names)
    A, B = weight.new_empty(0, weight.shape[1]), weight.new_empty(len(weight), 0)
    bias_change = None if bias is None or torch.equal(dense.bias, bias) else dense.bias - bias
    return Merged(",".join(names), A, B, 1.0, bias_change, None, dense.weight.sub_(weight).data)


def _twin(layer: Any, base: nn.Module) -> Any:
    """peft's layer for dense weights, with the same adapters, around `base`."""
    twin = object.__new__(_dense_class(stock_class(layer)))
    dropped = ("merge", HOOK, *FORWARD_SLOTS)
    vars(twin).update({key: value for key, value in vars(layer).items() if key not in dropped})
    vars(twin).update(
        _modules=layer._modules | {"base_layer": base},
        merged_adapters=[*layer.merged_adapters],
        quantization_backend=None,  # through which peft would quantize the result again
    )
    return twin


def _merge_and_compare(twin: Any, dense: nn.Linear, names: list[str]) -> None:
    """Not every method can merge, and not every merge computes what its forward does."""
    kind = f"{type(twin).__module__}.{type(twin).__name__}"
    x = torch.arange(4.0 * dense.in_features, device=dense.weight.device).square().sin()
    x = x.view(1, 4, -1)
    bare, adapted = dense(x), twin.forward(x)
    try:
        twin.merge(adapter_names=names)
    except NotImplementedError as error:
        raise TypeError(f"peft cannot merge a {kind}. Keep the adapter unmerged.") from error
    floats = [p.dtype for p in twin.parameters() if p.is_floating_point()]
    rounding = max(_TF32_ERROR, *(2 * torch.finfo(dtype).eps for dtype in floats))
    allowed = _TOLERANCE * _distance(adapted, bare) + rounding * adapted.float().norm()
    if _distance(dense(x), adapted) > allowed:
        raise ValueError(
            f"peft's merge of a {kind} does not compute what the layer does. Keep the adapter "
            "unmerged."
        )


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return (first.float() - second.float()).norm()


def _dense_class(cls: type[nn.Module]) -> type[nn.Module]:
    """Some methods have classes of their own for bitsandbytes, whose merges quantize again."""
    method, _, file = cls.__module__.rpartition(".")
    if file != "bnb":
        return cls
    name = cls.__name__.removesuffix("4bit").removesuffix("8bitLt")
    return getattr(import_module(f"{method}.layer"), name)
