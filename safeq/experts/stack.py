"""A stack of experts as a linear layer, so that it is validated and guarded like one."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import nn

from safeq.experts.interface import Shape
from safeq.experts.packing import flat_shape
from safeq.nn.base import Linear4bit
from safeq.weights.stock import relink


class Stack(Linear4bit):
    """The parameter `name` of the module `owner`, as a layer of [experts * rows, columns].

    It is no submodule: the parameter stays where transformers, peft and FSDP look for it.
    """

    owner: nn.Module

    def __init__(self, owner: nn.Module, name: str, shape: Shape) -> None:
        rows, columns = flat_shape(shape)
        storage = getattr(owner._parameters[name], "quant_storage", torch.uint8)
        with torch.device("meta"):
            super().__init__(columns, rows, bias=False, quant_storage=storage)
        self.name, self.shape = name, shape
        self.bind(owner)

    def bind(self, owner: nn.Module) -> None:
        """Stand for `owner`'s parameter from now on."""
        vars(self).update(owner=owner, _parameters=_Slot(owner, self.name), bias=None)
        relink(self)

    def __getstate__(self) -> dict[str, Any]:
        # The owner's copy binds it again.
        return {key: value for key, value in vars(self).items() if key != "owner"} | {
            "_parameters": {}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class _Slot(MutableMapping[str, Any]):
    """One parameter of a module, under the name "weight". It holds no tensor itself."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        self.owner, self.name = owner, name

    def __getitem__(self, key: str) -> Any:
        if key != "weight":
            raise KeyError(key)
        parameters = self.owner._parameters
        # FSDP1 and DataParallel turn parameters into plain attributes.
        return parameters[self.name] if self.name in parameters else vars(self.owner)[self.name]

    def __setitem__(self, key: str, value: Any) -> None:
        self.owner._parameters[self.name] = value

    def __delitem__(self, key: str) -> None:
        raise TypeError("A stack cannot be without its weight.")

    def clear(self) -> None:
        self["weight"] = None

    def __iter__(self) -> Iterator[str]:
        return iter(("weight",))

    def __len__(self) -> int:
        return 1
