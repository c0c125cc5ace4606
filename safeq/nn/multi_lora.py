"""Multi-LoRA: gathering the adapters that an `adapter_names` batch names, once for all its tokens.

Walking four adapters' modules on every call would add about 6% to a 576 x 576 layer's time on a
CPU, and no CUDA graph hides it. Looking up the same dictionary entries in one loop is quicker, and
shows that nothing has changed.
"""

from collections.abc import Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from safeq.backends.adapter import Adapter

_PARTS = {"lora_A": ("weight",), "lora_B": ("weight", "bias"), "lora_dropout": ("p", "training")}
_KEPT = "safeq_batch"


class Batch(NamedTuple):
    adapters: list[Adapter]
    owners: list[int]  # each sequence's place among them, or -1


class _Kept:
    """A batch, and all that `fused_adapters` read for it. It holds no tensor's values."""

    def __init__(self, layer: Any, names: Sequence[str], batch: Batch) -> None:
        self.batch, self._layer, self._names = batch, layer, list(names)
        self._hooks_so_far = RemovableHandle.next_id  # counts every hook that is registered
        children = layer._modules
        entries = [(vars(layer), key) for key in ("_disable_adapters", "scaling", "lora_variant")]
        entries += ((children, key) for key in ("base_layer", *_PARTS))
        entries += ((vars(children["base_layer"]), key) for key in ("forward", "merged_terms"))
        self._modules = [children["base_layer"]]
        for name in set(names):
            entries += (layer.scaling, name), (layer.lora_variant, name)
            for part in _PARTS:
                entries.append((children[part]._modules, name))
                if (module := children[part]._modules.get(name)) is not None:
                    self._modules.append(module)
                    entries += _entries_of(module, _PARTS[part])
        self._tables, self._keys = zip(*entries, strict=True)
        self._values = list(map(dict.get, self._tables, self._keys))
        self._classes = list(map(type, self._modules))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the layer has other dictionaries

    def holds_for(self, layer: Any, names: Sequence[str]) -> bool:
        return (
            self._layer is layer
            and self._hooks_so_far == RemovableHandle.next_id
            and self._names == list(names)
            and all(map(is_, map(dict.get, self._tables, self._keys), self._values))
            and self._classes == list(map(type, self._modules))
        )


def _entries_of(module: torch.nn.Module, keys: Sequence[str]) -> list[tuple[dict[str, Any], str]]:
    state, parameters = vars(module), module._parameters
    own = () if type(module) is torch.nn.Identity else keys
    return [(state, "forward"), *((parameters if key in parameters else state, key) for key in own)]


def _gather(layer: Any, names: Sequence[str]) -> Batch | None:
    present, owners = layer._modules["lora_A"]._modules, []
    places: dict[str, int] = {}
    for name in names:
        if name not in present or name == "__base__":
            owners.append(-1)
        elif name in layer.lora_variant:  # peft refuses DoRA here
            return None
        else:
            owners.append(places.setdefault(name, len(places)))
    adapters = layer.fused_adapters([*places])
    if isinstance(adapters, str) or (adapters and adapters[0].dropout):  # then the only one
        return None
    return Batch(adapters, owners)


def batch_of(layer: Any, x: torch.Tensor, names: Sequence[str]) -> Batch | None:
    """None where peft must run the batch, or refuse it."""
    if layer.merged_adapters or x.ndim < 2 or x.shape[0] != len(names):
        return None
    if torch.compiler.is_compiling():
        return _gather(layer, names)
    # peft passes the names through a hook that lasts for one forward pass or one `generate()`.
    # What is kept on that goes with it, and so never holds on to an adapter that is deleted later.
    hook = next(reversed(vars(layer).get("_forward_pre_hooks", {}).values()), None)
    if type(hook) is not partial or hook.keywords.get("adapter_names") is not names:
        return _gather(layer, names)
    kept: _Kept | None = vars(hook).get(_KEPT)
    if kept is not None and kept.holds_for(layer, names):
        return kept.batch
    batch, is_first = _gather(layer, names), _KEPT not in vars(hook)  # and perhaps the only call
    vars(hook)[_KEPT] = None if is_first or batch is None else _Kept(layer, names, batch)
    return batch
