"""The validated view of a weight: the only form in which kernels meet one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from safeq.weights.format import Format


@dataclass(frozen=True, eq=False, slots=True)
class QuantizedWeight:
    """A validated, immutable view of a bitsandbytes weight.

    The tensors are contiguous, need no gradient and lie on one device. `data` and `scales` share
    memory with their source wherever it was already in this form.
    """

    format: Format
    data: torch.Tensor  # flat: uint8 with two weights a byte, or int8 in `format.layout`
    scales: torch.Tensor  # flat: float32 a block (a row for int8), or uint8 indices if nested
    # 4-bit only, float32 and owned by this view: the 16 code values, then if nested the 256 scale
    # values, the scales' offset and the second-level scales.
    tables: torch.Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """Outputs by inputs."""
        return torch.Size((self.format.out_features, self.format.in_features))

    @staticmethod
    def from_layer(layer: torch.nn.Module, name: str = "") -> "QuantizedWeight":
        """Validate a bitsandbytes layer, which stays as it is, or raise `QuantStateError`.

        A peft layer stands for its base layer. `name` is what errors call the layer.
        """
        from safeq.weights.live import read_layer  # the readers import this module

        while hasattr(layer, "base_layer"):
            layer = layer.get_submodule("base_layer")
        return read_layer(layer, name).weight

    @staticmethod
    def from_state_dict(
        tensors: Mapping[str, Any], prefix: str = "", *, shape: tuple[int, int] | None = None
    ) -> "QuantizedWeight":
        """Validate the layer saved under `prefix`, such as "lm_head", or raise `QuantStateError`.

        A tiled int8 weight is saved padded. Without its `shape`, trailing columns of zeros are
        taken for padding.
        """
        from safeq.weights.serialized import read_state_dict

        if prefix and prefix + "weight" not in tensors:
            prefix = prefix.removesuffix(".").removesuffix(".weight") + "."
        return read_state_dict(tensors, prefix, shape and (shape[0], shape[1])).weight
