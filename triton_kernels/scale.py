"""DoRA's scale for each output, and its gradients. z, `out` and dY are [M, width]."""

import triton
import triton.language as tl

from safeq.triton_kernels.tiles import load_tile, store_tile


@triton.jit(do_not_specialize=["M"])
def scale_kernel(
    out: tl.tensor,
    z: tl.tensor,
    dora_scale: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """out = z * dora_scale + bias, rounded once."""
    across = tl.cdiv(width, FEATURES)
    tokens = tl.program_id(0) // across * TOKENS + tl.arange(0, TOKENS)
    features = tl.program_id(0) % across * FEATURES + tl.arange(0, FEATURES)
    values = load_tile(z, tokens, features, M, width).to(tl.float32)
    values *= tl.load(dora_scale + features, features < width, other=0)[None, :]
    if bias is not None:
        values += tl.load(bias + features, features < width, other=0).to(tl.float32)[None, :]
    store_tile(out, tokens, features, M, width, values)


@triton.jit(do_not_specialize=["M", "splits"])
def scale_back_kernel(
    dy: tl.tensor,
    z: tl.tensor,
    dora_scale: tl.tensor,
    dz: tl.tensor,
    shares: tl.tensor,
    M: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """dz = dy * dora_scale, and from the same read, shares[split] = a share of dy * z's sums."""
    features = tl.program_id(0) * FEATURES + tl.arange(0, FEATURES)
    split = tl.program_id(1)
    factors = tl.load(dora_scale + features, features < width, other=0)[None, :]
    sums = tl.zeros((TOKENS, FEATURES), tl.float32)
    for step in range(split, tl.cdiv(M, TOKENS), splits):
        tokens = step * TOKENS + tl.arange(0, TOKENS)
        gradient = load_tile(dy, tokens, features, M, width).to(tl.float32)
        sums = tl.fma(gradient, load_tile(z, tokens, features, M, width).to(tl.float32), sums)
        store_tile(dz, tokens, features, M, width, gradient * factors)
    tl.store(shares + split * width + features, tl.sum(sums, 0), features < width)
