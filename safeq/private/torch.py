"""torch's private names. Most are C functions, which cost a layer's call next to nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

# Modules.

CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in CALL_HOOKS)
NAME_METHOD = "_get_name"  # what `repr` calls, and nothing else
SHARDED = "_is_fsdp_managed_module"
IN_PLACE = (
    "_modules",
    "_parameters",
    "_buffers",
    "_apply",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "_state_dict_hooks",
    "_replicate_for_data_parallel",
    "_version",
    *CALL_HOOKS,
    *GLOBAL_HOOKS,
)


def call_hook_tables(module: nn.Module) -> dict[str, Any]:
    """The attributes that hold a module's call hooks and their options, by name."""
    starts = "_forward_", "_backward_", "_is_full_backward_hook"
    return {name: table for name, table in vars(module).items() if name.startswith(starts)}


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP owns the parameters. It then lends the whole weight only for a call."""
    return module.__dict__.get(SHARDED, False)


# A layer's call.

transforms_active = torch._C._are_functorch_transforms_active
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
dispatch_modes = torch._C._len_torch_dispatch_stack
jit_tracing = torch._C._is_tracing
# Forward-mode gradients are on from level 0.
forward_ad_level = partial(getattr, torch.autograd.forward_ad, "_current_level")
int8_product = torch._weight_int8pack_mm  # x times int8 rows with one scale each, on a CPU


def stream_handle(index: int) -> Callable[[], int]:
    """Gives the current stream of a CUDA device, as torch's own compiled code gets it."""
    return partial(torch._C._cuda_getCurrentRawStream, index)


# Validating a weight.

no_subclass_overrides = torch._C.DisableTorchFunctionSubclass
no_dispatch_modes = torch._C._DisableTorchDispatch


def edit_count(tensor: Tensor) -> int:
    """Changes with each edit in place, except in inference mode, where torch counts none."""
    return 0 if tensor.is_inference() else tensor._version


# Activation checkpointing.

after_backward = torch.autograd.Variable._execution_engine.queue_callback


def saved_tensor_hooks() -> Any:
    """The innermost pack and unpack hooks in force, such as a checkpoint's, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


# CUDA graphs.

tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
copy_operator = torch.ops.aten._to_copy.default
linalg_check_operator = torch.ops.aten._linalg_check_errors.default
split_like = torch._utils._unflatten_dense_tensors
add_to_each = torch._foreach_add_
# What `torch.backends` shows through several Python calls each, and every replayed block reads.
KERNEL_SETTINGS: tuple[Callable[[], Any], ...] = (
    torch._C._get_deterministic_algorithms,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"),
    torch._C._get_cublas_allow_bf16_reduced_precision_reduction,
    torch._C._get_cublas_allow_fp16_reduced_precision_reduction,
)
EXTENSION_FILE = torch._C.__file__


def stop_allocating_to_pool(index: int, pool: Any) -> None:
    """After a capture that failed."""
    torch._C._cuda_endAllocateToPool(index, pool)
