"""Packed 4-bit bytes: the standard codebooks, and what the bytes reveal about their own format."""

import struct

import torch

from safeq.weights.fields import spread
from safeq.weights.format import Kind

BLOCKSIZES = tuple(32 << power for power in range(8))

_NF4_BITS = (
    "bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000"
    "3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000"
)
_FP4_MAGNITUDES = (1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_VALUES: dict[Kind, tuple[float, ...]] = {
    "nf4": struct.unpack(">16f", bytes.fromhex(_NF4_BITS)),
    "fp4": (0, *_FP4_MAGNITUDES, 0, *(-value for value in _FP4_MAGNITUDES)),
}
CODEBOOKS: dict[Kind, torch.Tensor] = {
    kind: torch.tensor(values, dtype=torch.float32, device="cpu")
    for kind, values in _VALUES.items()
}

_BYTES_EXAMINED = 1 << 15


def codebook_kind(code: torch.Tensor) -> Kind:
    """Which codebook 16 floats on the CPU are, even after a cast to 16 bits."""
    for kind, exact in CODEBOOKS.items():
        if torch.equal(code, exact) or torch.allclose(code, exact, rtol=2**-8, atol=0):
            return kind
    return "custom"


def likely_kind(data: torch.Tensor) -> Kind | None:
    """NF4 or FP4, if the bytes tell: weights come in both signs, which the two encode apart."""
    nibbles = _leading_nibbles(data)
    counts = torch.bincount(nibbles, minlength=16)
    as_nf4 = int((counts - counts.flip(0)).abs().sum())
    as_fp4 = int((counts - counts.roll(8)).abs().sum())
    if len(nibbles) < 1024 or 2 * min(as_nf4, as_fp4) >= max(as_nf4, as_fp4):
        return None
    return "nf4" if as_nf4 < as_fp4 else "fp4"


def likely_blocksize(data: torch.Tensor, code: torch.Tensor) -> int | None:
    """The smallest blocksize at which every block holds the ±1 that its largest weight became."""
    magnitudes = code.abs()[_leading_nibbles(data)]
    for size in BLOCKSIZES:
        blocks = len(magnitudes) // size
        if blocks < 16:
            break
        peaks = magnitudes[: blocks * size].view(blocks, size).amax(1)
        if ((peaks == 1) | (peaks == 0)).all():
            return size
    return None


def was_cast(packed: torch.Tensor) -> bool | None:
    """Whether bytes typed as floats have passed through another float dtype. None: too few to say.

    Packed bytes are arbitrary bit patterns, and most of those do not survive a cast. Values that
    all survive one have been through it already.
    """
    words = spread(packed.reshape(-1), 512).cpu().float()
    words = words[words.isfinite()].unique()
    if len(words) < 40:
        return None
    others = {torch.float16, torch.bfloat16} - {packed.dtype}
    return any((words.to(dtype).float() == words).float().mean() > 0.97 for dtype in others)


def undo_cpu_repacking(data: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Standard bytes from the AVX512 order, in which a byte pairs rows r and r + 16."""
    tiles = data.view(rows // 32, columns // 2, 1, 16, 2)
    nibbles = torch.cat([tiles & 15, tiles >> 4], dim=2)
    return (nibbles[..., 0] << 4 | nibbles[..., 1]).permute(0, 2, 3, 1).reshape(-1)


def _leading_nibbles(data: torch.Tensor) -> torch.Tensor:
    leading = data[:_BYTES_EXAMINED].cpu().long()
    return torch.stack([leading >> 4, leading & 15], dim=1).flatten()
