"""Writing a model's safetensors files a few rows at a time.

The library's writer needs all of a file's tensors in memory at once.
"""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

SHARD_BYTES = 5 * 10**9
# A header is written last, into room left for it. The format pads it with spaces.
_HEADER_ROOM = 1 << 17
_ENTRY_ROOM = 128  # for all of an entry but its key
_CACHED_BYTES = 32 << 20
_ALIGNMENT = 8  # readers view a tensor's bytes in place, as its dtype


class Shards:
    """The weights of the model in `folder`. They are complete after `finish`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards: list[_Shard] = []

    def __enter__(self) -> "Shards":
        return self

    def __exit__(self, *error: object) -> None:
        for shard in self.shards[-1:]:
            shard.file.close()

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Put tensors in one file, as a quantized weight and its scales should be."""
        shard = self._with_room(tensors)
        odd = {key: t.clone() for key, t in tensors.items() if t.nbytes % _ALIGNMENT}
        even = {key: t for key, t in tensors.items() if key not in odd}
        shard.append(even, even.values())
        shard.odd |= odd

    def stream(self, outline: Mapping[str, Tensor], parts: Iterable[Tensor]) -> None:
        """The same for tensors of one dtype, whose values `parts` give in order."""
        if not any(tensor.nbytes % _ALIGNMENT for tensor in outline.values()):
            self._with_room(outline).append(outline, parts)
            return
        whole = torch.cat([part.flatten() for part in parts])
        pieces = zip(outline, whole.split([t.numel() for t in outline.values()]), strict=True)
        self.add({key: piece.view(outline[key].shape) for key, piece in pieces})

    def _with_room(self, outline: Mapping[str, Tensor]) -> "_Shard":
        room = sum(len(json.dumps(key)) + _ENTRY_ROOM for key in outline)
        size = sum(tensor.nbytes for tensor in outline.values())
        last = self.shards[-1] if self.shards else None
        if last is None or room > last.spare or last.size + size > SHARD_BYTES:
            if last:
                last.finish()
            last = _Shard(self.folder / f"{len(self.shards)}.partial", room)
            self.shards.append(last)
        last.spare -= room
        return last

    def finish(self) -> None:
        self.shards[-1].finish()
        count = len(self.shards)
        places: dict[str, str] = {}
        for number, shard in enumerate(self.shards, 1):
            name = f"model-{number:05}-of-{count:05}.safetensors"
            shard.path.rename(self.folder / (name if count > 1 else SAFE_WEIGHTS_NAME))
            places |= dict.fromkeys(shard.header, name)
        if count > 1:
            size = sum(shard.size for shard in self.shards)
            index = {"metadata": {"total_size": size}, "weight_map": places}
            (self.folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")


class _Shard:
    def __init__(self, path: Path, room: int) -> None:
        self.path, self.size, self.cached = path, 0, 0
        self.start = ((room + _ENTRY_ROOM) // _HEADER_ROOM + 1) * _HEADER_ROOM
        self.spare = self.start - _ENTRY_ROOM
        self.header: dict[str, Any] = {}
        self.odd: dict[str, Tensor] = {}  # these would misalign others, so they come last
        self.file = path.open("wb")
        self.file.seek(self.start)

    def finish(self) -> None:
        odd = dict(sorted(self.odd.items(), key=lambda item: -item[1].itemsize))
        self.append(odd, odd.values())
        self.odd.clear()
        header = json.dumps({"__metadata__": {"format": "pt"}} | self.header).encode()
        self.file.seek(0)
        self.file.write((self.start - 8).to_bytes(8, "little") + header.ljust(self.start - 8))
        self.file.close()

    def append(self, outline: Mapping[str, Tensor], parts: Iterable[Tensor]) -> None:
        for key, tensor in outline.items():
            span = [self.size, self.size + tensor.nbytes]
            self.header[key] = {
                "dtype": _dtype_name(tensor.dtype),
                "shape": tensor.shape,
                "data_offsets": span,
            }
            self.size += tensor.nbytes
        for part in parts:
            self.cached += self.file.write(_bytes_of(part).numpy().data)
            if self.cached > _CACHED_BYTES and hasattr(os, "posix_fadvise"):
                # The system then writes behind us, and reuses those pages instead of new ones.
                os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self.cached = 0
        assert self.file.tell() == self.start + self.size, "The parts do not fill the outline."


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    """As the library spells it."""
    return json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]
