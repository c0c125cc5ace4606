"""A stack of experts as a linear layer, so that it is validated and guarded like one."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn

from safeq.backends.adapter import Adapter
from safeq.experts.interface import Shape
from safeq.nn.linear import Linear4bit, _validate_outside_graph
from safeq.weights import QuantizedWeight, current_weight, last_weight, traced
from safeq.weights.bnb.write import relink
from safeq.weights.format import is_flipped, stored_shape


class Stack(Linear4bit):
    """The parameter `name` of the module `owner`, as a layer of [experts * rows, columns].

    It is no submodule: the parameter stays where transformers, peft and FSDP look for it.
    """

    owner: Any
    flipped = False  # whether it stores the transposes of the parameter's matrices

    def __init__(self, owner: nn.Module, name: str, shape: Shape) -> None:
        kind = getattr(owner._parameters[name], "quant_type", None)
        rows, columns = stored_shape(shape, kind)
        storage = getattr(owner._parameters[name], "quant_storage", torch.uint8)
        with torch.device("meta"):
            super().__init__(columns, rows, bias=False, quant_storage=storage)
        self.name, self.shape, self.flipped = name, shape, is_flipped(kind)
        self.bind(owner)

    def bind(self, owner: nn.Module) -> None:
        """Stand for `owner`'s parameter from now on."""
        vars(self).update(owner=owner, _parameters=_Slot(owner, self.name), bias=None)
        relink(self)

    @property
    def transposed(self) -> bool:
        """Whether each expert is stored as [inputs, outputs]."""
        return self.owner.is_transposed and not self.flipped

    def operands(self, adapter: Adapter | None) -> tuple[QuantizedWeight, Adapter | None]:
        """The validated weight, and one adapter for `adapter` and the merged ones."""
        weight = self.traced() if torch.compiler.is_compiling() else current_weight(self)
        if self.merged_terms and (weight := self.unmerged_weight(weight)):
            merged = [step.as_adapter() for step in self._merged_on(weight.data.device)]
            adapter = self.joined(merged if adapter is None else [*merged, adapter])
        assert weight is not None, "A stack is never dense."
        return weight, adapter

    def joined(self, adapters: Sequence[Adapter]) -> Adapter | None:
        """One adapter that equals the sum of several.

        peft makes the expert the slowest index of A's rows, and the fastest of B's columns.
        """
        if len(adapters) < 2:
            return adapters[0] if adapters else None
        A = torch.cat([part.A.unflatten(0, (self.shape[0], -1)) for part in adapters], dim=1)
        B = torch.cat([part.B * part.scaling for part in adapters], dim=1)
        return Adapter(A.flatten(0, 1), B, 1.0)

    def traced(self) -> QuantizedWeight | None:
        # torch.compile can guard the owner's parameter, but not a look-up in a `_Slot`.
        last = last_weight(self)
        weight = None if last is None else traced(self, last.format, getattr(self.owner, self.name))
        return _validate_outside_graph(self) if weight is None else weight

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"owner": None, "_parameters": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self)["_copied"] = state  # the owner's copy has no parameters yet

    def finish_copy(self, owner: nn.Module) -> None:
        """Become the stack of `owner`, which has been copied or unpickled along with this."""
        if state := vars(self).pop("_copied", None):
            slot = _Slot(owner, state["name"])
            super().__setstate__(state | {"owner": owner, "_parameters": slot})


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
