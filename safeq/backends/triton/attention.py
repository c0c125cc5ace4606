"""The grid, scratch memory and arguments of attention's Triton kernels.

None of their tiles was measured on a GPU.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from triton import next_power_of_2

from safeq.backends.specs import Launcher, ceil_div
from safeq.backends.specs.attention import AttendSpec, RopeSpec
from safeq.backends.triton.compiled import Compiled, floats
from safeq.backends.triton.tuning import MOST_SPLITS, splits_to_fill
from safeq.triton_kernels.attention import attend_kernel, merge_splits_kernel, rope_kernel

_HEADS = 8  # that one program rotates
_RESIDENT = 3  # programs of `attend_kernel` that an SM's registers hold
_NO_CACHE = None, None, None, None, 0, 0, 0, 0, 0


def _strides(t: Tensor, channels: int) -> tuple[int, int, int]:
    batch, head, position, _ = t.stride()
    return batch // channels, head // channels, position // channels


def rope(spec: RopeSpec, variant: Any) -> Launcher:
    channels, half = spec.channels, spec.rotated // 2
    tiles = map(next_power_of_2, (half, max(channels - spec.rotated, 1), channels))
    constants = channels, half, spec.table_width, spec.kernel == "rope_back", spec.by_head, _HEADS
    kernel = Compiled(rope_kernel, spec.profile.device, *constants, *tiles, warps=2)

    def launch(
        q_out: Tensor, k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *write: Tensor
    ) -> tuple[Tensor, ...]:
        (batch, q_heads, length, _), k_heads = q.shape, k.shape[1]
        cache: tuple[Any, ...] = _NO_CACHE
        if write:
            cache = *write, *_strides(write[0], channels)[:2], *_strides(write[1], channels)
        kernel(
            (batch * length, ceil_div(max(q_heads, k_heads), _HEADS), 1),
            q_out, k_out, q, k, cos, sin, length, q_heads, k_heads,
            length if cos.shape[0] > 1 else 0, *_strides(q, channels), *_strides(k, channels),
            *cache,
        )  # fmt: skip
        return q_out, k_out, *write[1:3]

    return launch


def attend(spec: AttendSpec, variant: Any) -> Launcher:
    device, channels = spec.profile.device, spec.channels
    queries, padded = (max(next_power_of_2(size), 16) for size in (spec.group, channels))
    positions = 64 if padded <= 128 else 32
    constants = channels, spec.group, queries, positions, padded
    in_splits = Compiled(attend_kernel, device, *constants, warps=4)
    merge = Compiled(merge_splits_kernel, device, channels, MOST_SPLITS, padded, warps=4)

    def launch(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        (batch, k_heads, length, _), heads = keys.shape, q.shape[1]
        most = min(ceil_div(length, positions), MOST_SPLITS)
        splits = splits_to_fill(spec, batch * k_heads, most, _RESIDENT)
        rows = batch * heads * splits
        shares, logs = floats(device, rows, channels), floats(device, rows)
        in_splits(
            (batch * k_heads, splits, 1),
            shares, logs, q, keys, values, mask, scale, length, k_heads, splits,
            *_strides(q, channels)[:2], *_strides(keys, channels),
            mask.stride(0) if len(mask) > 1 else 0,
        )  # fmt: skip
        out = q.new_empty(batch, 1, heads, channels)
        merge((batch * heads, 1, 1), out, shares, logs, splits)
        return out

    return launch


LAUNCHERS: dict[str, Callable[[Any, Any], Launcher]] = {
    "rope": rope,
    "rope_back": rope,
    "rope_write": rope,
    "attend": attend,
}
