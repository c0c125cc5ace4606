"""What each kernel takes and computes, and what a backend offers. `oracle.py` spells them out.

Every tensor is contiguous and starts on a multiple of 16 bytes; activations may have any number of
leading axes. `xa` is float32 [rows, rank]: scaling * x A^T, or going back, scaling * dY B.

With `groups`, the weight is a stack of experts, one below the other, and A, B and the bias have the
expert as a first axis. A forward `Multiply` takes such a B with any strides.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.profile import DeviceProfile
from safeq.groups import Groups
from safeq.weights import QuantizedWeight


class Dequantize(Protocol):
    def __call__(self, weight: QuantizedWeight) -> Tensor:
        """W, computed in float32 as bitsandbytes does and rounded once."""


class Fold(Protocol):
    def __call__(self, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        """W + scaling B A, rounded once."""


class Multiply(Protocol):
    def __call__(
        self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        """out = x W^T + xa B^T + bias, or transposed, x W + xa A + bias.

        As "multiply_int8", it rounds x and W as `rotation.py` says, and must be given `xa`.
        """


class Project(Protocol):
    def __call__(self, t: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
        """scaling * mask(t) A^T, or scaling * t B."""


class Outer(Protocol):
    def __call__(
        self, t: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
    ) -> tuple[Tensor, Tensor | None]:
        """The factor's gradient, mask(t)^T xa, and if the spec projects, `Project`'s result too."""


class Expand(Protocol):
    def __call__(self, out: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None) -> None:
        """out = mask(xa A) or xa B^T, plus what it held if the spec accumulates."""


class Move(Protocol):
    def __call__(self, out: Tensor, t: Tensor, groups: Groups, first: int, stop: int) -> None:
        """For the sorted rows of the experts from `first` up to `stop`.

        "gather" copies them from t to the top of `out`. "scatter" adds them from the top of t to
        their places in `out`.
        """


class Combine(Protocol):
    def __call__(self, y: Tensor, weights: Tensor) -> Tensor:
        """Each token's rows of y times its weights [tokens, choices], summed in float32.

        The spec's other dtype is that of the weights.
        """


class Norms(Protocol):
    def __call__(self, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        """The float32 norm of each row of W + scaling B A, with W rounded to `math.decoded`."""


class Scale(Protocol):
    def __call__(self, out: Tensor, z: Tensor, gains: Tensor, bias: Tensor | None) -> None:
        """out = z * gains + bias, for a float32 gain in each column, rounded once."""


class ScaleBack(Protocol):
    def __call__(self, dy: Tensor, z: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `Scale`'s z, in its dtype, and of its gains."""


class Mix(Protocol):
    def __call__(
        self, out: Tensor, x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int]
    ) -> None:
        """Adds to out[i] the term of `adapters[owners[i]]` for x[i], or nothing at -1.

        The spec has the dtype of `out`, and the narrowest that the products may be in.
        """


Launcher = (
    Dequantize | Fold | Multiply | Project | Outer | Expand | Move | Combine
    | Norms | Scale | ScaleBack | Mix
)  # fmt: skip


class Backend(Protocol):
    KERNELS: tuple[str, ...]

    def unavailable(self, profile: DeviceProfile, forced: bool) -> str | None:
        """Why nothing of this backend runs on the device."""

    def choose(self, spec: Any) -> Hashable | str:
        """The variant (tile sizes and the like) that suits the spec, or why there is none."""

    def code_of(self, variant: Any) -> Hashable:
        """Equal for variants that run the same compiled code, which is then tested only once."""

    def bind(self, spec: Any, variant: Any) -> Launcher:
        """A launcher for the spec. A variant is right for any number of rows and features."""
