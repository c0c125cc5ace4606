"""The validated view of a weight: the only form in which kernels meet one."""

from collections.abc import Mapping
from typing import Any

import torch

from safeq.weights.format import Format
from safeq.weights.live import read_layer
from safeq.weights.serialized import read_state_dict
from safeq.weights.view import WeightView, require_readable


class QuantizedWeight(WeightView):
    """A validated, immutable view of a bitsandbytes weight.

    The tensors are flat and contiguous, need no gradient and lie on one device. `data` and `scales`
    share memory with their source wherever it was already in this form. The constructor raises
    `TypeError` or `ValueError` if the tensors do not fit the format.
    """

    __slots__ = ()

    def __init__(
        self,
        format: Format,
        data: torch.Tensor,
        scales: torch.Tensor,
        tables: torch.Tensor | None = None,
    ) -> None:
        super().__init__(format, data, scales, tables)
        require_readable(self)

    @staticmethod
    def trusted(
        format: Format, data: torch.Tensor, scales: torch.Tensor, tables: torch.Tensor | None = None
    ) -> "QuantizedWeight":
        """Without the checks: for tensors that come from a validated view."""
        weight = object.__new__(QuantizedWeight)
        object.__setattr__(weight, "format", format)
        object.__setattr__(weight, "data", data)
        object.__setattr__(weight, "scales", scales)
        object.__setattr__(weight, "tables", tables)
        return weight

    @staticmethod
    def of(view: WeightView) -> "QuantizedWeight":
        """What a reader has validated, as kernels take it."""
        return QuantizedWeight.trusted(view.format, view.data, view.scales, view.tables)

    @staticmethod
    def from_layer(layer: torch.nn.Module, name: str = "") -> "QuantizedWeight":
        """Validate a bitsandbytes layer, which stays as it is, or raise `QuantStateError`.

        A peft layer stands for its base layer. `name` is what errors call the layer.
        """
        while hasattr(layer, "base_layer"):
            layer = layer.get_submodule("base_layer")
        return QuantizedWeight.of(read_layer(layer, name).weight)

    @staticmethod
    def from_state_dict(
        tensors: Mapping[str, Any], prefix: str = "", *, shape: tuple[int, int] | None = None
    ) -> "QuantizedWeight":
        """Validate the layer saved under `prefix`, such as "lm_head", or raise `QuantStateError`.

        A tiled int8 weight is saved padded. Without its `shape`, trailing columns of zeros are
        taken for padding.
        """
        if prefix and prefix + "weight" not in tensors:
            prefix = prefix.removesuffix(".").removesuffix(".weight") + "."
        reading = read_state_dict(tensors, prefix, shape and (shape[0], shape[1]))
        return QuantizedWeight.of(reading.weight)
