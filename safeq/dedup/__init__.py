"""Computing each distinct token of a batch once.

A decoder stack runs on one row of the distinct tokens (`tokens.py`), with their own position ids,
and its outputs are spread back over the batch (`call.py`). Only the modules that mix tokens need
to know (`mixers.py`). `stack.py` decides for each call, after a check of the model (`check.py`).
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from safeq.dedup import mixers
from safeq.dedup.call import Stack
from safeq.dedup.layout import Layout
from safeq.dedup.readers import head_of, noting_labels, parameters_of
from safeq.dedup.stack import Counts, StackDedup
from safeq.nn.optimization import Method, Stacks
from safeq.report import counted

__all__ = ["Counts", "Dedup", "Layout"]

_INPUTS = {"input_ids", "attention_mask", "position_ids"}


class Dedup:
    def __init__(self, model: nn.Module, stacks: Stacks) -> None:
        self.counts = Counts()
        self._model = model
        found = ((m, _blocks_of(m, stacks)) for m in model.modules() if _is_decoder(m))
        self._stacks = {stack: blocks for stack, blocks in found if blocks}
        mixers.register()

    def methods(self) -> Iterator[Method]:
        heads = {stack: head_of(stack, self._model) for stack in self._stacks}
        for stack, blocks in self._stacks.items():
            for entry in (stack, *filter(partial(_is_around, stack), self._model.modules())):
                dedup = StackDedup(Stack(entry, stack), heads[stack], blocks[0], self.counts)
                yield Method(entry, "forward", dedup.forward)
            for mixer in mixers.mixers_in(blocks):
                yield Method(mixer, "forward", partial(mixers.forward, mixer))
        for head in dict.fromkeys(heads.values()):
            if head is not None:
                yield Method(head, "forward", partial(noting_labels, parameters_of(head)))

    def describe(self) -> Iterator[str]:
        counts = self.counts
        if not self._stacks:
            yield "Dedup is off, because the model has no causal decoder that takes position ids."
        elif counts.calls:
            yield (
                f"Dedup computed {counts.distinct:,} of {counts.total:,} tokens "
                f"({counts.distinct / counts.total:.0%}) in {counted(counts.calls, 'call')}."
            )
        elif counts.ordinary:
            yield "Dedup has saved nothing so far."
        else:
            yield "Dedup will skip a batch's padding and repeated prefixes."
        for what, reasons in (
            ("ran attention on the whole batch", counts.on_rectangle),
            ("computed the padding", counts.with_padding),
            ("took the ordinary pass", counts.ordinary),
        ):
            for reason, count in reasons.most_common():
                yield f"  {counted(count, 'call')} {what}: {reason}."


def _is_decoder(stack: nn.Module) -> bool:
    return (
        isinstance(stack, PreTrainedModel)
        and not stack.config.is_encoder_decoder
        and set(parameters_of(stack)) >= _INPUTS
    )


def _is_around(decoder: nn.Module, module: Any) -> bool:
    """Whether `module` is a multimodal model without its head."""
    return (
        decoder in module.children()
        and _is_decoder(module)
        and "text_config" in module.config.sub_configs
        and not isinstance(module, GenerationMixin)
        and type(module.config.text_config) is type(decoder.config)
    )


def _blocks_of(stack: nn.Module, stacks: Stacks) -> list[nn.Module]:
    """FSDP1 puts a wrapper around each block, which then counts as its stack."""
    lists = (child for child in stack.children() if isinstance(child, nn.ModuleList))
    callers = stack, *(item for each in lists for item in each)
    return [block for caller in callers for block in stacks.get(caller, ())]
