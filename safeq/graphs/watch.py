"""Everything about a module tree and the process that a graph bakes in, as a cheap key."""

import dataclasses
import enum
import operator
import types
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from safeq import backends
from safeq.backends.profile import capturing
from safeq.graphs.ledger import NotReplayable
from safeq.nn import LoraLinear, QuantizedLinear, replay_key
from safeq.nn.hooks import intercepted
from safeq.weights import QuantizedWeight, is_sharded

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum)
_BY_EQUALITY = (*PLAIN, type, types.FunctionType, types.MethodType)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# These wake transformers' output-capturing hooks.
_RECORDED_OUTPUTS = ("output_hidden_states", "_output_attentions", "output_router_logits")
# torch's own tables are read separately. The rest never reach a forward pass.
_NOT_SETTINGS = (vars(nn.Module()).keys() - {"training"}) | {
    "_gradient_checkpointing_func",
    "_output_capturing_hooks_installed",
    "_require_grads_hook",
    "_require_grads_hooks",
    "generation_config",
}


@dataclasses.dataclass(frozen=True)
class State:
    """Two equal states launch the same kernels on the same addresses."""

    weights: Hashable
    settings: Hashable

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.weights, self.settings)))

    def __hash__(self) -> int:
        return vars(self)["_hash"]


class Watch:
    """Reads a module tree's `State`.

    Walking the tree is slow, so the walk notes each dict and list that it read. While they all
    hold the same objects, only the tensors' addresses and safeq's layers are read again.
    """

    def __init__(self, root: nn.Module, on_new_weights: Callable[[], None]) -> None:
        self.root, self._on_new_weights = root, on_new_weights
        self._views: set[QuantizedWeight] = set()
        self._survey: _Survey | None = None
        self._state = State(None, None)

    def state(self) -> State:
        survey = self._surveyed()
        if survey.obstacle:
            raise NotReplayable(survey.obstacle)
        keys, _ = weights = survey.weights()
        for (name, _layer), key in zip(survey.layers, keys, strict=True):
            if isinstance(key, str):
                raise NotReplayable(f"{_family(name)}: {key}")
        settings = survey.settings, tuple(p.requires_grad for p in survey.parameters.values())
        if weights != self._state.weights or settings != self._state.settings:
            self._state = State(weights, settings)
            views = {part for key in keys for part in key if isinstance(part, QuantizedWeight)}
            if not self._views <= views:
                self._on_new_weights()
            self._views = views
        return self._state

    def weights(self) -> Hashable:
        """The part of the state without which a replay would read the wrong memory."""
        return self._surveyed().weights()

    def _surveyed(self) -> "_Survey":
        if self._survey is None or not self._survey.holds():
            self._survey = _Survey(self.root)
        return self._survey

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """By name, as of the last `state`."""
        assert self._survey is not None
        return self._survey.parameters

    def require_device(self, device: torch.device) -> None:
        if any(parameter.device != device for parameter in self.parameters.values()):
            raise NotReplayable("the weights and the inputs are spread over several devices")


class _Survey:
    def __init__(self, root: nn.Module) -> None:
        self.obstacle: str | None = None
        self.layers: list[tuple[str, LoraLinear | QuantizedLinear]] = []
        self.tensors: list[torch.Tensor] = []  # those outside safeq's layers
        self.parameters = dict(root.named_parameters())
        self._modules: list[nn.Module] = []
        self._containers: list[Collection[Any]] = []
        self._seen: set[int] = set()
        self.settings = self._module("", root)

        self._sizes = list(map(len, self._containers))
        filled = [container for container in self._containers if container]
        self._views = [dict.values(c) if isinstance(c, dict) else c for c in filled]
        self._contents = list(self._current())

    def _current(self) -> Iterable[Any]:
        forwards = map(operator.attrgetter("__class__.forward"), self._modules)
        return chain(chain.from_iterable(self._views), map(type, self._modules), forwards)

    def holds(self) -> bool:
        return self._sizes == list(map(len, self._containers)) and all(
            map(operator.is_, self._contents, self._current())
        )

    def weights(self) -> tuple[tuple[Any, ...], Hashable]:
        return (
            tuple(replay_key(layer) for _, layer in self.layers),
            tuple(map(_as_baked_in, self.tensors)),
        )

    def _module(self, name: str, module: nn.Module) -> tuple[Any, ...]:
        attributes = vars(module)
        self._modules.append(module)
        self._containers += [attributes[table] for table in _HOOKS]
        if reason := _obstacle(module):
            self.obstacle = self.obstacle or f"{_family(name) or type(module).__name__} {reason}"
        if isinstance(module, LoraLinear | QuantizedLinear):
            self.layers.append((name, module))
            self._containers.append(attributes)
            for part in module.modules():
                self._containers += [part._parameters, part._modules]
            return type(module), type(module).forward, self._value(attributes.get("forward"))
        self._containers += [attributes, module._modules]
        own = {key: value for key, value in attributes.items() if key not in _NOT_SETTINGS}
        return (
            type(module),
            type(module).forward,
            tuple((key, self._value(value)) for key, value in own.items()),
            self._value(module._parameters),
            self._value(module._buffers),
            tuple(
                (key, child is not None and self._module(f"{name}.{key}".lstrip("."), child))
                for key, child in module._modules.items()
            ),
        )

    def _value(self, value: Any) -> Hashable:
        if isinstance(value, _BY_EQUALITY):
            return value
        if isinstance(value, torch.Tensor):
            if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                self.obstacle = self.obstacle or f"a weight is a {type(value).__name__}"
            else:
                self.tensors.append(value)
            return torch.Tensor
        if isinstance(value, tuple):
            return tuple(map(self._value, value))
        if isinstance(value, PreTrainedConfig):
            value = vars(value)
            for option in filter(value.get, _RECORDED_OUTPUTS):
                self.obstacle = self.obstacle or f"the config asks for {option.lstrip('_')}"
        if not isinstance(value, dict | list | set):
            return _Identity(value)
        if id(value) in self._seen:
            return None
        self._seen.add(id(value))
        self._containers.append(value)
        return self._value(tuple(value.items() if isinstance(value, dict) else value))


def _as_baked_in(tensor: torch.Tensor) -> Hashable:
    if tensor.is_cpu and not tensor.ndim:  # a GPU kernel takes such a scalar by value
        return tensor.data_ptr(), tensor.dtype, repr(tensor.item())
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class _Identity:
    """An opaque object in a key. Holding it keeps its id from being reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _family(name: str) -> str:
    """The same name for a module's twins in every block, so that reasons add up."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def _obstacle(module: nn.Module) -> str | None:
    attributes = vars(module)
    if is_sharded(module):
        return "is sharded by FSDP"
    placement = attributes.get("_hf_hook")
    if placement is not None and getattr(placement, "offload", True):
        return "is offloaded by accelerate"
    for hook in chain.from_iterable(attributes[table].values() for table in _HOOKS):
        if not _is_inert(hook):
            return f"has a hook ({getattr(hook, '__qualname__', type(hook).__name__)})"
    return None


def _is_inert(hook: Any) -> bool:
    """Hooks that do nothing in a call that is replayed."""
    origin, name = getattr(hook, "__module__", "") or "", getattr(hook, "__name__", "")
    return origin.startswith("safeq.graphs") or (
        origin.startswith(("transformers.", "peft.", "trl."))
        and name.startswith(("make_inputs_require_grad", "output_capturing_hook"))
    )


def surroundings(device: torch.device) -> Hashable:
    """The process's and the thread's settings that choose kernels."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        raise NotReplayable("a torch dispatch mode or function transform is active")
    if intercepted():
        raise NotReplayable("a global module hook is registered")
    if torch.is_anomaly_enabled():
        raise NotReplayable("autograd's anomaly detection is on")
    if capturing(device):
        raise NotReplayable("the call is inside another CUDA graph's capture")
    cuda = torch.backends.cuda
    return (
        device,
        backends.epoch(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.are_deterministic_algorithms_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
    )
