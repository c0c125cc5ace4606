"""Attention's kernels: RoPE, RoPE with the cache's write, and attention for one token.

Their tensors are [batch, heads, positions, channels]. They start on a multiple of 16 bytes, the
channels are contiguous, and every other stride is a multiple of the number of channels.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safeq.backends.device import DeviceProfile
from safeq.backends.oracle import Samples
from safeq.backends.specs import DEFINITIONS, Definition


class RopeSpec(NamedTuple):
    """Channel i turns with channel i + rotated / 2. Those from `rotated` on stay as they are.

    The tables, cos and sin, are contiguous and [batch or 1, positions, table_width]. They have a
    column for each rotated channel, or for each pair.
    """

    kernel: Literal["rope", "rope_back", "rope_write"]
    profile: DeviceProfile
    channels: int
    rotated: int
    table_width: int
    dtype: torch.dtype
    table_dtype: torch.dtype
    out_dtype: torch.dtype
    by_head: bool = False  # whether the results are contiguous; if not, each token's heads are
    one_token: bool = False  # for each row of the batch
    rows: int = 0

    @property
    def dtypes(self) -> tuple[torch.dtype]:
        return (self.out_dtype,)

    def miniature(self) -> "RopeSpec":
        return self._replace(rows=2)

    def allocate(self, like: Tensor) -> Tensor:
        """A result."""
        _, heads, length, channels = shape = like.shape
        inner = (length * channels, channels) if self.by_head else (channels, heads * channels)
        strides = heads * length * channels, *inner, 1
        return like.new_empty_strided(shape, strides, dtype=self.out_dtype)


class AttendSpec(NamedTuple):
    kernel: Literal["attend"]
    profile: DeviceProfile
    channels: int
    group: int  # query heads for each head of keys and values
    dtype: torch.dtype
    rows: int = 0

    @property
    def dtypes(self) -> tuple[torch.dtype]:
        return (self.dtype,)

    def miniature(self) -> "AttendSpec":
        """Its rows are the cache's positions. With few SMs, each split takes several tiles."""
        return self._replace(rows=200, profile=self.profile._replace(sm_count=3))


def rotated(spec: RopeSpec, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """In the dtype of `x`, and differentiable. Going back, it is the transposed rotation."""
    half = spec.rotated // 2
    first, second, rest = x.split([half, half, spec.channels - spec.rotated], -1)
    cos, sin = cos.unsqueeze(1).to(x.dtype), sin.unsqueeze(1).to(x.dtype)
    down, up = -sin[..., :half], sin[..., -half:]
    if spec.kernel == "rope_back":
        down, up = up, down
    halves = first * cos[..., :half] + second * down, second * cos[..., -half:] + first * up
    return torch.cat([*halves, rest], -1)


# Samples and references


def _heads(samples: Samples, heads: int, length: int, channels: int, dtype: torch.dtype) -> Tensor:
    return samples.floats(2, length, heads, channels, dtype=dtype).transpose(1, 2)


def _sample_rope(spec: RopeSpec, samples: Samples) -> tuple[Tensor, ...]:
    length = 1 if spec.one_token else spec.rows
    q, k, v = (_heads(samples, heads, length, spec.channels, spec.dtype) for heads in (3, 2, 2))
    shape = 1 + spec.rows % 2, length, spec.table_width
    cos, sin = (samples.floats(*shape, dtype=spec.table_dtype) for _ in range(2))
    operands = spec.allocate(q), spec.allocate(k), q, k, cos, sin
    if spec.kernel != "rope_write":
        return operands
    keys, values = (_heads(samples, 2, spec.rows, spec.channels, spec.out_dtype) for _ in range(2))
    return *operands, v, keys, values, samples.integers(1, torch.int64, 1, 2).view(())


def _exact_rope(
    spec: RopeSpec, q_out: Tensor, k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """A kernel fills and returns the two results of `allocate`. It computes in float32."""
    return rotated(spec, q.double(), cos, sin), rotated(spec, k.double(), cos, sin)


def _exact_rope_write(spec: RopeSpec, *operands: Tensor) -> tuple[Tensor, ...]:
    """With `one_token`. It also writes k's result and v to `keys` and `values`, at `position`."""
    *rope, v, keys, values, position = operands
    q, k = _exact_rope(spec, *rope)
    at = position.view(1)
    return q, k, keys.double().index_copy(2, at, k), values.double().index_copy(2, at, v.double())


def _sample_attend(spec: AttendSpec, samples: Samples) -> tuple[Any, ...]:
    q = _heads(samples, 2 * spec.group, 1, spec.channels, spec.dtype)
    keys, values = (_heads(samples, 2, spec.rows, spec.channels, spec.dtype) for _ in range(2))
    mask = samples.floats(2, 1, 1, spec.rows) > -0.5
    mask[0, ..., spec.rows // 3 + 1 :] = mask[1, ..., : spec.rows // 2] = False
    return q, keys, values, mask, 4 * spec.channels**-0.5


def _exact_attend(
    spec: AttendSpec, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """[batch, 1, heads, channels], for a boolean mask of [batch or 1, 1, 1, positions].

    A query that sees no position gives zeros.
    """
    keys, values = (t.double().repeat_interleave(spec.group, 1) for t in (keys, values))
    scores = (scale * q.double() @ keys.mT).masked_fill(~mask, -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ values).transpose(1, 2)


# In plain torch


def _rope(
    spec: RopeSpec, q_out: Tensor, k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    q_out.copy_(rotated(spec, q.float(), cos, sin))
    return q_out, k_out.copy_(rotated(spec, k.float(), cos, sin))


def _rope_write(spec: RopeSpec, *operands: Tensor) -> tuple[Tensor, ...]:
    *rope, v, keys, values, position = operands
    q, k = _rope(spec, *rope)
    at = position.view(1)
    return q, k, keys.index_copy_(2, at, k), values.index_copy_(2, at, v.to(values.dtype))


def _attend(
    spec: AttendSpec, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    grouped = q.reshape(len(q), -1, spec.group, spec.channels)
    out = torch.nn.functional.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
    return out.reshape(len(q), 1, -1, spec.channels).contiguous()


DEFINITIONS["rope"] = DEFINITIONS["rope_back"] = Definition(_sample_rope, _exact_rope, _rope)
DEFINITIONS["rope_write"] = Definition(_sample_rope, _exact_rope_write, _rope_write)
DEFINITIONS["attend"] = Definition(_sample_attend, _exact_attend, _attend)
