"""Everything about a module tree and the process that a graph bakes in, as a cheap key."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from safeq import backends
from safeq.backends.adapter import Adapter
from safeq.backends.device import capturing
from safeq.experts.lora import ParamWrapper
from safeq.experts.module import Experts
from safeq.graphs.capture import NotReplayable
from safeq.graphs.objects import Identity, Objects, Opaque
from safeq.nn.hooks import Attached, intercepted
from safeq.nn.linear import QuantizedLinear, parameter
from safeq.nn.lora import LoraLinear
from safeq.private.accelerate import HOOK
from safeq.private.torch import (
    CALL_HOOKS,
    KERNEL_SETTINGS,
    dispatch_modes,
    no_subclass_overrides,
    transforms_active,
)
from safeq.private.transformers import BOOKKEEPING, OUTPUT_ATTENTIONS, attention_name
from safeq.weights import QuantizedWeight, current_weight, is_sharded

# These wake transformers' output-capturing hooks.
_RECORDED_OUTPUTS = ("output_hidden_states", OUTPUT_ATTENTIONS, "output_router_logits")
# torch's own tables are read separately. The rest never reach a forward pass.
_NOT_SETTINGS = (vars(nn.Module()).keys() - {"training"}) | {
    *BOOKKEEPING,
    "_stacks",  # in the key of safeq's experts
    "generation_config",
    "hf_quantizer",
    "merge_backup",  # on the host, for unmerging; no forward reads it
    "peft_config",
}
_SWITCHES = ("_active_adapter", "_disable_adapters", "scaling")  # of peft's layers
_REQUIRES_GRAD = attrgetter("requires_grad")


@dataclasses.dataclass(frozen=True)
class State:
    """Two equal states launch the same kernels on the same addresses."""

    weights: Hashable
    settings: Hashable

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.weights, self.settings)))

    def __hash__(self) -> int:
        return vars(self)["_hash"]


class StateReader:
    """Reads a module tree's `State`.

    Walking the tree is slow, so the walk notes each dict and list that it read. While they all
    hold the same objects, only the tensors' addresses and safeq's layers are read again.
    """

    def __init__(
        self, root: nn.Module, on_new_weights: Callable[[], None], libraries_only: bool = False
    ) -> None:
        self.root, self._on_new_weights = root, on_new_weights
        self._libraries_only = libraries_only
        self.scans = 0
        self._views: set[QuantizedWeight] = set()
        self._scan: _Scan | None = None
        self._state = State(None, None)

    def state(self) -> State:
        scan = self._scanned()
        if scan.unsupported:
            raise NotReplayable(scan.unsupported)
        if self._libraries_only and scan.objects.foreign:
            raise NotReplayable(
                f"{scan.objects.foreign} is not from the model's libraries; "
                "graphs=True replays other code too"
            )
        keys, _ = weights = scan.weights()
        with no_subclass_overrides():  # or bitsandbytes' parameters would answer through Python
            settings = scan.settings, tuple(map(_REQUIRES_GRAD, scan.parameters.values()))
        if weights != self._state.weights or settings != self._state.settings:
            for (name, _layer), key in zip(scan.layers, keys, strict=True):
                if isinstance(key, str):
                    raise NotReplayable(f"{_family(name)}: {key}")
            self._state, scan.places = State(weights, settings), None
            views = set(_views(keys))
            if not self._views <= views:
                self._on_new_weights()
            self._views = views
        return self._state

    def places(self) -> "Places":
        """As of the last `state`, which must have been read just now."""
        scan = self._scan
        assert scan is not None
        if scan.places is None:
            scan.places = Places(self.root, [*scan.parameters.values(), *scan.tensors])
        return scan.places

    def weights(self) -> Hashable:
        """The part of the state without which a replay would read the wrong memory."""
        return self._scanned().weights()

    def _scanned(self) -> "_Scan":
        if self._scan is None or not self._scan.objects.unchanged():
            self._scan = _Scan(self.root)
            self.scans += 1
        return self._scan

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """By name, as of the last `state`."""
        assert self._scan is not None
        return self._scan.parameters

    def tensors(self) -> list[Tensor]:
        """The weights, whole or quantized, as of the last `state`."""
        assert self._scan is not None
        packed = [part for view in self._views for part in (view.data, view.scales)]
        return [*self.parameters.values(), *self._scan.tensors, *packed]

    def require_device(self, device: torch.device) -> None:
        """A tensor's values are not in the key, so the graph itself must read them."""
        assert self._scan is not None
        tensors = [t for t in self._scan.tensors if t.ndim or not t.is_cpu]
        if any(tensor.device != device for tensor in (*self.parameters.values(), *tensors)):
            raise NotReplayable("the model's tensors and the inputs are on several devices")


class Places:
    """Shows quickly that a graph's weights are still where they were, and its adapters the same.

    It holds the tensors. So if others have taken their place, a replay still reads these.
    """

    def __init__(self, root: nn.Module, tensors: list[Tensor]) -> None:
        self._layers: list[Any] = []
        entries: list[tuple[dict[str, Any], str]] = []
        for module in root.modules():
            attributes = vars(module)
            if isinstance(module, QuantizedLinear):
                self._layers.append(module)
            elif isinstance(module, Experts):
                self._layers += module.stacks()
            elif isinstance(module, nn.Dropout):
                entries += (attributes, "p"), (attributes, "training")
            elif isinstance(module, LoraLinear | ParamWrapper):
                entries += ((attributes, name) for name in _SWITCHES)
                entries += ((module.scaling, name) for name in module.scaling)
        entries += ((vars(layer), "merged_terms") for layer in self._layers)
        self._tables, self._keys = [table for table, _ in entries], [key for _, key in entries]
        packed = {id(layer.weight) for layer in self._layers}
        self._tensors = [tensor for tensor in tensors if id(tensor) not in packed]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._objects = list(self._current())

    def _current(self) -> Iterator[Any]:
        return chain(map(dict.get, self._tables, self._keys), map(current_weight, self._layers))

    def are_unchanged(self) -> bool:
        is_in_place = self._addresses == list(map(Tensor.data_ptr, self._tensors))
        return is_in_place and all(map(is_, self._objects, self._current()))


class _Scan:
    def __init__(self, root: nn.Module) -> None:
        self.unsupported: str | None = None
        self.layers: list[tuple[str, Callable[[], Any]]] = []  # safeq's, and their keys
        self.tensors: list[Tensor] = []  # those outside them
        self.parameters = dict(root.named_parameters())
        self.places: Places | None = None
        self.objects = Objects(self._special)
        self._known = set(map(id, root.modules()))
        self._elsewhere: list[nn.Module] = []  # referred to, but not below the root
        self._configs: dict[int, PreTrainedConfig] = {}
        settings: list[Hashable] = [self._module("", root)]
        settings += (self._module("", module) for module in self._elsewhere)
        settings += map(self._attention, list(self._configs.values()))
        self.settings = tuple(settings)
        self.objects.freeze()

    def weights(self) -> tuple[tuple[Any, ...], Hashable]:
        return (
            tuple([key() for _, key in self.layers]),
            tuple(map(_as_baked_in, self.tensors)),
        )

    def _module(self, name: str, module: nn.Module) -> tuple[Any, ...]:
        attributes, note = vars(module), self.objects.note
        place = _family(name) or type(module).__name__
        for table in attributes, *(attributes[table] for table in CALL_HOOKS):
            note(table)
        if reason := _unsupported(module):
            self.unsupported = self.unsupported or f"{place} {reason}"
        cls = self.objects.read(type, module)
        code = cls, self._describe(f"the class of {place}", cls, with_members=True)
        if isinstance(module, LoraLinear | QuantizedLinear):
            self.layers.append((name, partial(linear_key, module)))
            for part in module.modules():
                note(part._parameters)
                note(part._modules)
            forward = self.objects.read(getattr, cls, "forward"), attributes.get("forward")
            return code, self._describe(f"{place}.forward", forward)
        if isinstance(module, Experts | ParamWrapper):
            self.layers.append((name, partial(experts_key, module)))
        note(module._modules)
        own = {key: value for key, value in attributes.items() if key not in _NOT_SETTINGS}
        own |= {"_parameters": module._parameters, "_buffers": module._buffers}
        return (
            code,
            tuple((key, self._describe(f"{place}.{key}", value)) for key, value in own.items()),
            tuple(
                (key, child is not None and self._module(f"{name}.{key}".lstrip("."), child))
                for key, child in module._modules.items()
            ),
        )

    def _describe(self, place: str, value: Any, with_members: bool = False) -> Hashable:
        try:
            return self.objects.describe(value, with_members)
        except Opaque as what:
            self.unsupported = (
                self.unsupported or f"{place} refers to {what}, which could change unseen"
            )
            return None

    def _special(self, value: Any) -> Hashable | None:
        if isinstance(value, Tensor):
            if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise Opaque(f"a {type(value).__name__}")
            if value.layout != torch.strided:
                raise Opaque("a sparse tensor")
            self.tensors.append(value)
            return Tensor
        if isinstance(value, nn.Module):
            if id(value) not in self._known:
                self._elsewhere.append(value)
                self._known.update(map(id, value.modules()))
            return Identity(value)
        if isinstance(value, PreTrainedConfig):
            self._configs[id(value)] = value
            for option in filter(vars(value).get, _RECORDED_OUTPUTS):
                self.unsupported = self.unsupported or f"the config asks for {option.lstrip('_')}"
        return None

    def _attention(self, config: PreTrainedConfig) -> Hashable:
        """A model finds it by name, in a registry."""
        name = attention_name(config)
        if not isinstance(name, str) or name not in ALL_ATTENTION_FUNCTIONS:
            return None
        function = self.objects.read(ALL_ATTENTION_FUNCTIONS.__getitem__, name)
        return self._describe(f"the attention function {name}", function)


def _views(key: Any) -> Iterator[QuantizedWeight]:
    if isinstance(key, QuantizedWeight):
        yield key
    elif isinstance(key, tuple):
        yield from chain.from_iterable(map(_views, key))


def _as_baked_in(tensor: Tensor) -> Hashable:
    if tensor.is_cpu and not tensor.ndim:  # a GPU kernel takes such a scalar by value
        return tensor.data_ptr(), tensor.dtype, repr(tensor.item())
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _family(name: str) -> str:
    """The same name for a module's twins in every block, so that reasons add up."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def _unsupported(module: nn.Module) -> str | None:
    attributes = vars(module)
    if is_sharded(module):
        return "is sharded by FSDP"
    placement = attributes.get(HOOK)
    if placement is not None and getattr(placement, "offload", True):
        return "is offloaded by accelerate"
    for hook in chain.from_iterable(attributes[table].values() for table in CALL_HOOKS):
        if not _is_inert(hook):
            return f"has a hook ({getattr(hook, '__qualname__', type(hook).__name__)})"
    return None


def _is_inert(hook: Any) -> bool:
    """Hooks that do nothing in a call that is replayed."""
    origin, name = getattr(hook, "__module__", "") or "", getattr(hook, "__name__", "")
    return isinstance(hook, Attached) or (
        origin.startswith(("transformers.", "peft.", "trl."))
        and name.startswith(("make_inputs_require_grad", "output_capturing_hook"))
    )


def surroundings(device: torch.device) -> Hashable:
    """The process's and the thread's settings that choose kernels."""
    if dispatch_modes() or transforms_active():
        raise NotReplayable("a torch dispatch mode or function transform is active")
    if intercepted():
        raise NotReplayable("a global module hook is registered")
    if torch.is_anomaly_enabled():
        raise NotReplayable("autograd's anomaly detection is on")
    if capturing(device):
        raise NotReplayable("the call is inside another CUDA graph's capture")
    return (
        device,
        backends.epoch(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        *map(call, KERNEL_SETTINGS),
    )


def linear_key(layer: LoraLinear | QuantizedLinear) -> tuple[Hashable, ...] | str:
    """A value that changes whenever a graph of `layer` goes stale, or why none can be captured.

    It covers the layer's children, but not hooks on the layer itself.
    """
    base: Any = layer
    adapters: list[Adapter] | str = []
    if isinstance(layer, LoraLinear):
        base, adapters = layer._modules["base_layer"], layer.fused_adapters()
    if isinstance(adapters, str):
        return adapters
    weight = current_weight(base)
    if weight is None:
        return "its weight is a trainable float (has_fp16_weights)"
    # The view is compared by identity, and keeps the addresses in it from being reused.
    key: list[Hashable] = [weight, vars(base).get("compute_dtype"), base.matmul]
    if base.merged_terms:
        key.append(base.unmerged_weight(weight))
    for values in ((parameter(base, "bias"),), *adapters, *base.merged_terms):
        for value in values:
            if value is None or type(value) is float or not isinstance(value, Tensor):
                key.append(value)
            elif (shape := value.shape) or not value.is_cpu:  # `_place`, without the call
                key.append((value.data_ptr(), shape, value.dtype, value.requires_grad))
            else:
                key.append(value.item())  # a CPU scalar reaches a CUDA kernel by value
    return tuple(key)


def experts_key(layer: Experts | ParamWrapper) -> tuple[Hashable, ...]:
    """A value that changes whenever a graph of `layer` goes stale.

    For experts it covers the stacks, their biases and merged adapters, and for a wrapper its own
    adapters. It leaves out the wrapper's base layer, the experts' other attributes, and hooks.
    """
    if isinstance(layer, ParamWrapper):
        parts = [(_place(p.A), _place(p.B), p.scaling) for p in layer.adapters_in_effect()]
        return (layer.disable_adapters, *parts)
    key: list[Hashable] = [layer.compute_dtype]
    for stack in layer.stacks():
        # A view is compared by identity, and keeps the addresses in it from being reused.
        weight = current_weight(stack)
        key += [weight, stack.unmerged_weight(weight), _place(layer.bias_of(stack))]
        key += [(_place(step.A), _place(step.B), step.scaling) for step in stack.merged_terms]
    return tuple(key)


def _place(t: Tensor | None) -> Hashable:
    return None if t is None else (t.data_ptr(), t.shape, t.dtype, t.requires_grad)
