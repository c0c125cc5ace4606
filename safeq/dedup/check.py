"""The one-time check of a stack against its ordinary pass, on a small made-up batch.

Comparing only the end results would be blunt: rounding errors grow with depth, and the residual
stream dilutes a wrong term. So each part of each block is compared as it runs, and then passes on
the ordinary pass's output. The tokens run in reverse, so that any code which depends on their
order gets nearly all of them wrong.
"""

import contextlib
import contextvars
import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from safeq.dedup import mixers, paths
from safeq.dedup.call import Call
from safeq.dedup.contents import hooks_suspended
from safeq.dedup.layout import Layout, Placeholder, Unsupported
from safeq.dedup.tokens import Tokens
from safeq.errors import describe, let_interrupts_through
from safeq.private.torch import tree_flatten, tree_unflatten

# A letter is a token, and a dot is padding.
_BATCH = ("ab.cd.efg.hij", "ab.cd.klm.no.", "...pq.rs.tuvw", "...pq.rx.yzA.", "BCDEFG.HI....")
_CLOSE_CALLS = 4  # tokens for which rounding may have chosen another expert


class Verified(NamedTuple):
    no_paths: str | None  # why attention has to run on the rectangle
    unseeing_is_zero: bool  # for a query whose keys are all masked. Eager attention sees them all
    has_other_mixers: bool = False  # than attention


def check(stock: Callable[..., Any], call: Call, embed_first: bool) -> Verified | str:
    """It speaks for calls of the same kind. If they need the ordinary pass, it says why."""
    try:
        with _undisturbed(call.stack.entry, call.inputs.device):
            # Whoever collects outputs around this call must not get the check's.
            return contextvars.Context().run(_compare, stock, call, embed_first)
    except Unsupported as reason:
        return str(reason)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        let_interrupts_through(error)
        return f"the model does not run on a row of distinct tokens ({describe(error)})"


@contextlib.contextmanager
def _undisturbed(stack: nn.Module, device: torch.device) -> Iterator[None]:
    """Without dropout, gradients and hooks, and with nothing changed afterwards."""
    modes = [(module, module.training) for module in stack.modules()]
    # Dynamic RoPE remembers the longest batch, and a short one would make it forget.
    stateful = [m for m, _ in modes if m._buffers and not (m._parameters or m._modules)]
    tables = [(table, table.copy()) for m in stateful for table in (vars(m), m._buffers)]
    devices = [] if device.type == "cpu" else [device]
    try:
        for module, _ in modes:
            module.training = False
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices, device_type=device.type),
            hooks_suspended(stack),
        ):
            yield
    finally:
        for table, before in tables:
            table.update(before)
        for module, training in modes:
            module.training = training
        torch.clear_autocast_cache()  # its casts were made without gradients


def _compare(stock: Callable[..., Any], like: Call, embed_first: bool) -> Verified:
    call, tokens = _made_up(like, embed_first)
    placeholder = Placeholder(tokens, call.inputs.device, use_paths=False)
    comparison, attention = _Comparison(call.stack.decoder, placeholder), _Attention(len(tokens))
    mixers.attending.set(attention.attend)
    with comparison.hooked(comparison.record):
        expected = call.run(stock)
    with comparison.hooked(comparison.follow), attention.watching(call.stack.decoder):
        output = call.run_packed(stock, placeholder, embed_first)
    # Only now, so that every process has made the same calls, whatever its numbers were.
    comparison.finish(call.spread(output, placeholder.rectangle), expected)
    if attention.counts_tokens:
        raise Unsupported("attention numbers the tokens by itself")
    return Verified(attention.no_paths, attention.unseeing_is_zero, placeholder.is_padding_mask)


def _made_up(like: Call, embed_first: bool) -> tuple[Call, Tokens]:
    letters, device = np.array([list(map(ord, row)) for row in _BATCH]), like.inputs.device
    real, generator = letters != ord("."), np.random.default_rng(0)
    vocabulary = like.stack.decoder.config.vocab_size
    ids = generator.integers(vocabulary // 8, vocabulary // 2, 128)[letters]
    inputs = torch.from_numpy(ids)
    if like.kind.embeds:
        width, dtype = like.kind.embeds
        inputs = torch.from_numpy(generator.normal(0, 0.1, (*ids.shape, width))).to(dtype)
    positions, given = np.indices(ids.shape)[1], None
    if (planes := like.kind.positions) is not None:
        positions = real.cumsum(1) + 2
        given = torch.from_numpy(positions).expand(*planes, -1, -1).to(device)
    shares = not (like.kind.embeds or embed_first)
    unseeing = np.zeros_like(real)
    unseeing[2, 2] = True
    tokens = Tokens(real, ids if shares else None, positions[None], unseeing)
    tokens.reverse()
    changes = {
        "inputs": inputs.to(device),
        "mask": torch.from_numpy(real).to(device, torch.long),
        "positions": given,
        "refusal": None,
        "options": {f"output_{name}": True for name in like.kind.outputs},
    }
    return dataclasses.replace(like, **changes), tokens  # type: ignore[arg-type]


def _blocks_in(stack: nn.Module) -> list[nn.Module]:
    return [module for module in stack.modules() if isinstance(module, GradientCheckpointingLayer)]


class _Comparison:
    def __init__(self, stack: nn.Module, placeholder: Placeholder) -> None:
        self._rectangle, self._real = placeholder.rectangle, torch.tensor(placeholder.tokens.real)
        blocks = _blocks_in(stack)
        owners = (
            stack,
            *blocks,
            *mixers.mixers_in(blocks),
        )  # attention amplifies its inputs' rounding
        self._parts = {*blocks, *(part for owner in owners for part in owner.children())}
        self._recorded: defaultdict[nn.Module, deque[list[Any]]] = defaultdict(deque)
        self._wrong: list[tuple[str, Tensor]] = []  # how many tokens of each result are
        dtypes: set[Any] = {parameter.dtype for parameter in stack.parameters()}
        dtypes |= {vars(module).get("compute_dtype") for module in stack.modules()}
        kind = placeholder.rectangle.kept.device.type
        is_coarse = dtypes & {torch.float16, torch.bfloat16} or torch.is_autocast_enabled(kind)
        self._tolerance = 1 / 16 if is_coarse else 1 / 128

    @contextlib.contextmanager
    def hooked(self, hook: Callable[..., Any]) -> Iterator[None]:
        with contextlib.ExitStack() as handles:
            for part in self._parts:
                handles.enter_context(part.register_forward_hook(hook))
            yield

    def record(self, module: nn.Module, args: Any, output: Any) -> None:
        leaves = tree_flatten(output)[0]
        self._recorded[module].append([v.clone() if isinstance(v, Tensor) else v for v in leaves])

    def follow(self, module: nn.Module, args: Any, output: Any) -> Any:
        leaves, structure = tree_flatten(output)
        pairs = zip(leaves, self._recorded[module].popleft(), strict=True)
        return tree_unflatten([self._followed(module, *pair) for pair in pairs], structure)

    def _followed(self, module: nn.Module, actual: Any, expected: Any) -> Any:
        if not (isinstance(actual, Tensor) and actual.is_floating_point()):
            return actual
        rectangle, (batch, length) = self._rectangle, self._real.shape
        count = len(rectangle.kept)
        if actual.shape[:2] == (1, count) and expected.shape[:2] in ((1, length), (batch, length)):
            expected = expected.expand(batch, *expected.shape[1:])
        elif actual.shape[:1] == (count,) and len(expected) == batch * length:
            expected = expected.unflatten(0, (batch, length))
        else:  # if it is wrong, so is the part that reads it
            return actual
        spread = rectangle.spread(actual.reshape(1, count, *expected.shape[2:]))
        self._note(type(module).__name__, spread, expected, self._real)
        return rectangle.pack(expected).view_as(actual)

    def _note(self, name: str, actual: Tensor, expected: Tensor, real: Tensor) -> None:
        """Both hold a vector for each entry of `real`."""
        actual, expected = (each.reshape(*real.shape, -1).float() for each in (actual, expected))
        error, size = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
        is_right = error <= self._tolerance * size
        self._wrong.append((name, (~is_right & real.to(error.device)).sum()))

    def finish(self, actual: Any, expected: Any) -> None:
        (ours, structure), (theirs, wanted) = (tree_flatten(_plain(o)) for o in (actual, expected))
        if structure != wanted:
            raise Unsupported("the model's outputs or its cache are of a special kind")
        for a, e in zip(ours, theirs, strict=True):
            if not (a.shape == e.shape if isinstance(e, Tensor) else a == e):
                raise Unsupported("the model's outputs or its cache are of a special kind")
            if isinstance(e, Tensor) and e.shape[:2] == self._real.shape:
                self._note("the output", a, e, self._real)
            elif isinstance(e, Tensor) and e.shape[:1] == (self._real.numel(),):
                self._note("the output", a, e, self._real.flatten())
        if name := next((name for name, wrong in self._wrong if wrong > _CLOSE_CALLS), None):
            raise Unsupported(f"{name} gives other results on a row of distinct tokens")


def _plain(value: Any) -> Any:
    """An output as nested containers, which show a cache's classes, lengths and shapes."""
    if isinstance(value, Cache):
        layers = [(type(layer), vars(layer)) for layer in value.layers]
        return type(value), vars(value) | {"layers": layers}
    return {name: _plain(v) for name, v in value.items()} if isinstance(value, dict) else value


class _Attention(TorchFunctionMode):
    """Observes the attention modules, and runs them on the rectangle.

    One that numbers the tokens, as Llama 4's does, may only use the numbers in long sequences.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.no_paths: str | None = None
        self.unseeing_is_zero, self.counts_tokens = True, False
        self._count, self._is_inside = count, False

    @contextlib.contextmanager
    def watching(self, stack: nn.Module) -> Iterator[None]:
        def enter(module: nn.Module, *_: Any) -> None:
            self._is_inside = True

        def leave(module: nn.Module, *_: Any) -> None:
            self._is_inside = False

        with contextlib.ExitStack() as handles, self:
            for module in mixers.mixers_in(_blocks_in(stack)):
                handles.enter_context(module.register_forward_pre_hook(enter))
                handles.enter_context(module.register_forward_hook(leave))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._is_inside and func is torch.arange and len(result) == self._count:
            self.counts_tokens = True
        return result

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: Layout,
        options: dict[str, Any],
    ) -> Tensor:  # fmt: skip
        q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
        self.no_paths = (
            self.no_paths
            or mixers.special_option(module, options, layout)
            or paths.unsupported(q, k, v, options.get("scaling"), layout.window is not None)
        )
        output = mixers.attend_on_rectangle(module, query, key, value, layout, options)
        # In reverse, the first token is the padded position that sees no key.
        self.unseeing_is_zero &= not output[0, 0].any()
        return output
