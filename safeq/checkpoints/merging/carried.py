"""What a merge takes over from its base unchanged: other files, and tensors beside the model's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safeq import ops
from safeq.checkpoints import copying, dry_run
from safeq.checkpoints.contents import Contents
from safeq.checkpoints.files import OTHER_FORMATS, TRAINING_RUN, Files, is_index
from safeq.checkpoints.merging.base import Base
from safeq.checkpoints.tensors import Tensors, is_pickled
from safeq.errors import CheckpointError
from safeq.loading.routes import Routes
from safeq.report import Finding
from safeq.weights import QuantizedWeight

# The names under which transformers and peft look for weights, with variants, shards and indexes.
_LOADED = re.compile(r"(pytorch_|adapter_)?model([.-].*)?\.(safetensors|bin|index\..*json)")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")


class CarriedFiles:
    """`paths` are the entries of the base's folder that the result keeps, parents first."""

    def __init__(self, base: Contents, adapter: Path, target: Path) -> None:
        self.base, self.folder = base, base.files.folder
        own = {base.files.entry, *base.files.shards, self.folder / "config.json"}
        paths = [path for path in copying.walk(self.folder, target) if path not in own]
        stale = {path for path in paths if self._is_named_as_stale(path)}
        stale |= {path for path in paths if path.resolve() == adapter.resolve()}
        others = [path for path in paths if stale.isdisjoint((path, *path.parents))]
        for group in _weight_sets(others):
            if self._holds_the_model(group):  # and the folder around a copy is of no use alone
                stale |= {path if path.parent == self.folder else path.parent for path in group}
        self.paths = [path for path in paths if stale.isdisjoint((path, *path.parents))]
        self.left_out = sorted(path for path in stale if stale.isdisjoint(path.parents))

    def findings(self) -> Iterator[Finding]:
        message = "It is left out, since it belongs to the weights as they were before the merge."
        for path in self.left_out:
            name = path.relative_to(self.folder).as_posix()
            yield Finding("left-out", name, message, "Export it again from DST.", "warning")

    def _is_named_as_stale(self, path: Path) -> bool:
        name = path.relative_to(self.folder).as_posix() + "/" * path.is_dir()
        patterns = *OTHER_FORMATS, *TRAINING_RUN, "adapter_config.json"
        return bool(_LOADED.fullmatch(name)) or any(fnmatchcase(name, p) for p in patterns)

    def _holds_the_model(self, group: list[Path]) -> bool:
        """Under the same keys in any format, or under any keys in the same shapes."""
        shards, ours = [path for path in group if not is_index(path)], self.base.dense_outline()
        try:
            tensors = Tensors(Files(shards[0], shards))
            shapes = Counter(value.shape for value in tensors.values())
        except (CheckpointError, AttributeError):  # more than a state dict, so judge by its size
            return 8 * _size(shards) > _size(self.base.files.shards)
        matrices = Counter(tensor.shape for tensor in ours.values() if tensor.dim() > 1)
        same_keys = len(ours.keys() & tensors.keys()) > 0.9 * len(ours)
        return same_keys or 2 * (matrices & shapes).total() > matrices.total()


class CarriedTensors:
    """The saved tensors that transformers never loads, such as a draft head for vLLM.

    Those that the base's own class does load, but the adapter's does not, are `replaced`.
    """

    def __init__(self, base: Base, original: Any) -> None:
        self.base, self.replaced = base, []
        names = list(original.architectures or ()) if base.unused else []
        for cls in dry_run.model_classes(original, names)[:1]:
            routes = Routes(dry_run.load(cls, original, {})[0])
            self.replaced = [key for key in base.unused if routes.of(key)]
        self.keys = sorted({*base.unused} - {*self.replaced})

    def read(self, quantized: bool, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
        """Each keeps its bits, except that a dense result has no quantized weight."""
        contents = self.base.contents
        for key in self.keys:
            if (prefix := self.base.prefixes.get(key)) is None:
                yield {key: contents.tensors[key]}
            elif quantized:
                yield contents.repaired(prefix)
            else:
                weight = QuantizedWeight.of(contents.read(prefix).weight)
                yield {key: ops.decode(weight, dtype).view(contents.shape_of(prefix))}

    def layers(self, packed: bool) -> list[str]:
        """The names of the quantized or the dense linear layers among them, for the skip list."""
        outline = self.base.contents.dense_outline()
        weights = [key for key in self.keys if key.endswith(".weight") and outline[key].dim() == 2]
        return [k.removesuffix(".weight") for k in weights if (k in self.base.prefixes) == packed]

    def findings(self) -> Iterator[Finding]:
        cls = type(self.base.model).__name__
        message = f"The adapter's model, a {cls}, has no place for it, so it is left out."
        for key in self.replaced:
            yield Finding("unused-tensor", key, message, "None, unless it is needed.", "warning")


def _weight_sets(paths: list[Path]) -> list[list[Path]]:
    """The files that torch may read, with the shards of one model and their index together."""
    sets = defaultdict(list)
    for path in paths:
        if path.is_file() and (is_pickled(path) or path.suffix == ".safetensors"):
            sets[path.with_name(_SHARD_NUMBER.sub("", path.name))].append(path)
    indexes = {name: name.with_name(f"{name.name}.index.json") for name in sets}
    return [shards + [indexes[name]] * indexes[name].exists() for name, shards in sets.items()]


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)
