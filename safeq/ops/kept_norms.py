"""Keeping DoRA's norms on a CPU, where each would cost as much as the products of several tokens.

Version counters miss edits through `.data`, and some optimizers' steps. So a norm is filed under a
hash of the memory that it was computed from, which each call reads again. A GPU cannot tell the
host such a hash without waiting, and keeps nothing.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends import cpu
from safeq.weights import QuantizedWeight

_ADAPTERS = 4  # for each weight; the oldest norm leaves first


@dataclass(slots=True)
class _Shelf:
    packed: bytes = b""  # the hash of the bytes that all of its norms came from
    norms: dict[Hashable, Tensor] = field(default_factory=dict)


_shelves: dict[int, _Shelf] = {}  # by the identity of a weight's scales, for as long as they live


def kept(
    compute: Callable[[QuantizedWeight, Adapter], Tensor], weight: QuantizedWeight,
    adapter: Adapter, settings: Hashable, next_token: bool,
) -> Tensor:  # fmt: skip
    """`compute(weight, adapter)`, which depends on `settings` too. Its tensors are contiguous.

    Reading the packed bytes would take half as long as one token's product, so the call for the
    `next_token` leaves them to the layer's validation.
    """
    data, scales, tables = weight.data, weight.scales, weight.tables
    A, B, magnitude, fingerprint = adapter.A, adapter.B, adapter.magnitude, cpu.fingerprint()
    contents = fingerprint(
        A.data_ptr(), A.nbytes, B.data_ptr(), B.nbytes, scales.data_ptr(), scales.nbytes,
        *((0, 0) if tables is None else (tables.data_ptr(), tables.nbytes)),
        *((0, 0) if magnitude is None else (magnitude.data_ptr(), magnitude.nbytes)),
    )  # fmt: skip
    key = contents, settings, adapter.scaling, data.data_ptr(), magnitude is None or magnitude.dtype
    shelf = _shelves.get(id(scales))
    if shelf is None:
        shelf = _shelves[id(scales)] = _Shelf()
        weakref.finalize(scales, _shelves.pop, id(scales), None)
    found = shelf.norms.get(key)
    if found is not None and next_token:
        return found
    packed = fingerprint(data.data_ptr(), data.nbytes)
    if packed != shelf.packed:
        found, shelf.norms, shelf.packed = None, {}, packed
    if found is None:
        with torch.inference_mode(False), torch.no_grad():  # a later call may save it for autograd
            found = compute(weight, adapter)
        shelf.norms = dict([*shelf.norms.items(), (key, found)][-_ADAPTERS:])
    return found
