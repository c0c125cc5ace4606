"""Dequantizing a tile of each format. Every kernel that reads a weight reads it through here."""

import triton
import triton.language as tl

from safeq.weights import format as weight_format

SCALE_CODEBOOK_AT = tl.constexpr(weight_format.SCALE_CODEBOOK_AT)
SCALE_OFFSET_AT = tl.constexpr(weight_format.SCALE_OFFSET_AT)
SCALE_SCALES_AT = tl.constexpr(weight_format.SCALE_SCALES_AT)

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # no PTX there

# Four bytes in $8 to their even values in $0 to $3 and their odd ones in $4 to $7.
_SHUFFLES = tl.constexpr(
    "{ .reg .b32 index;"
    + "".join(
        f"shr.u32 index, $8, {8 * (out % 4) + 4 * (out < 4)};"
        f"shfl.sync.idx.b32 ${out}, $9, index, 31, -1;"
        for out in range(8)
    )
    + "}"
)
_SHUFFLE_OPERANDS = tl.constexpr(",".join(["=&f"] * 8 + ["r"] + ["f"] * 4))


@triton.jit
def _gather(pointers: tl.tensor) -> tl.tensor:
    """Float32 or bytes. `tl.load` would change its layout, through shared memory."""
    if INTERPRETED:
        values = tl.load(pointers)
    elif pointers.dtype.element_ty == tl.float32:
        values = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [pointers], tl.float32, True, 1
        )
    else:
        values = tl.inline_asm_elementwise(
            "ld.global.nc.u8 $0, [$1];", "=r,l", [pointers], tl.int32, True, 1
        )
    return values


@triton.jit
def _look_up(tables: tl.tensor, packed: tl.tensor) -> tl.tensor:
    """The code values of packed bytes. bitsandbytes stores the even one in the high nibble."""
    if INTERPRETED:
        even, odd = tl.load(tables + (packed >> 4)), tl.load(tables + (packed & 15))
    else:
        # Each lane holds one code value, the warp all of them twice, and a shuffle is the lookup.
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        code = _gather(tables + (lane & 15))
        even, odd = tl.inline_asm_elementwise(
            _SHUFFLES, _SHUFFLE_OPERANDS, [packed, code], (tl.float32, tl.float32), True, 4
        )
    return tl.interleave(even, odd)


@triton.jit
def _block_scales(
    scales: tl.tensor, tables: tl.tensor, block: tl.tensor, NESTED_SHIFT: tl.constexpr
) -> tl.tensor:
    scale = _gather(scales + block)
    if NESTED_SHIFT >= 0:
        # bitsandbytes rounds the product and the sum apart, so launch without FMA fusion.
        outer = _gather(tables + SCALE_SCALES_AT + (block >> NESTED_SHIFT))
        scale = _gather(tables + SCALE_CODEBOOK_AT + scale.to(tl.int32)) * outer
        scale += tl.load(tables + SCALE_OFFSET_AT)
    return scale


@triton.jit
def _int8_offsets(
    r: tl.tensor, c: tl.tensor, N: tl.tensor, K: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    panel = (c // 32 * 32).to(tl.int64)
    if LAYOUT == "row":
        offsets = r * K + c
    elif LAYOUT == "col32":
        offsets = panel * N + 32 * r + c % 32
    elif LAYOUT == "col_turing":
        row = 256 * (r // 8) + 128 * (r % 2) + 4 * (r % 8 // 2)
        offsets = panel * (tl.cdiv(N, 8) * 8) + row + 16 * (c % 32 // 4) + c % 4
    else:
        row = 1024 * (r // 32) + 256 * (r % 8 // 2) + 64 * (r % 32 // 8) + 32 * (r % 2)
        offsets = panel * (tl.cdiv(N, 32) * 32) + row + c % 32
    return offsets


@triton.jit
def dequantize_tile(
    data: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_SHIFT: tl.constexpr,
    NESTED_SHIFT: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[ROWS, COLUMNS] weights in float32; those outside the matrix are finite but arbitrary.

    int8 has no `tables`. RUN divides K and the blocksize, so that many weights share a scale.
    """
    rows = tl.minimum(first_row + tl.arange(0, ROWS), N - 1).to(tl.int64)[:, None]
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    if tables is None:
        values = tl.load(data + _int8_offsets(rows, columns, N, K, LAYOUT), columns < K, other=0)
        tile = values.to(tl.float32) * _gather(scales + rows) * (1 / 127)
    else:
        if RUN == 1:  # bytes may straddle rows
            at = rows * K + tl.minimum(columns, K - 1)
            packed = tl.load(data + (at >> 1)).to(tl.int32)
            values = tl.load(tables + tl.where(at % 2 == 0, packed >> 4, packed & 15))
        else:
            pitch = K // RUN * (RUN // 2)  # written so that the compiler sees its alignment
            at = (
                tl.multiple_of(first_column // 2, COLUMNS // 2)
                + tl.arange(0, COLUMNS // 2)[None, :]
            )
            packed = tl.load(data + rows * pitch + at, at < pitch, other=0)
            values = _look_up(tables, packed)
        starts = tl.minimum(first_column + tl.arange(0, COLUMNS // RUN) * RUN, K - 1)[None, :]
        scale = _block_scales(scales, tables, (rows * K + starts) >> BLOCK_SHIFT, NESTED_SHIFT)
        runs = tl.reshape(values, ROWS, COLUMNS // RUN, RUN) * scale[:, :, None]
        tile = tl.reshape(runs, ROWS, COLUMNS)
    return tile
