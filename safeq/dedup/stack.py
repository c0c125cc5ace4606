"""Deciding, call by call, whether a decoder stack runs on the distinct tokens."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.attention import current_flash_attention_impl

from safeq.backends.device import capturing
from safeq.dedup import mixers
from safeq.dedup.call import CACHES, Call, Stack, decided, is_decided
from safeq.dedup.check import Verified, check
from safeq.dedup.contents import Contents, has_dropout, other_reader
from safeq.dedup.layout import Placeholder, Unsupported
from safeq.dedup.readers import READS_PADDING, Callers, PaddingGradients, parameters_of
from safeq.dedup.tokens import Array, Tokens
from safeq.private.torch import dispatch_modes, is_sharded, jit_tracing, transforms_active
from safeq.private.transformers import attention_name

MOST_DISTINCT = 0.9  # above this share, moving the tokens may cost what it saves
_LITTLE_TO_GAIN = "the batch has little padding and repetition"
_SAMPLES = "equal rows get their own dropout masks"


@dataclasses.dataclass
class Counts:
    """`distinct` and `total` count the tokens of the deduplicated calls."""

    calls: int = 0
    distinct: int = 0
    total: int = 0
    ordinary: Counter[str] = dataclasses.field(default_factory=Counter)  # by reason
    on_rectangle: Counter[str] = dataclasses.field(default_factory=Counter)
    with_padding: Counter[str] = dataclasses.field(default_factory=Counter)


class HostBatch(NamedTuple):
    real: Array
    ids: Array | None
    positions: Array
    read: Array


class StackDedup:
    def __init__(
        self, stack: Stack, head: nn.Module | None, block: nn.Module, counts: Counts
    ) -> None:
        self._stack, self._head, self._block, self._counts = stack, head, block, counts
        self._names = parameters_of(stack.entry)
        self._checks: dict[Hashable, dict[Hashable, Verified | str]] = {}
        self._gradients = PaddingGradients()

    def forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # after a graph break, each frame is compiled apart
            return stock(*args, **kwargs)
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        has_cache = any(arguments.get(name) is not None for name in CACHES)
        if has_cache or is_decided() or (callers := Callers()).is_generation:
            return stock(*args, **kwargs)  # the report leaves these out
        try:
            if len(arguments) != len(args) + len(kwargs):
                raise Unsupported("the call's arguments do not fit the stack's")
            call = Call.of(self._stack, self._names, arguments)
            if not self._is_for_the_decoder(call):
                return self._deduplicated(stock, call, callers)
        except Unsupported as reason:
            self._counts.ordinary[str(reason)] += 1
        else:
            return stock(*args, **kwargs)
        with decided():
            return stock(*args, **kwargs)

    def _is_for_the_decoder(self, call: Call) -> bool:
        """With images, the decoder can still drop padding. Under FSDP only one of them checks."""
        is_around = self._stack.entry is not self._stack.decoder
        return is_around and bool(call.refusal or call.kind.embeds or is_sharded(self._block))

    def _deduplicated(self, stock: Callable[..., Any], call: Call, callers: Callers) -> Any:
        device, (batch, length) = call.inputs.device, call.inputs.shape[:2]
        if dispatch_modes() or transforms_active() or jit_tracing() or capturing(device):
            raise Unsupported("the call is being traced or captured")
        # Under FSDP a check talks to the other processes, so no batch may decide when it runs.
        known = self._verified(stock, call) if is_sharded(self._block) else None
        if call.refusal or (call.mask is None and (batch == 1 or call.kind.embeds)):
            raise Unsupported(call.refusal or _LITTLE_TO_GAIN)
        host, keeps_padding = self._to_host(call, callers), self._keeps_padding(call, callers)
        wanted = ~host.real if keeps_padding else host.read & ~host.real
        tokens = _worth_it(Tokens(host.real, host.ids, host.positions, wanted))
        # SimCSE, R-Drop and Monte Carlo dropout repeat a row in order to get another sample.
        if tokens.has_equal_rows and has_dropout(self._stack.decoder):
            host = host._replace(ids=None)
            tokens = _worth_it(Tokens(host.real, None, host.positions, wanted), _SAMPLES)

        contents, verified = known or self._verified(stock, call)
        if contents.watched or isinstance(verified, str):
            raise Unsupported(contents.watched or verified)
        unread = ~host.real & ~wanted
        # The check has several rows, and transformers 5.6's recurrent layers ignore a lone mask.
        if verified.has_other_mixers and batch == 1 and (unread[:, :-1] & ~unread[:, 1:]).any():
            raise Unsupported("a single row has padding before a token")
        if unread.any() and self._has_unknown_loss(call, callers):
            self._counts.ordinary["its gradients show whether the loss reads the padding"] += 1
            output = call.run(stock)
            self._gradients.watch(output[0], unread, is_skipped=False)
            return call.as_asked(output)

        embed_first = contents.embedding_is_hooked and not call.kind.embeds
        if embed_first or (tokens.computes_padding and not verified.unseeing_is_zero):
            if not verified.unseeing_is_zero:
                wanted = wanted | wanted.any(1, keepdims=True)
            ids = None if embed_first else host.ids
            tokens = _worth_it(Tokens(host.real, ids, host.positions, wanted))
        no_paths = verified.no_paths
        if tokens.padding_sees_keys or (tokens.computes_padding and not verified.unseeing_is_zero):
            no_paths = no_paths or "padded positions are read"

        placeholder = Placeholder(tokens, device, use_paths=not no_paths)
        output = call.run_packed(stock, placeholder, embed_first)
        output = call.spread(output, placeholder.rectangle)
        self._gradients.watch(output[0], unread, is_skipped=True)

        counts = self._counts
        counts.calls, counts.total = counts.calls + 1, counts.total + batch * length
        counts.distinct += len(tokens) - 1
        if no_paths:
            counts.on_rectangle[no_paths] += 1
        if keeps_padding and tokens.computes_padding:
            counts.with_padding[keeps_padding] += 1
        return call.as_asked(output)

    def _has_unknown_loss(self, call: Call, callers: Callers) -> bool:
        is_unseen = self._gradients.are_nonzero is None
        return self._is_training() and is_unseen and not callers.know_what_is_read(self._head, call)

    def _is_training(self) -> bool:
        return self._stack.decoder.training and torch.is_grad_enabled()

    def _keeps_padding(self, call: Call, callers: Callers) -> str | None:
        """Diffusion models, for one, read a text encoder's states at padded positions."""
        if self._head is None:
            return "the model has no head that is known to ignore it"
        if "hidden_states" in call.kind.outputs:
            return "the call asks for every layer's hidden states"
        if self._gradients.are_nonzero:
            return READS_PADDING
        if callers.is_checkpointed:  # what safeq learns in between must not change a recomputation
            return "a checkpoint is around the model"
        is_unseen = self._gradients.are_nonzero is None and not self._is_training()  # a teacher
        if is_unseen and callers.have_own_loss():
            return "a trainer's own loss may read it"
        if not (callers.is_through_the_head or callers.have_labels(call)):
            return "the decoder is called without its head"
        return other_reader(self._head, self._stack)

    def _verified(self, stock: Callable[..., Any], call: Call) -> tuple[Contents, Verified | str]:
        (entry, decoder), kind, device = self._stack, call.kind, call.inputs.device
        config, contents = mixers.original(decoder.config), Contents.of(entry)
        sharded = is_sharded(self._block)
        if reason := mixers.replaced_attention(config) or (not sharded and contents.watched):
            return contents, reason
        embed_first = contents.embedding_is_hooked and not kind.embeds
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        flash = torch.backends.cuda.flash_sdp_enabled(), current_flash_attention_impl()
        surroundings = device, autocast, decoder.dtype, flash
        common = contents.code, attention_name(config), surroundings, kind.cache, kind.outputs
        checks, inputs = self._checks.setdefault(common, {}), (kind, embed_first)
        if inputs not in checks:
            if sharded and checks:  # the other processes may not have such inputs now
                return contents, "under FSDP, only inputs of the first call's kind are checked"
            checks[inputs] = check(stock, call, embed_first)
        return contents, checks[inputs]

    def _to_host(self, call: Call, callers: Callers) -> HostBatch:
        """All in one copy, which is the only wait for the device."""
        (batch, length), mask = call.inputs.shape[:2], call.mask
        if mask is not None and mask.is_floating_point():
            mask = mask.abs().ceil()
        has_reader = mask is not None and self._head is not None
        tensors = {
            "mask": mask,
            "ids": None if call.kind.embeds else call.inputs,
            "positions": call.positions,
            "read": callers.read_positions(self._head, call) if has_reader else None,
            "evidence": self._gradients.take_evidence(),
        }
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        parts = [each.flatten().to(call.inputs.device, torch.long) for each in given.values()]
        ends = np.cumsum([len(part) for part in parts])
        values = dict(zip(given, np.split(torch.cat(parts).cpu().numpy(), ends[:-1]), strict=True))

        if "evidence" in values:
            self._gradients.learn(bool(values["evidence"]))
        real = values.get("mask", np.ones(batch * length)).reshape(batch, length)
        if not (((real == 0) | (real == 1)).all() and real.any()):
            raise Unsupported("the attention mask is not a 2D padding mask")
        rows = 1 if call.positions is None else call.positions.shape[-2]
        positions = values.get("positions", np.arange(length)).reshape(-1, rows, length)
        if real.all() and (np.diff(positions[0]) != 1).any():
            raise Unsupported("the rows are packed")
        ids = values["ids"].reshape(real.shape) if "ids" in values else None
        read = values.get("read", np.zeros(real.size)).reshape(real.shape) != 0
        positions = np.broadcast_to(positions, (len(positions), batch, length))
        return HostBatch(real != 0, ids, positions, read)


def _worth_it(tokens: Tokens, reason: str = _LITTLE_TO_GAIN) -> Tokens:
    if len(tokens) > MOST_DISTINCT * tokens.real.size:
        raise Unsupported(reason)
    return tokens
