"""How models are published quantized: the keys that hold a parameter, and the configs that say so.

MXFP4 and int4 are kept as they are. FP8 is dequantized, and is a 16-bit checkpoint from there on.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from safeq.configs import FP8, INT4, MXFP4, method_of
from safeq.experts.interface import STACK_NAMES
from safeq.weights import QuantizedWeight, int4, is_finite, mxfp4
from safeq.weights.bnb.checks import fault, require_tensor, show
from safeq.weights.bnb.formats import BLOCKSIZES
from safeq.weights.format import Kind

Saved = Mapping[str, Any]  # a checkpoint's tensors by key

_FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2


def _endings(*words: str) -> tuple[str, ...]:
    return tuple(f"_{word}" for word in words)


class Encoding(ABC):
    """`settings` is the checkpoint's quantization config."""

    suffixes: ClassVar[tuple[str, ...]]  # after a parameter's key. The first has the values

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    @abstractmethod
    def parameters(self, tensors: Saved) -> list[str]:
        """The keys that the quantized parameters would have if they were dense."""

    def keys_of(self, key: str) -> list[str]:
        return [key + suffix for suffix in self.suffixes]

    def unread(self, key: str) -> list[str]:
        """Further keys of that parameter, which safeq has no use for."""
        return []


class Packed(Encoding):
    """An encoding of one of safeq's formats."""

    kind: ClassVar[Kind]
    names: ClassVar[tuple[str, ...]]  # of the parameters that it is used for

    def parameters(self, tensors: Saved) -> list[str]:
        stems = (k.removesuffix(end) for k in tensors for end in self.suffixes if k.endswith(end))
        return [key for key in dict.fromkeys(stems) if key.rpartition(".")[2] in self.names]

    @abstractmethod
    def read(self, tensors: Saved, key: str) -> tuple[QuantizedWeight, tuple[int, ...]]:
        """The validated weight, and its parameter's shape."""

    @abstractmethod
    def write(self, weight: QuantizedWeight, key: str, shape: Any) -> dict[str, Tensor]: ...

    @abstractmethod
    def bytes_per_value(self) -> float:
        """In memory, scales included."""


class Mxfp4(Packed):
    kind = "mxfp4"
    names = STACK_NAMES
    suffixes = _endings("blocks", "scales")

    def read(self, tensors: Saved, key: str) -> tuple[QuantizedWeight, tuple[int, ...]]:
        blocks, scales = map(tensors.get, self.keys_of(key))
        if (blocks := require_tensor(blocks, "blocks")).dim() != 4:
            raise fault("wrong-size", "blocks", "[experts, outputs, inputs / 32, 16]", show(blocks))
        weight = mxfp4.read(blocks, scales)
        return weight, (len(blocks), weight.format.in_features, blocks.shape[1])

    def write(self, weight: QuantizedWeight, key: str, shape: Any) -> dict[str, Tensor]:
        return dict(zip(self.keys_of(key), mxfp4.write(weight, shape[0]), strict=True))

    def bytes_per_value(self) -> float:
        return 0.5 + 1 / mxfp4.BLOCKSIZE


class Int4(Packed):
    kind = "int4"
    names = ("weight",)
    suffixes = _endings("packed", "scale", "shape", "zero_point", "g_idx")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        for what in _beyond_int4(settings):
            raise ValueError(
                f"The checkpoint is quantized by compressed-tensors with {what}. Of its schemes, "
                "safeq runs only symmetric int4 weights in groups (W4A16). Load the model's 16-bit "
                "checkpoint."
            )
        self.groups = list(settings["config_groups"].values())
        self.group_sizes = sorted({group["weights"]["group_size"] for group in self.groups})

    def read(self, tensors: Saved, key: str) -> tuple[QuantizedWeight, tuple[int, ...]]:
        packed, scales, shape, *others = map(tensors.get, self.keys_of(key))
        for suffix, other in zip(self.suffixes[3:], others, strict=True):
            if other is not None:
                expected = "none, since the config states neither zero points nor reordered groups"
                raise fault("invalid-state", f"weight{suffix}", expected, show(other))
        weight = int4.read(packed, scales, shape)
        if weight.format.blocksize not in self.group_sizes:
            expected = f"groups of {' or '.join(map(str, self.group_sizes))}, as in the config"
            raise fault("wrong-size", "weight_scale", expected, show(scales))
        return weight, tuple(weight.shape)

    def write(self, weight: QuantizedWeight, key: str, shape: Any) -> dict[str, Tensor]:
        return dict(zip(self.keys_of(key), int4.write(weight), strict=False))

    def bytes_per_value(self) -> float:
        return 0.5 + 4 / self.group_sizes[0]


def _beyond_int4(settings: dict[str, Any]) -> Iterator[str]:
    """What a compressed-tensors config asks for that is not one of safeq's formats."""
    extras = {
        "sparsity_config": "sparsity",
        "moe_sparsity_config": "sparse experts",
        "transform_config": "rotated weights",
        "kv_cache_scheme": "a quantized KV cache",
    }
    yield from (f"{what} ({field})" for field, what in extras.items() if settings.get(field))
    groups = settings.get("config_groups")
    if not (groups and isinstance(groups, dict)):
        yield "no config_groups"
        return
    for name, group in groups.items():
        if not (isinstance(group, dict) and isinstance(weights := group.get("weights"), dict)):
            yield f"no settings for the weights of {name}"
            continue
        bits, number = weights.get("num_bits", 8), weights.get("type", "int")
        if (bits, number) != (4, "int"):
            yield f"{bits}-bit {number} weights"
        if not weights.get("symmetric", True):
            yield "zero points (symmetric is false)"
        for field in "input_activations", "output_activations":
            yield from [f"quantized activations ({field})"] * bool(group.get(field))
        if weights.get("actorder") in ("group", "dynamic", True):
            yield "reordered groups (actorder, g_idx)"
        if (strategy := weights.get("strategy") or "group") != "group":
            yield f"one scale for each {strategy}"
        if weights.get("group_size") not in BLOCKSIZES:
            yield f"groups of {weights.get('group_size')}, not a power of two from 32 to 4096"
        if (stored := group.get("format") or settings.get("format")) != "pack-quantized":
            yield f"the format {stored}, not pack-quantized"


class Fp8(Encoding):
    """8-bit floats, with a scale for each block of rows and columns, or one for the matrix."""

    suffixes = "", *_endings("scale_inv")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        block = self.block = settings.get("weight_block_size", (128, 128))
        pair = isinstance(block, list | tuple) and len(block) == 2
        if not (block is None or (pair and all(type(n) is int and n > 0 for n in block))):
            raise ValueError(f"The FP8 checkpoint's weight_block_size is {block!r}, not two sizes.")

    def parameters(self, tensors: Saved) -> list[str]:
        return [
            key
            for key in tensors
            if key + self.suffixes[1] in tensors
            or getattr(tensors[key], "dtype", None) in _FP8_DTYPES
        ]

    def unread(self, key: str) -> list[str]:
        return [f"{key.rpartition('.')[0]}.activation_scale"]

    def validated(self, tensors: Saved, key: str) -> tuple[Tensor, Tensor, tuple[int, int]]:
        """The values, their float32 scales as [matrices, rows, columns], and a block's size."""
        values = require_tensor(tensors.get(key), "weight")
        scales = require_tensor(tensors.get(key + self.suffixes[1]), "weight_scale_inv")
        if not (values.is_floating_point() and values.dim() in (2, 3) and values.numel()):
            raise fault("invalid-state", "weight", "a matrix of 8-bit floats", show(values))
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        if not scales.is_floating_point():
            raise fault("invalid-state", "weight_scale_inv", "floats", show(scales))
        *stacked, rows, columns = values.shape
        single = self.block is None or scales.numel() == math.prod(stacked)
        height, width = (rows, columns) if single else self.block
        grid = -(-rows // height), -(-columns // width)
        if scales.shape != (*stacked, *grid) and scales.numel() != single * math.prod(stacked):
            expected = f"{[*stacked, *grid]}, one for each block of {height} x {width}"
            raise fault("wrong-size", "weight_scale_inv", expected, show(scales))
        scales = scales.to(values.device).float().reshape(-1, *grid)
        if not is_finite(scales):
            raise fault("bad-scales", "weight_scale_inv", "finite scales", "NaN or infinity")
        return values, scales, (height, width)

    def read(self, tensors: Saved, key: str, dtype: torch.dtype) -> Tensor:
        """The dense parameter, by transformers' own arithmetic."""
        values, scales, block = self.validated(tensors, key)
        rows, columns = values.shape[-2:]
        # Releases differ in the key that they read, and in whether they ask for the block's size.
        settings = SimpleNamespace(weight_block_size=block)
        stock = Fp8Dequantize(SimpleNamespace(quantization_config=settings))
        result = torch.empty_like(values, dtype=dtype, memory_format=torch.contiguous_format)
        matrices = (t.reshape(-1, rows, columns) for t in (values, result))
        for matrix, out, grid in zip(*matrices, scales, strict=True):
            # It takes only whole blocks: for others it would raise, or guess another size.
            whole = [F.pad(matrix.float(), (0, -columns % block[1], 0, -rows % block[0]))]
            given: Any = {"weight": whole, "weight$": whole, "weight_scale_inv": [grid]}
            dense: Any = stock.convert(given, full_layer_name="weight")["weight"]
            out.copy_(dense[:rows, :columns])
        if not is_finite(result):
            raise fault("bad-scales", "weight", f"values that are finite in {dtype}", "others")
        return result


_BY_METHOD: dict[str, type[Encoding]] = {MXFP4: Mxfp4, INT4: Int4, FP8: Fp8}


def encoding_of(settings: Any) -> Encoding | None:
    """For a quantization config or its dict. `ValueError` names a scheme that safeq cannot run."""
    if (cls := _BY_METHOD.get(method_of(settings))) is None:
        return None
    return cls(settings if isinstance(settings, dict) else settings.to_dict())
