"""Writing a model's safetensors files a few rows at a time, from several threads.

The library's writer needs all of a file's tensors in memory at once.
"""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

SHARD_BYTES = 5 * 10**9
# A header is written last, into room left for it. The format pads it with spaces.
_HEADER_ROOM = 1 << 17
_ENTRY_ROOM = 128  # for all of an entry but its key
_ALIGNMENT = 8  # readers view a tensor's bytes in place, as its dtype
_CACHED_BYTES = 32 << 20


class Place(NamedTuple):
    """Room in a file for some tensors, one after the other."""

    path: Path
    start: int
    stop: int

    def fill(self, parts: Iterable[Tensor]) -> None:
        """`parts` are the tensors' values, in order and in their dtypes."""
        at = self.start
        with self.path.open("r+b") as file:
            file.seek(at)
            for part in parts:
                before = at
                at += file.write(part.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
                if before // _CACHED_BYTES < at // _CACHED_BYTES and hasattr(os, "posix_fadvise"):
                    # The system then writes behind us, and reuses those pages instead of new ones.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert at == self.stop, "The parts do not fill their place."


class Shards:
    """The weights of the model in `folder`. Call `finish` when every place is filled."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards: list[_Shard] = []

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Put tensors in one file, as a quantized weight and its scales should be."""
        shard = self._with_room(tensors)
        odd = {key: tensor.clone() for key, tensor in tensors.items() if _is_odd(tensor)}
        even = {key: tensor for key, tensor in tensors.items() if key not in odd}
        shard.place(even).fill(even.values())
        shard.odd |= odd

    def reserve(self, outline: Mapping[str, Tensor]) -> Place | None:
        """Room for values that are yet to be computed. With None, `add` them when they are."""
        if any(map(_is_odd, outline.values())):
            return None
        return self._with_room(outline).place(outline)

    def finish(self) -> None:
        count = len(self.shards)
        places: dict[str, str] = {}
        for number, shard in enumerate(self.shards, 1):
            name = f"model-{number:05}-of-{count:05}.safetensors"
            shard.finish()
            shard.path.rename(self.folder / (name if count > 1 else SAFE_WEIGHTS_NAME))
            places |= dict.fromkeys(shard.header, name)
        if count > 1:
            size = sum(shard.size for shard in self.shards)
            index = {"metadata": {"total_size": size}, "weight_map": places}
            (self.folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")

    def _with_room(self, outline: Mapping[str, Tensor]) -> "_Shard":
        room = sum(len(json.dumps(key)) + _ENTRY_ROOM for key in outline)
        size = sum(tensor.nbytes for tensor in outline.values())
        last = self.shards[-1] if self.shards else None
        if last is None or room > last.spare or last.size + size > SHARD_BYTES:
            if last:
                last.write_odd()
            last = _Shard(self.folder / f"{len(self.shards)}.partial", room)
            self.shards.append(last)
        last.spare -= room
        return last


class _Shard:
    def __init__(self, path: Path, room: int) -> None:
        self.path, self.size = path, 0
        self.start = ((room + _ENTRY_ROOM) // _HEADER_ROOM + 1) * _HEADER_ROOM
        self.spare = self.start - _ENTRY_ROOM
        self.header: dict[str, Any] = {}
        self.odd: dict[str, Tensor] = {}  # these would misalign others, so they come last
        path.touch()

    def place(self, outline: Mapping[str, Tensor]) -> Place:
        first = self.size
        for key, tensor in outline.items():
            span, dtype = [self.size, self.size + tensor.nbytes], _dtype_name(tensor.dtype)
            self.header[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
            self.size += tensor.nbytes
        return Place(self.path, self.start + first, self.start + self.size)

    def write_odd(self) -> None:
        odd = dict(sorted(self.odd.items(), key=lambda item: -item[1].itemsize))
        self.place(odd).fill(odd.values())
        self.odd.clear()

    def finish(self) -> None:
        self.write_odd()
        header = json.dumps({"__metadata__": {"format": "pt"}} | self.header).encode()
        with self.path.open("r+b") as file:
            file.write((self.start - 8).to_bytes(8, "little") + header.ljust(self.start - 8))


def _is_odd(tensor: Tensor) -> bool:
    return tensor.nbytes % _ALIGNMENT != 0


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    """As the library spells it."""
    return json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]
