"""A block's activations, gathered in one static buffer, so that nothing need be recomputed.

The forward graph ends by copying them there, and the backward graph reads them from there. In
between, the caller holds a copy of the buffer, as it would hold the activations of an eager call.
So blocks, shapes and passes share the buffer and the pool, and may come in any order.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from safeq.graphs.ledger import NotReplayable
from safeq.graphs.workspace import Workspace
from safeq.private.torch import edit_count

_ALIGNMENT = 512  # bytes, as torch's allocator has it


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.edits = tensor.detach(), edit_count(tensor)


class Tape:
    """`residents` are the weights and the static inputs, which stay where they are."""

    buffer: Tensor

    def __init__(self, workspace: Workspace, residents: Iterable[Tensor]) -> None:
        self._workspace = workspace
        # Held, so that a backward pass finds them even if the model has let go of them.
        self._residents = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in residents}

    @contextlib.contextmanager
    def recording(self, first: bool) -> Iterator[None]:
        """The first run is the eager reference: it only shows how large the buffer must be."""
        references: list[weakref.ref[_Saved]] = []

        def pack(tensor: Tensor) -> _Saved:
            references.append(weakref.ref(saved := _Saved(tensor)))
            return saved

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor):
            yield
        storages: dict[tuple[int, torch.dtype], list[_Saved]] = {}
        for saved in filter(None, (reference() for reference in references)):
            if edit_count(saved.tensor) != saved.edits:
                raise NotReplayable("the block overwrites a tensor that its gradients need")
            address = saved.tensor.untyped_storage().data_ptr()
            if saved.tensor.numel() and address not in self._residents:
                storages.setdefault((address, saved.tensor.dtype), []).append(saved)
        if not first:
            self._gather(storages.values())
        elif not hasattr(self, "buffer"):
            # Those on the host count too: under a capture, attention's seeds move to the device.
            size = sum(_padded_size(views[0].tensor) for views in storages.values())
            self.buffer = self._workspace.buffer("tape", (size,), torch.uint8)

    def _gather(self, storages: Iterable[list[_Saved]]) -> None:
        start = 0
        for views in storages:
            some = views[0].tensor
            if some.device != self.buffer.device:
                continue
            count = some.untyped_storage().nbytes() // some.itemsize
            place = self.buffer.narrow(0, start, count * some.itemsize).view(some.dtype)
            place.copy_(some.as_strided((count,), (1,), 0))
            for saved in views:
                view = saved.tensor
                offset = int(place.storage_offset() + view.storage_offset())
                saved.tensor = place.as_strided(view.shape, view.stride(), offset)
            start += _padded_size(some)


def _padded_size(tensor: Tensor) -> int:
    return -(-tensor.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
