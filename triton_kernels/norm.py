"""The gradient of an RMSNorm's input, where its weight is frozen. x, dY and dX are [M, WIDTH]."""

import triton
import triton.language as tl

from safeq.triton_kernels.tiles import load_tile, store_tile


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["factors"])
def norm_back_kernel(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    weight: tl.tensor,
    offset: tl.tensor,
    M: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """`norm_gradients` of safeq/backends/specs/fusion.py, for a tile of whole rows."""
    rows, features = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, FEATURES)
    factor = tl.load(factors + rows, rows < M, other=0)[:, None]
    gains = offset + tl.load(weight + features, features < WIDTH, other=0).to(tl.float32)
    unit = load_tile(x, rows, features, M, WIDTH).to(tl.float32) * factor
    scaled = load_tile(dy, rows, features, M, WIDTH).to(tl.float32) * gains[None, :]
    along = tl.sum(scaled * unit, 1, keep_dims=True) / WIDTH
    store_tile(dx, rows, features, M, WIDTH, factor * (scaled - unit * along))
