"""A base checkpoint's weights under its model's names, read from disk one at a time."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key
from transformers.pytorch_utils import Conv1D

from safeq.checkpoints.contents import Contents, non_finite
from safeq.experts.interface import Shape, builds_stacks
from safeq.loading import dry_run
from safeq.loading.keys import KeyMap, only_lines_up, rearranged
from safeq.merging.offline.refusal import refuse_errors
from safeq.weights import QuantizedWeight
from safeq.weights.bnb.stacks import join

_VALUES_AT_ONCE = 1 << 24


@dataclass
class Matrices(Sequence[Tensor]):
    """A stack of floats that is saved by expert. Each matrix is read when it is asked for."""

    keys: list[tuple[str, ...]]  # of each expert's parts
    read: Callable[[str, torch.dtype], Tensor]
    dtype: torch.dtype

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, expert: Any) -> Any:
        return torch.cat([self.read(key, self.dtype) for key in self.keys[expert]])


Stored = QuantizedWeight | Tensor | Matrices


@dataclass(eq=False)
class Source:
    """The saved tensors from which transformers builds one parameter, or several."""

    names: list[str]
    converter: Any
    keys: dict[str, list[str]] = field(default_factory=dict)  # by the pattern that they match

    def by_expert(self) -> list[tuple[str, ...]]:
        patterns = self.converter.source_patterns if self.converter else self.keys
        return list(zip(*(self.keys.get(pattern, ()) for pattern in patterns), strict=True))


class Base:
    """`model` is what `from_pretrained` would build from `contents`, dense and without values."""

    def __init__(self, contents: Contents, cls: Any, config: Any) -> None:
        self.contents, outline = contents, contents.dense_outline()
        self.model, keys = dry_run.load(cls, config, outline)
        self.missing: set[str] = set(keys["missing_keys"])
        for name, saved, needed in keys["mismatched_keys"]:
            module = self.model.get_submodule(name.rpartition(".")[0])
            if not (contents.formats and isinstance(module, Conv1D) and saved == needed[::-1]):
                self.missing.add(name)
        self.prefixes = {contents.keys_of(prefix)[0]: prefix for prefix in contents.formats}
        self.sources: dict[str, Source] = {}
        self.unused: list[str] = []
        routes = KeyMap(self.model)
        self.outline: dict[str, Tensor] = routes.expected
        self._spare: dict[str, Tensor] = {}  # converted along with the last one that was read
        for key in sorted(outline, key=dot_natural_key):
            if (route := routes.of(key)) is None:
                self.unused.append(key)
            elif self.missing.isdisjoint(route.names):
                source = self.sources.get(route.names[0]) or Source(route.names, route.converter)
                source.keys.setdefault(route.pattern or key, []).append(key)
                self.sources |= dict.fromkeys(route.names, source)
        self.packed = {name for name in self.sources if self._is_packed(name)}
        self._tie()

    def read(self, name: str) -> Stored:
        """In the dtype that loading gives it. A quantized one is always [outputs, inputs]."""
        source, like = self.sources[name], self.outline[name]
        if name in self.packed:
            keys = [key for expert in source.by_expert() for key in expert]
            weights = [self.contents.read(self.prefixes[k]).weight for k in keys]
            return join(weights, cast(Shape, like.shape), name) if source.converter else weights[0]
        if source.converter is None:
            return self._dense(source.by_expert()[0][0], like.dtype)
        if only_lines_up(source.converter.operations):
            return Matrices(source.by_expert(), self._dense, like.dtype)
        spare = self._spare  # another thread may replace it
        if name not in spare:
            spare = self._spare = self._converted(source)
        return spare.pop(name)

    def _dense(self, key: str, dtype: torch.dtype) -> Tensor:
        tensor = self.contents.dense(key, dtype).detach()
        refuse_errors(non_finite(key, tensor))
        return tensor.to(dtype)

    def _converted(self, source: Source) -> dict[str, Tensor]:
        converter, first = copy.deepcopy(source.converter), source.names[0]
        for pattern, keys in source.keys.items():
            for key in keys:
                converter.add_tensor(
                    first, key, pattern, self._dense(key, self.outline[first].dtype)
                )
        values = converter.convert(first, model=self.model, config=self.model.config)
        return {name: v[0] if isinstance(v, list) else v for name, v in values.items()}

    def _is_packed(self, name: str) -> bool:
        source = self.sources[name]
        packed = [key in self.prefixes for keys in source.keys.values() for key in keys]
        converter = source.converter
        lined_up = converter and builds_stacks(converter) and only_lines_up(converter.operations)
        if any(packed) and not (all(packed) and (converter is None or lined_up)):
            raise rearranged(name)
        return any(packed)

    def _are_equal(self, *names: str) -> bool:
        if any(name in self.packed or self.sources[name].converter for name in names):
            return False
        keys = [self.sources[name].by_expert()[0][0] for name in names]
        if self.contents.scaled.intersection(keys):
            return False
        for start in range(0, self.outline[names[0]].numel(), _VALUES_AT_ONCE):
            # Each part is mapped anew, which releases the one before.
            first, second = (self.contents.tensors[key].reshape(-1)[start:] for key in keys)
            if not first[:_VALUES_AT_ONCE].equal(second[:_VALUES_AT_ONCE].to(first)):
                return False
        return True

    def _tie(self) -> None:
        """Without values, transformers cannot tell whether two saved tensors are one."""
        for target, source in self.model.all_tied_weights_keys.items():
            if {target, source} <= self.sources.keys() and self._are_equal(target, source):
                owner, _, attribute = target.rpartition(".")
                shared = self.model.get_parameter_or_buffer(source)
                setattr(self.model.get_submodule(owner), attribute, shared)
                self.sources[target] = self.sources[source]
        sharers = defaultdict(list)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            sharers[id(tensor)].append(name)
        for names in sharers.values():
            for saved in [name for name in names if name in self.sources][:1]:
                self.sources |= dict.fromkeys(names, self.sources[saved])
                self.packed |= set(names if saved in self.packed else ())
