"""RoPE, with or without the cache's write, and attention for one token.

Tensors are [batch, heads, positions, D]. Their strides are given in units of D, so that loads are
known to be aligned whatever the strides are.
"""

import triton
import triton.language as tl

_ROPE_SIZES = (
    *("length", "q_heads", "k_heads", "table_b", "q_b", "q_h", "q_s", "k_b", "k_h", "k_s"),
    *("v_b", "v_h", "cache_b", "cache_h", "cache_s"),
)
_ATTEND_SIZES = "length", "k_heads", "splits", "q_b", "q_h", "cache_b", "cache_h", "cache_s"


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    copy: tl.tensor,
    exists: tl.tensor,
    tables: tl.tuple,
    D: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    """The first three point at a column of heads. `copy` may be None."""
    cos_first, cos_second, down, up = tables
    pairs = tl.arange(0, PAIRS)[None, :]
    inside = exists & (pairs < HALF)
    first = tl.load(source + pairs, inside).to(tl.float32)
    second = tl.load(source + HALF + pairs, inside).to(tl.float32)
    new_first = (first * cos_first + second * down).to(target.dtype.element_ty)
    new_second = (second * cos_second + first * up).to(target.dtype.element_ty)
    tl.store(target + pairs, new_first, inside)
    tl.store(target + HALF + pairs, new_second, inside)
    if copy is not None:
        tl.store(copy + pairs, new_first, inside)
        tl.store(copy + HALF + pairs, new_second, inside)
    if D > 2 * HALF:
        others = 2 * HALF + tl.arange(0, REST)[None, :]
        rest = tl.load(source + others, exists & (others < D)).to(target.dtype.element_ty)
        tl.store(target + others, rest, exists & (others < D))
        if copy is not None:
            tl.store(copy + others, rest, exists & (others < D))


@triton.jit(do_not_specialize=_ROPE_SIZES, do_not_specialize_on_alignment=["position"])
def rope_kernel(
    q_out: tl.tensor,
    k_out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    length: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    table_b: tl.tensor,
    q_b: tl.tensor,
    q_h: tl.tensor,
    q_s: tl.tensor,
    k_b: tl.tensor,
    k_h: tl.tensor,
    k_s: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    position: tl.tensor,
    v_b: tl.tensor,
    v_h: tl.tensor,
    cache_b: tl.tensor,
    cache_h: tl.tensor,
    cache_s: tl.tensor,
    D: tl.constexpr,
    HALF: tl.constexpr,
    TABLE: tl.constexpr,
    BACK: tl.constexpr,
    BY_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes some heads of one token. Without a cache, `v` to `position` are None."""
    token = tl.program_id(0).to(tl.int64)
    batch, step = token // length, token % length
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]

    pairs = tl.arange(0, PAIRS)[None, :]
    first = (batch * table_b + step) * TABLE + pairs
    second = first + (TABLE - HALF)
    cos_first = tl.load(cos + first, pairs < HALF).to(tl.float32)
    cos_second = tl.load(cos + second, pairs < HALF).to(tl.float32)
    down = -tl.load(sin + first, pairs < HALF).to(tl.float32)
    up = tl.load(sin + second, pairs < HALF).to(tl.float32)
    tables = (cos_first, cos_second, up, down) if BACK else (cos_first, cos_second, down, up)

    if BY_HEAD:
        q_at = (batch * q_heads + heads) * length + step
        k_at = (batch * k_heads + heads) * length + step
    else:
        q_at = token * q_heads + heads
        k_at = token * k_heads + heads
    q += (batch * q_b + heads * q_h + step * q_s) * D
    k += (batch * k_b + heads * k_h + step * k_s) * D
    _rotate(q, q_out + q_at * D, None, heads < q_heads, tables, D, HALF, PAIRS, REST)
    if keys is None:
        _rotate(k, k_out + k_at * D, None, heads < k_heads, tables, D, HALF, PAIRS, REST)
    else:
        cached = (batch * cache_b + heads * cache_h + tl.load(position) * cache_s) * D
        _rotate(k, k_out + k_at * D, keys + cached, heads < k_heads, tables, D, HALF, PAIRS, REST)
        channels = tl.arange(0, CHANNELS)[None, :]
        inside = (heads < k_heads) & (channels < D)
        value = tl.load(v + (batch * v_b + heads * v_h) * D + channels, inside)
        tl.store(values + cached + channels, value.to(values.dtype.element_ty), inside)


@triton.jit(do_not_specialize=(*_ATTEND_SIZES, "mask_b"), do_not_specialize_on_alignment=["mask"])
def attend_kernel(
    shares: tl.tensor,
    logs: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    k_heads: tl.tensor,
    splits: tl.tensor,
    q_b: tl.tensor,
    q_h: tl.tensor,
    cache_b: tl.tensor,
    cache_h: tl.tensor,
    cache_s: tl.tensor,
    mask_b: tl.tensor,
    D: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One split's attention for the queries of one key head, and the log of its softmax's sum.

    Splits take the tiles in turn, and pass over those that the mask hides. So the work is even, and
    follows the real length.
    """
    unit, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch, head = unit // k_heads, unit % k_heads
    members, channels = tl.arange(0, QUERIES), tl.arange(0, CHANNELS)[None, :]
    wanted = (members < GROUP)[:, None] & (channels < D)
    q += (batch * q_b + (head * GROUP + members[:, None]) * q_h) * D
    queries = tl.load(q + channels, wanted, other=0.0)

    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, CHANNELS), tl.float32)
    for start in range(split * POSITIONS, length, splits * POSITIONS):
        positions = start + tl.arange(0, POSITIONS)
        visible = tl.load(mask + batch * mask_b + positions, positions < length, other=0) != 0
        if tl.max(visible.to(tl.int32)) > 0:
            at = (batch * cache_b + head * cache_h + positions.to(tl.int64)[:, None] * cache_s) * D
            inside = visible[:, None] & (channels < D)
            key = tl.load(keys + at + channels, inside, other=0.0)
            value = tl.load(values + at + channels, inside, other=0.0)
            scores = tl.dot(queries, tl.trans(key)) * scale
            scores = tl.where(visible[None, :], scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            total = total * decay + tl.sum(weights, 1)
            sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])
            peak = higher

    total = tl.maximum(total, 1.0)  # less only if nothing was visible
    rows = (unit * GROUP + members) * splits + split
    tl.store(logs + rows, peak + tl.log(total), members < GROUP)
    tl.store(shares + rows[:, None] * D + channels, sums / total[:, None], wanted)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    out: tl.tensor,
    shares: tl.tensor,
    logs: tl.tensor,
    splits: tl.tensor,
    D: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Weighs one query's shares by their softmax's sums."""
    query = tl.program_id(0).to(tl.int64)
    each, channels = tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
    rows = query * splits + each
    log = tl.load(logs + rows, each < splits, other=float("-inf"))
    peak = tl.max(log)
    weights = tl.exp(log - tl.where(peak == float("-inf"), 0.0, peak))
    inside = (each < splits)[:, None] & (channels < D)[None, :]
    share = tl.load(shares + rows[:, None] * D + channels[None, :], inside, other=0.0)
    result = tl.sum(share * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)
    tl.store(out + query * D + channels, result.to(out.dtype.element_ty), channels < D)
