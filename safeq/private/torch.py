"""torch's private names. Most are C functions, which cost a layer's call next to nothing."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safeq.private import (
    NO_BUDGET,
    NO_EXPERTS,
    NO_FUSION,
    NO_GRAPHS,
    NO_MERGE,
    NO_PATCH,
    expect,
    expect_in_source,
    look_up,
    require,
)

# What a subclass of `nn.Module` overrides and reads. bitsandbytes' own layers need these too.
_PROTOCOL = (
    "_modules",
    "_parameters",
    "_buffers",
    "_apply",
    "_save_to_state_dict",
    "_load_from_state_dict",
)
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in CALL_HOOKS)
IN_PLACE = (
    *_PROTOCOL,
    *CALL_HOOKS,
    *_GLOBAL_HOOKS,
    "_state_dict_hooks",
    "_replicate_for_data_parallel",
    "_version",
)

_module = nn.Module()
expect(_module, *_PROTOCOL, without=NO_PATCH)
SHOWS_HOOKS = expect(
    _module, *CALL_HOOKS, without=f"{NO_FUSION} {NO_GRAPHS} {NO_MERGE} {NO_EXPERTS}"
) & expect(nn.modules.module, *_GLOBAL_HOOKS, without=f"{NO_FUSION} {NO_GRAPHS}")
expect(_module, "_state_dict_hooks", without=NO_EXPERTS)
expect(_module, "_replicate_for_data_parallel", without="nn.DataParallel fails: use DDP.")

NAME_METHOD = "_get_name"  # what `repr` calls, and nothing else


def call_hook_tables(module: nn.Module) -> dict[str, Any]:
    """The attributes that hold a module's call hooks and their options, by name."""
    starts = "_forward_", "_backward_", "_is_full_backward_hook"
    return {name: table for name, table in vars(module).items() if name.startswith(starts)}


# A layer's call.

_PLAIN_OPERATIONS = f"Layers dequantize and multiply in plain torch, which is slower. {NO_EXPERTS}"

transforms_active: Callable[[], bool] = look_up(
    "torch._C",
    "_are_functorch_transforms_active",
    instead=lambda: True,
    without=f"{_PLAIN_OPERATIONS} {NO_GRAPHS}",
)
is_batched_gradient: Callable[[Tensor], bool] = look_up(
    "torch._C._functorch",
    "is_legacy_batchedtensor",
    instead=lambda tensor: True,
    without="Gradients are computed in plain torch, which is slower.",
)
# Forward-mode gradients are on from level 0.
forward_ad_level: Callable[[], int] = partial(
    getattr, torch.autograd.forward_ad, "_current_level", 0
)
look_up("torch.autograd.forward_ad", "_current_level", instead=0, without=_PLAIN_OPERATIONS)

dispatch_modes: Callable[[], int] = look_up(
    "torch._C",
    "_len_torch_dispatch_stack",
    instead=lambda: 1,
    without=f"Layers run as registered operators, which takes 40 µs a call. {NO_GRAPHS}",
)
jit_tracing: Callable[[], bool] = look_up(
    "torch._C", "_is_tracing", instead=torch.jit.is_tracing, without="Each call is a little slower."
)


def stream_handle(index: int) -> Callable[[], int]:
    """Gives the current stream of a CUDA device, as torch's own compiled code gets it."""
    raw = look_up(
        "torch._C",
        "_cuda_getCurrentRawStream",
        instead=lambda index: torch.cuda.current_stream(index).cuda_stream,
        without="Each launch takes 3 µs longer.",
    )
    return partial(raw, index)


# x times int8 rows with one scale each, on a CPU.
int8_product: Callable[[Tensor, Tensor, Tensor], Tensor] | None = look_up(
    "torch",
    "_weight_int8pack_mm",
    instead=None,
    without="Without safeq's CPU kernels, int8 layers are slower for a few rows.",
)

# Validating a weight.

_COUNTS_EDITS = expect(
    Tensor,
    "_version",
    without=f"Each call validates its weight again, which is much slower. {NO_GRAPHS} {NO_BUDGET}",
)
_never_twice = itertools.count()


def edit_count(tensor: Tensor) -> int:
    """Changes with each edit in place, except in inference mode, where torch counts none."""
    if tensor.is_inference():
        return 0
    return tensor._version if _COUNTS_EDITS else next(_never_twice)


no_subclass_overrides: Callable[[], AbstractContextManager[Any]] = look_up(
    "torch._C",
    "DisableTorchFunctionSubclass",
    instead=nullcontext,
    without="Each call is a little slower.",
)

_NO_MODES = "A weight cannot be validated under a dispatch mode, such as a FLOP counter."


def _refuse_modes() -> AbstractContextManager[None]:
    if dispatch_modes():
        require(_NO_MODES)
    return nullcontext()


no_dispatch_modes: Callable[[], AbstractContextManager[Any]] = look_up(
    "torch._C", "_DisableTorchDispatch", instead=_refuse_modes, without=_NO_MODES
)

SHARDED = "_is_fsdp_managed_module"
_NO_DISTRIBUTED = "safeq cannot tell what FSDP has sharded, and refuses to run in a process group."
_MARKS_SHARDED = expect_in_source(
    "torch", "distributed/fsdp/**/*.py", SHARDED, without=_NO_DISTRIBUTED
)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP owns the parameters. It then lends the whole weight only for a call."""
    if not _MARKS_SHARDED and torch.distributed.is_initialized():
        require(_NO_DISTRIBUTED)
    return module.__dict__.get(SHARDED, False)


# Reading a pickled checkpoint.

_WHOLE_FILES = "The commands read each .bin file into memory whole."
_fake_mode = look_up("torch._subclasses", "FakeTensorMode", instead=None, without=_WHOLE_FILES)
_TELLS_OFFSETS = expect(torch.UntypedStorage, "_checkpoint_offset", without=_WHOLE_FILES)


def leaving_data_on_disk() -> AbstractContextManager[Any]:
    """In it, `torch.load` gives tensors that have only a `file_offset`."""
    return _fake_mode() if _fake_mode and _TELLS_OFFSETS else nullcontext()


def file_offset(tensor: Tensor) -> int | None:
    """Where its storage starts in the file, or None if its data has been loaded."""
    storage = tensor.untyped_storage()
    return storage._checkpoint_offset if _TELLS_OFFSETS and storage.device.type == "meta" else None


# The memory budget.

_top_hooks = look_up(
    "torch._C._autograd",
    "_top_saved_tensors_default_hooks",
    instead=lambda ignore_tracing: (None, None),
    without=f"{NO_BUDGET} Graphs replay only checkpointed blocks.",
)
after_backward: Callable[[Callable[[], None]], None] = look_up(
    "torch.autograd", "Variable._execution_engine.queue_callback", instead=None, without=NO_BUDGET
)


def saved_tensor_hooks() -> Any:
    """The innermost pack and unpack hooks in force, such as a checkpoint's, or None."""
    return _top_hooks(True)


# CUDA graphs.


def _for_graphs(module: str, name: str, instead: Any = None) -> Any:
    return look_up(module, name, instead=instead, without=NO_GRAPHS)


tree_flatten = _for_graphs("torch.utils._pytree", "tree_flatten")
tree_unflatten = _for_graphs("torch.utils._pytree", "tree_unflatten")
TorchDispatchMode: Any = _for_graphs("torch.utils._python_dispatch", "TorchDispatchMode", object)
copy_operator = _for_graphs("torch", "ops.aten._to_copy.default")
linalg_check_operator = _for_graphs("torch", "ops.aten._linalg_check_errors.default")
EXTENSION_FILE: str = _for_graphs("torch._C", "__file__")


def _split_like(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


_SLOWER_REPLAYS = "Each replay of a graph is a little slower."
split_like: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]] = look_up(
    "torch._utils", "_unflatten_dense_tensors", instead=_split_like, without=_SLOWER_REPLAYS
)
add_to_each: Callable[[list[Tensor], int], Any] = look_up(
    "torch",
    "_foreach_add_",
    instead=lambda tensors, step: [tensor.add_(step) for tensor in tensors],
    without=_SLOWER_REPLAYS,
)


def stop_allocating_to_pool(index: int, pool: Any) -> None:
    """Only CUDA builds have it, so it is looked up when a capture has failed."""
    stop = look_up(
        "torch._C",
        "_cuda_endAllocateToPool",
        instead=lambda index, pool: None,
        without="A failed capture may keep its memory.",
    )
    stop(index, pool)
