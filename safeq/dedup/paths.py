"""Attention of each row's own queries to its whole path: causal, from the bottom right.

All tensors are [tokens, heads, head size].
"""

import functools
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl
from torch.nn.functional import scaled_dot_product_attention

from safeq.dedup.layout import Layout, Placeholder, repeat
from safeq.dedup.tokens import Tokens
from safeq.errors import describe, let_interrupts_through


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: Any) -> Tensor:
    return (_in_one_call if query.is_cuda else _row_by_row)(query, key, value, layout, scale)


def unsupported(query: Tensor, key: Tensor, value: Tensor, scale: Any, window: bool) -> str | None:
    """Why `attend` cannot take such operands on their device. It may run the self-test."""
    if not query.is_cuda:
        return None
    dtype = _dtype(query)
    if dtype not in (torch.float16, torch.bfloat16) or query.shape[2] != value.shape[2]:
        return "variable-length attention needs 16 bits, and heads of one size"
    if torch.cuda.get_device_capability(query.device) < (8, 0):
        return "variable-length attention needs an Ampere GPU or later"
    if not torch.backends.cuda.flash_sdp_enabled():
        return "torch's FlashAttention is turned off"
    if current_flash_attention_impl():  # some crash on empty sequences, even in the self-test
        return "another release of FlashAttention has replaced torch's"
    heads = query.shape[1] // key.shape[1]
    return _self_test(query.device, dtype, heads, query.shape[2], scale, window)


def _along_paths(layout: Layout, *tensors: Tensor) -> list[Tensor]:
    assert layout.paths is not None
    keys = layout.paths.keys
    return [tensor if keys is None else repeat(tensor, keys) for tensor in tensors]


def _row_by_row(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: Any) -> Tensor:
    assert layout.origin is not None
    tokens, window = layout.origin.tokens, layout.window
    lengths = [len(path) for path in tokens.paths]

    def rows(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
        parts = tensor.split([*sizes, len(tensor) - sum(sizes)])[:-1]
        return [part.transpose(0, 1)[None] for part in parts]

    keys, values = (rows(each, lengths) for each in _along_paths(layout, key, value))
    outputs = []
    for q, k, v in zip(rows(query, tokens.own), keys, values, strict=True):
        own, length, visible = q.shape[2], k.shape[2], None
        if own < length or (window and window < length):
            visible = q.new_ones(own, length, dtype=torch.bool).tril(length - own)
            visible = visible.triu(length - own - window + 1) if window else visible
        output = scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    rest = outputs[0].new_zeros(len(query) - sum(tokens.own), *outputs[0].shape[1:])
    return torch.cat([*outputs, rest])


def _in_one_call(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: Any) -> Tensor:
    """FlashAttention gives zeros for queries without keys, and for the gradient of unseen keys."""
    from torch.nn.attention.varlen import varlen_attn  # registers operators with the compiler

    assert layout.paths is not None
    _, query_offsets, key_offsets, most_queries, most_keys = layout.paths
    dtype, known = _dtype(query), _parameters(varlen_attn)
    options: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in known else {}
    if "window_size" in known:
        options |= {"scale": scale, "window_size": ((layout.window or 0) - 1, 0)}
    elif layout.window is None and scale in (None, query.shape[2] ** -0.5):
        options["is_causal"] = True
    else:
        raise NotImplementedError("this release of torch takes neither a window nor a scale")
    key, value = _along_paths(layout, key.to(dtype), value.to(dtype))
    offsets = query_offsets.to(query.device), key_offsets.to(query.device)
    output = varlen_attn(query.to(dtype), key, value, *offsets, most_queries, most_keys, **options)
    assert isinstance(output, Tensor)
    return output


@functools.cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _dtype(query: Tensor) -> torch.dtype:
    """Autocast does not know the operator."""
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype


@functools.cache
def _self_test(
    device: torch.device, dtype: torch.dtype, heads: int, size: int, scale: Any, window: bool
) -> str | None:
    """The kernel against the loop in float64, both ways, on a layout as a graph would pad it."""
    ids, real = np.arange(600).reshape(3, 200), np.arange(200) < np.array([[200], [170], [5]])
    ids[1, :140] = ids[0, :140]  # more than one tile of the kernel
    tokens = Tokens(real, ids, np.zeros_like(ids)[None], np.zeros_like(real))
    generator, count = torch.Generator().manual_seed(0), 256

    def results(layout: Any, operands: list[Tensor], function: Any) -> list[Tensor]:
        inputs = [operand.clone().requires_grad_() for operand in operands[:3]]
        output = function(*inputs, layout, scale)
        gradients = torch.autograd.grad(output, inputs, operands[3])
        return [result.detach().cpu().double() for result in (output, *gradients)]

    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cuda", enabled=False),
            # A checkpoint around the whole model must not count what is saved here.
            torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t),
        ):
            shapes = [(count, each, size) for each in (2 * heads, 2, 2, 2 * heads)]
            drawn = [torch.randn(shape, generator=generator, device="cpu") for shape in shapes]
            drawn[0] *= size**-0.5 / (scale or size**-0.5)  # so that no softmax is flat or peaked
            here, there = (
                Placeholder(tokens, each, True).as_causal_mask(6 if window else None)
                for each in (torch.device("cpu"), device)
            )
            exact = results(here, [each.to(dtype).double() for each in drawn], _row_by_row)
            form, tensors = there.padded(count, int)
            actual = results(form.filled(tensors), [t.to(device, dtype) for t in drawn], attend)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        let_interrupts_through(error)
        return f"variable-length attention raised {describe(error)}"
    limit = 4 * torch.finfo(dtype).eps
    if all((a - e).norm() <= limit * e.norm() for a, e in zip(actual, exact, strict=True)):
        return None
    return "variable-length attention failed its self-test"
