"""A quantized weight: its format, its tensors, and the scheme that gives them their meaning."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

# "custom" is 4 bits with a codebook of the user's.
Kind = Literal["nf4", "fp4", "custom", "int8", "mxfp4", "int4"]
Layout = Literal["row", "col32", "col_turing", "col_ampere"]
Shape = tuple[int, int]
Edit = Callable[[slice, Tensor], object]  # changes some rows' float32 values in place

PUBLISHED: tuple[Kind, ...] = (
    "mxfp4",
    "int4",
)  # models come in these; bitsandbytes cannot run them
BLOCKSIZE = 64  # the only one that transformers quantizes with
DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # that a weight dequantizes to

# Positions in `QuantizedWeight.tables`; csrc/api.h has the same numbers.
SCALE_CODEBOOK_AT = 16
SCALE_OFFSET_AT = 272
SCALE_SCALES_AT = 273


class Format(NamedTuple):
    """Hashable metadata: weights with equal formats run the same kernels."""

    kind: Kind
    out_features: int
    in_features: int
    dtype: torch.dtype  # what bitsandbytes dequantizes to; float32 for int8
    blocksize: int = 0  # weights per scale, a power of two from 32; 0 for int8 (one a row)
    nested_blocksize: int = 0  # scales per second-level scale, a power of two; 0 if not nested
    layout: Layout = "row"

    @property
    def scheme(self) -> "Scheme":
        return SCHEMES[self.kind]

    @property
    def bits(self) -> int:
        return SCHEMES[self.kind].bits

    def describe(self) -> str:
        """The format in a few words, without the shape."""
        return self.scheme.describe(self)


@dataclass(frozen=True, eq=False, slots=True)
class QuantizedWeight:
    """A validated, immutable view of a quantized weight: the only form in which kernels meet one.

    The tensors are flat and contiguous, need no gradient and lie on one device. `data` and `scales`
    share memory with their source wherever it was already in this form. The constructor raises
    `TypeError` or `ValueError` if the tensors do not fit the format.
    """

    format: Format
    data: Tensor  # uint8 with two weights a byte, or int8 in `format.layout`
    scales: Tensor  # float32 a block (a row for int8), or uint8 indices if nested
    # 4-bit only, float32: the 16 code values, then if nested the 256 scale values, the scales'
    # offset and the second-level scales.
    tables: Tensor | None = None

    # The readers build this class, so the package's `__init__` attaches them.
    from_layer: ClassVar[Callable[..., "QuantizedWeight"]]
    from_state_dict: ClassVar[Callable[..., "QuantizedWeight"]]

    def __post_init__(self) -> None:
        """Raise unless kernels, which trust the format, stay within the tensors."""
        _require_known(self.format)
        needed = self.format.scheme.tensors(self.format)
        for name, (dtype, length) in needed.items():
            _require_flat(self, name, dtype, length)
        if self.tables is not None and "tables" not in needed:
            raise ValueError(f"tables is given, but an {self.format.kind} weight has none")

    @staticmethod
    def trusted(
        format: Format, data: Tensor, scales: Tensor, tables: Tensor | None = None
    ) -> "QuantizedWeight":
        """Without the checks: for tensors that come from a validated view."""
        weight = object.__new__(QuantizedWeight)
        object.__setattr__(weight, "format", format)
        object.__setattr__(weight, "data", data)
        object.__setattr__(weight, "scales", scales)
        object.__setattr__(weight, "tables", tables)
        return weight

    @property
    def shape(self) -> torch.Size:
        """Outputs by inputs."""
        return torch.Size((self.format.out_features, self.format.in_features))


@dataclass(frozen=True, eq=False)
class Scheme(ABC):
    """How one kind of weight is validated, dequantized and quantized.

    A subclass is a way to lay out codes and scales, and an instance is one codebook in that layout.
    """

    bits: ClassVar[int]  # of a code

    name: str
    codebook: Tensor | None = (
        None  # in units of the scale, on the CPU; None if weights differ in it
    )
    near_zero: float = 0.0  # below this share of its block's largest, a value rounds to zero
    # (kind, pieces in storage order, shape, double quantization, blocksize) to the nearest codes
    quantize: Callable[[Kind, Iterable[Tensor], Shape, bool, int], QuantizedWeight] | None = None

    @abstractmethod
    def describe(self, form: Format) -> str: ...

    @abstractmethod
    def supports(self, form: Format) -> bool:
        """Whether the blocksizes and the layout are possible."""

    @abstractmethod
    def tensors(self, form: Format) -> dict[str, tuple[torch.dtype, int]]:
        """The dtype and length of each tensor that a weight has."""

    @abstractmethod
    def blocks_of(self, values: Tensor, blocksize: int) -> Tensor:
        """The values of a dense matrix that would share a scale, as rows."""

    def validate(self, weight: QuantizedWeight) -> None:
        """Raise `QuantStateError` for values that the layout allows, but this codebook does not."""
        return

    def row_major(self, weight: QuantizedWeight) -> QuantizedWeight:
        return weight

    @abstractmethod
    def row_range(self, weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight: ...

    @abstractmethod
    def dequantize(self, weight: QuantizedWeight) -> Tensor:
        """A row-major weight's float32 values."""

    @abstractmethod
    def requantize(self, weight: QuantizedWeight, edit: Edit, seed: int) -> QuantizedWeight:
        """The edited weight, by stochastic rounding."""


SCHEMES: dict[Kind, Scheme] = {}  # each family of formats adds its own, as bnb/formats.py does


def dequantize(weight: QuantizedWeight, dtype: torch.dtype, chunk: int = 1 << 23) -> Tensor:
    """[out_features, in_features] in plain torch, computed in float32 and rounded once.

    It works on about `chunk` values at a time, so that the float32 steps stay small.
    """
    out, start = weight.data.new_empty(weight.shape, dtype=dtype), 0
    for part in slices(weight, chunk):
        values = SCHEMES[part.format.kind].dequantize(part)
        out[start : start + len(values)] = values
        start += len(values)
    return out


def row_range(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    """Those rows of a row-major weight, sharing its bytes. Row `start` must begin a block."""
    return SCHEMES[weight.format.kind].row_range(weight, start, stop)


def slices(weight: QuantizedWeight, values: int) -> Iterator[QuantizedWeight]:
    """The weight in row-major parts of about so many values."""
    form = weight.format
    n, k = form.out_features, form.in_features
    weight = SCHEMES[form.kind].row_major(weight)
    aligned = form.blocksize // math.gcd(form.blocksize, k) or 1
    rows = max(values // k, 1)
    # cuBLAS is slower on a part of its output that does not start on a multiple of 16 bytes.
    rows = -(-(rows // 64 * 64 or rows) // aligned) * aligned
    if rows >= n:
        yield weight
    else:
        yield from (row_range(weight, start, min(start + rows, n)) for start in range(0, n, rows))


def flat_shape(shape: Sequence[int]) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


def is_flipped(kind: object) -> bool:
    """Whether a stack of experts in this format stores the transposes of its parameter's matrices.

    gpt-oss's are [inputs, outputs], and MXFP4's blocks run along the inputs.
    """
    return kind == "mxfp4"


def stored_shape(shape: Sequence[int], kind: object) -> Shape:
    """The matrix as which a weight of this kind stores a parameter of that shape."""
    flipped = len(shape) == 3 and is_flipped(kind)
    return flat_shape((shape[0], shape[2], shape[1]) if flipped else shape)


def as_parameter(values: Tensor, shape: Sequence[int], kind: Kind) -> Tensor:
    """The dequantized `values` of a weight, in the shape and the order of its parameter."""
    if len(shape) == 3 and is_flipped(kind):
        return values.view(shape[0], shape[2], shape[1]).mT.contiguous()
    return values.view(*shape)


def as_words(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Flat bytes typed as `dtype`: a view, or a copy padded with zeros if they do not line up."""
    spare = -len(data) % dtype.itemsize
    if spare or data.storage_offset() % dtype.itemsize:
        data = torch.cat([data, data.new_zeros(spare)])
    return data.view(dtype)


def checksum(data: Tensor) -> int:
    """The wrapping sum of flat bytes, eight at a time."""
    return int(as_words(data, torch.int64).sum())


def _require_known(form: Any) -> None:
    if not isinstance(form, Format):
        raise TypeError(f"format is a {type(form).__name__}, not a Format")
    known = form.kind in SCHEMES and form.scheme.supports(form) and form.dtype in DTYPES
    sizes = form.out_features, form.in_features
    if not (known and all(isinstance(size, int) and size > 0 for size in sizes)):
        raise ValueError(
            f"no kernel reads {form}: sizes must be positive, blocksizes powers of two from 32 "
            "(0 for int8), and dtype float16, bfloat16 or float32"
        )


def _require_flat(view: QuantizedWeight, name: str, dtype: torch.dtype, length: int) -> None:
    tensor, needs = getattr(view, name), f"a {list(view.shape)} weight in {view.format.describe()}"
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but {needs} needs a tensor")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but {needs} needs {dtype}")
    if tensor.shape != (length,):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but {needs} needs [{length}]")
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        raise ValueError(f"{name} is not contiguous")
    if tensor.device != view.data.device:
        raise ValueError(f"{name} is on {tensor.device}, but data is on {view.data.device}")
    if tensor.requires_grad:
        raise ValueError(f"{name} requires a gradient, which a quantized weight never gets")
