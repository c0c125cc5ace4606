"""What a kernel needs to know about a weight, apart from its tensors."""

from typing import Literal, NamedTuple

import torch

Kind = Literal["nf4", "fp4", "custom", "int8"]  # custom: 4 bits, with a codebook of the user's
Layout = Literal["row", "col32", "col_turing", "col_ampere"]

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

    def describe(self) -> str:
        """The format in a few words, without the shape."""
        if self.kind == "int8":
            return "int8" if self.layout == "row" else f"int8 in the {self.layout} layout"
        name = "4-bit with a custom codebook" if self.kind == "custom" else self.kind.upper()
        levels = "double" if self.nested_blocksize else "single"
        return f"{name}, {levels} quant, blocksize {self.blocksize}"
