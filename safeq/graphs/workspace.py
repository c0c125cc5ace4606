"""The static buffers and the memory pool that all blocks on one device share."""

import contextlib
import math
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from safeq.backends import memory
from safeq.graphs.arguments import Extra, load_padded
from safeq.graphs.auto import AMPLE, BYTES_A_LOGIT
from safeq.graphs.capture import NotReplayable, recorder_for
from safeq.private.torch import edit_count

_ALIGNMENT = 512  # bytes, as torch's allocator has it
_ROUNDING = 2**20  # torch's allocator may hand out this much more than was asked


class Workspace:
    """Each role has one storage, which every block and every shape views."""

    def __init__(self, device: torch.device) -> None:
        self.recorder = recorder_for(device)
        self.lock = threading.RLock()
        self._device = device
        self._storage_bytes = 0
        self._storage: dict[Hashable, Tensor] = {}
        self._views: weakref.WeakValueDictionary[Hashable, Tensor]
        self._views = weakref.WeakValueDictionary()
        self._loaded: dict[Hashable, tuple[Tensor, weakref.ref[Tensor], int]] = {}

    def buffer(self, role: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        key = role, tuple(shape), dtype
        if (view := self._views.get(key)) is None:
            size = math.prod(shape) * dtype.itemsize
            storage = self._storage.get(role)
            if storage is None or len(storage) < size:
                # Graphs keep an outgrown storage alive, so grow geometrically.
                capacity = max(size, 0 if storage is None else 2 * len(storage))
                storage = torch.zeros(capacity, dtype=torch.uint8, device=self._device)
                self._storage[role] = storage
                self._storage_bytes += capacity
            view = self._views[key] = storage[:size].view(dtype).view(shape).data
        return view

    def load(self, static: Tensor, extra: Extra) -> None:
        """Masks and positions are the same for every block, and are copied once in a pass."""
        tensor, last = extra.tensor, self._loaded.get(extra.role)
        version = edit_count(tensor)
        if not (last and last[0] is static and last[1]() is tensor and last[2] == version):
            load_padded(static, tensor, extra.dims)
            self._loaded[extra.role] = static, weakref.ref(tensor), version

    @property
    def nbytes(self) -> int:
        """At most: an outgrown storage goes with its last graph."""
        return self._storage_bytes + self.recorder.pool_bytes

    def begin_pass(self) -> None:
        self._loaded.clear()


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.edits = tensor.detach(), edit_count(tensor)


class ActivationBuffer:
    """A block's saved activations, gathered in one static buffer.

    The forward graph ends by copying them there, and the backward graph reads them from there. In
    between, the caller holds a copy of the buffer, as it would hold the activations of an eager
    call. So blocks, shapes and passes share the buffer and the pool, and may come in any order.
    `residents` are the weights and the static inputs, which stay where they are.
    """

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
            self.buffer = self._workspace.buffer("activations", (size,), torch.uint8)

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


class Overhead:
    """What one pass without checkpointing holds on one device, beyond what an eager pass would.

    That is static buffers, a pool, and activations at the padded length. Where memory is scarce,
    enough blocks make up for it by recomputing their activations.
    """

    def __init__(self, blocks: int = 0, vocabulary: int = 0) -> None:
        self._blocks, self._vocabulary = blocks, vocabulary
        self._bytes: float | None = None

    def lets_keep(self, x: Tensor, padded: int, activations: int, shared: float) -> bool:
        """Whether this block may hold its activations. `shared` is the buffers' and pool's size."""
        batch, length, _ = x.shape
        if self._bytes is None:
            need = self._blocks * activations + BYTES_A_LOGIT * self._vocabulary * batch * length
            self._bytes = shared if memory.free_bytes(x.device) < AMPLE * need else -math.inf
        self._bytes += x.nbytes - activations * length / padded
        keeps = self._bytes + activations + _ROUNDING <= 0
        self._bytes += keeps * (activations + _ROUNDING)
        return keeps
