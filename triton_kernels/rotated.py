"""The frozen matmul on 8-bit tensor cores. `safeq/weights/rotation.py` has the arithmetic.

Both operands become int8 matrices whose rows run along the sum and are `pitch` long: their `width`,
padded with zeros to whole steps of the matmul. Each row has a float32 scale.
"""

import triton
import triton.language as tl

from safeq.triton_kernels.formats import dequantize_tile
from safeq.triton_kernels.tiles import load_factor, load_tile, narrow, store_tile, widen
from safeq.weights import rotation

BLOCK = tl.constexpr(rotation.BLOCK)
ENTRY = tl.constexpr(rotation.BLOCK**-0.5)
SMALLEST = tl.constexpr(rotation.SMALLEST)


@triton.jit
def _hadamard(DTYPE: tl.constexpr) -> tl.tensor:
    """An entry is negative where its row and column have an odd number of bits in common."""
    common = tl.arange(0, BLOCK)[:, None] & tl.arange(0, BLOCK)[None, :]
    common ^= common >> 4
    common ^= common >> 2
    common ^= common >> 1
    return tl.where(common & 1 == 1, -ENTRY, ENTRY).to(DTYPE)


@triton.jit
def _rounded(values: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 leaves the nearest integer in the low bits, for less than a conversion."""
    shifted = values * (127 / tl.maximum(largest, SMALLEST)) + 12582912.0
    return shifted.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _rotated_blocks(
    row: tl.tensor, at: tl.tensor, width: tl.tensor, hadamard: tl.tensor
) -> tl.tensor:
    return tl.dot(tl.load(row + at, at < width, other=0).to(hadamard.dtype), hadamard)


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    """`tl.max` passes over NaN, which must not be lost."""
    return tl.max(tl.where(values == values, tl.abs(values), float("inf")))


@triton.jit
def rotate_rows_kernel(
    x: tl.tensor,
    integers: tl.tensor,
    row_scales: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCKS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """One program a row, as a [BLOCKS, 64] matrix. If that holds all of it, it is read once."""
    row = tl.program_id(0).to(tl.int64)
    x += row * width
    integers += row * pitch
    hadamard = _hadamard(DTYPE)
    at = tl.arange(0, BLOCKS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    if AT_ONCE:
        values = _rotated_blocks(x, at, width, hadamard)
        largest = _largest(values)
        tl.store(integers + at, _rounded(values, largest), at < pitch)
    else:
        largest = tl.zeros((), tl.float32)
        for start in range(0, pitch, BLOCKS * BLOCK):
            largest = tl.maximum(largest, _largest(_rotated_blocks(x, start + at, width, hadamard)))
        for start in range(0, pitch, BLOCKS * BLOCK):
            values = _rotated_blocks(x, start + at, width, hadamard)
            tl.store(integers + start + at, _rounded(values, largest), start + at < pitch)
    tl.store(row_scales + row, tl.maximum(largest, SMALLEST) / 127)


@triton.jit(do_not_specialize=["splits"])
def rotate_weight_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    maxima: tl.tensor,
    integers: tl.tensor,
    row_scales: tl.tensor,
    splits: tl.tensor,
    pitch: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_SHIFT: tl.constexpr,
    NESTED_SHIFT: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN: tl.constexpr,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RAGGED: tl.constexpr,
    FEATURES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """W, or if TRANSPOSED its transpose, in two launches.

    The first has no `integers`: it leaves each split's largest values in `maxima` [splits, height].
    """
    height = K if TRANSPOSED else N
    width = N if TRANSPOSED else K
    first_feature, split = tl.program_id(0) * FEATURES, tl.program_id(1)
    features = first_feature + tl.arange(0, FEATURES)
    hadamard = _hadamard(DTYPE)
    if integers is None:
        largest = tl.zeros((FEATURES,), tl.float32)
    else:
        largest = tl.max(load_tile(maxima, tl.arange(0, SPLITS), features, splits, height), 0)
        scale = tl.maximum(largest, SMALLEST) / 127
        tl.store(row_scales + features, scale, (features < height) & (split == 0))
    steps = pitch // BLOCK
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        start = tl.cast(step, tl.int32) * BLOCK
        columns = start + tl.arange(0, BLOCK)
        if TRANSPOSED:
            tile = dequantize_tile(
                data, scales, tables, start, first_feature, N, K,
                BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, BLOCK, FEATURES,
            ).to(DTYPE).trans()  # fmt: skip
        else:
            tile = dequantize_tile(
                data, scales, tables, first_feature, start, N, K,
                BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, FEATURES, BLOCK,
            ).to(DTYPE)  # fmt: skip
        if RAGGED:
            tile = tl.where(columns[None, :] < width, tile, tl.zeros_like(tile))
        values = tl.dot(tile, hadamard)
        if integers is None:
            largest = tl.maximum(largest, tl.max(tl.abs(values), 1))
        else:
            rounded = _rounded(values, largest[:, None])
            store_tile(integers, features, columns, height, pitch, rounded)
    if integers is None:
        tl.store(maxima + split * height + features, largest, features < height)


@triton.jit(do_not_specialize=["M"])
def matmul_int8_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    xa: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    headroom: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    RANK: tl.constexpr,
    MATH: tl.constexpr,
    UP_IS_A: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    K_STEP: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """out [M, width] = the scaled x w^T, plus xa up^T and the bias."""
    # Programs that run together cover eight tiles of tokens, and so share their reads in the L2.
    across = tl.cdiv(width, FEATURES)
    token_tile, feature_tile = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(M, TOKENS), across, 8
    )
    first_token, first_feature = token_tile * TOKENS, feature_tile * FEATURES
    # Past the edge the last row is read again, so that the loop needs no mask.
    down = tl.minimum(tl.arange(0, TOKENS), M - 1 - first_token)
    along = tl.minimum(tl.arange(0, FEATURES), width - 1 - first_feature)
    x += first_token.to(tl.int64) * pitch
    w += first_feature.to(tl.int64) * pitch
    x_at = down[:, None] * pitch + tl.arange(0, K_STEP)[None, :]
    w_at = along[None, :] * pitch + tl.arange(0, K_STEP)[:, None]
    sums = tl.zeros((TOKENS, FEATURES), tl.int32)
    for start in range(0, pitch, K_STEP):
        inputs, weights = tl.load(x + start + x_at), tl.load(w + start + w_at)
        sums = tl.dot(inputs, weights, sums, out_dtype=tl.int32)

    tokens, features = first_token + tl.arange(0, TOKENS), first_feature + tl.arange(0, FEATURES)
    result = sums.to(tl.float32) * tl.load(w_scales + features, features < width)[None, :]
    result *= tl.load(x_scales + tokens, tokens < M)[:, None]
    if RANK > 0:
        result = widen(result, 1 / headroom, MATH)
        for first_rank in tl.range(0, RANK, RANKS, num_stages=1):  # stages would not fit
            ranks = first_rank + tl.arange(0, RANKS)
            thin = narrow(load_tile(xa, tokens, ranks, M, RANK), headroom, MATH)
            factor = load_factor(up, features, ranks, width, RANK, UP_IS_A).to(MATH)
            result = tl.dot(thin, factor.trans(), result)
        result = widen(result, headroom, MATH)
    if bias is not None:
        result += tl.load(bias + features, features < width).to(tl.float32)[None, :]
    store_tile(out, tokens, features, M, width, result)
