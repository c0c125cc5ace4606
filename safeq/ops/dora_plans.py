"""DoRA's plans: its gains, and the whole call for the next token.

A CPU keeps the gains, since each would cost it as much as the products of several tokens. Version
counters miss edits through `.data`, and some optimizers' steps. So gains are filed under a hash of
the memory that they were computed from, which each call reads again. A GPU cannot tell the host
such a hash without waiting, and keeps nothing.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.dispatch import Kernel
from safeq.backends.interface import Norms, Scale
from safeq.groups import Groups
from safeq.ops.checks import require_magnitude
from safeq.ops.plans import Plan
from safeq.weights import QuantizedWeight

_ADAPTERS = 4  # whose gains are kept for each weight; the oldest leave first


# By the identity of a weight's scales, for as long as they live.
_shelves: dict[int, dict[Hashable, Tensor]] = {}


@dataclass(frozen=True, slots=True)
class Gains:
    norms: Kernel[Norms]
    fingerprint: Callable[..., bytes] | None  # on a CPU
    identity: int  # equal for plans that compute the same bits

    def of(self, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        """The gains, or without a magnitude the norms, for operands that are ready for kernels."""
        fingerprint = self.fingerprint
        if fingerprint is None:
            return self._compute(weight, adapter)
        data, scales, tables = weight.data, weight.scales, weight.tables
        A, B, magnitude = adapter.A, adapter.B, adapter.magnitude
        contents = fingerprint(
            A.data_ptr(), A.nbytes, B.data_ptr(), B.nbytes, scales.data_ptr(), scales.nbytes,
            *((0, 0) if tables is None else (tables.data_ptr(), tables.nbytes)),
            *((0, 0) if magnitude is None else (magnitude.data_ptr(), magnitude.nbytes)),
            data.data_ptr(), data.nbytes,  # last, so that the product finds them in the cache
        )  # fmt: skip
        dtype = None if magnitude is None else magnitude.dtype
        key = contents, self.identity, adapter.scaling, dtype
        if (shelf := _shelves.get(id(scales))) is None:
            shelf = {}
            weakref.finalize(scales, _shelves.pop, id(scales), None)
        if (found := shelf.get(key)) is None:
            with torch.inference_mode(False):  # a later call may save them for its backward pass
                found = self._compute(weight, adapter)
            _shelves[id(scales)] = dict([*shelf.items(), (key, found)][-_ADAPTERS:])
        return found

    def _compute(self, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        norms = self.norms.launch(weight, adapter)
        return norms if adapter.magnitude is None else adapter.magnitude.detach() / norms


@dataclass(frozen=True, slots=True)
class Scaled:
    """DoRA for the next token: a product in float32, times the gains, plus the bias."""

    gains: Gains
    in_float32: Plan
    scale: Kernel[Scale]

    def run(
        self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        assert adapter is not None
        require_magnitude(adapter, weight.format.out_features, out.device)
        gains, z = self.gains.of(weight, adapter), torch.empty_like(out, dtype=torch.float32)
        self.in_float32.run(z, x, weight, None, adapter, None, None)
        self.scale.launch(out, z, gains, bias)

    def describe(self) -> str:
        return self.in_float32.describe()
