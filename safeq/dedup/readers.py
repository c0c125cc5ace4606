"""Who reads a stack's output, and so which padded positions have to be computed."""

import inspect
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import GenerationMixin
from transformers.modeling_layers import GenericForSequenceClassification

from safeq.dedup.call import Call
from safeq.dedup.layout import send
from safeq.dedup.tokens import Array
from safeq.private.torch import is_batched_gradient

READS_PADDING = "the loss reads padded positions that no labels name"
_LABELS = ("labels", "shift_labels")
# Their trainers and their replacements of a model's `forward` keep the labels to themselves.
_TRAINERS = ("trl.", "transformers.trainer", "liger_kernel.")
_labels: ContextVar[dict[str, Any]] = ContextVar("labels")


def head_of(stack: nn.Module, model: nn.Module) -> nn.Module | None:
    """The innermost model around the stack, if it is one whose use of padding is known."""
    kinds = GenerationMixin, GenericForSequenceClassification
    heads = [m for m in model.modules() if isinstance(m, kinds) and stack in m.modules()]
    return heads[-1] if heads else None


def parameters_of(module: nn.Module) -> list[str]:
    """Those of its class's `forward` that may be given by position."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def noting_labels(names: list[str], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of the `forward` of a model with a head, whose stack never sees the labels."""
    token = _labels.set(dict(zip(names, args, strict=False)) | kwargs)
    try:
        return stock(*args, **kwargs)
    finally:
        _labels.reset(token)


class Callers:
    """What the functions that led to this call say about it."""

    def __init__(self) -> None:
        self.is_generation = self.is_checkpointed = False
        self.is_through_the_head = _labels.get(None) is not None
        self._of_model, self._of_trainers = _labels.get({}), list[dict[str, Any]]()
        self._loss_is_from: str | None = None  # the module of the innermost `compute_loss`
        frame = inspect.currentframe()
        while frame is not None:
            module = frame.f_globals.get("__name__") or ""
            if self._loss_is_from is None and frame.f_code.co_name == "compute_loss":
                self._loss_is_from = module
            if module.startswith("transformers.generation."):
                self.is_generation = True
            elif module == "torch.utils.checkpoint":
                self.is_checkpointed = True
            elif module.startswith(_TRAINERS) and _computes_loss(frame.f_code):
                self._of_trainers.append({name: frame.f_locals.get(name) for name in _LABELS})
            frame = frame.f_back

    def have_labels(self, call: Call) -> bool:
        return any(_labels_in(each, call) for each in (self._of_model, *self._of_trainers))

    def have_own_loss(self) -> bool:
        """A trainer's subclass may add a term over all logits, as distillation often does."""
        return self._loss_is_from is not None and not self._loss_is_from.startswith(_TRAINERS)

    def know_what_is_read(self, head: Any, call: Call) -> bool:
        is_known = self.have_labels(call) and not self.have_own_loss()
        return is_known or not isinstance(head, GenerationMixin)

    def read_positions(self, head: Any, call: Call) -> Tensor:
        """[batch, length]. Only its padded positions matter."""
        assert call.mask is not None
        shape, device = call.mask.shape, call.mask.device
        if not isinstance(head, GenerationMixin):  # a classifier finds its token by the ids
            last = torch.full((shape[0], 1), shape[1] - 1, device=device)
            padding, columns = head.config.get_text_config().pad_token_id, _columns(call.mask)
            if padding is not None and not call.kind.embeds:
                last = (columns * (call.inputs.to(device) != padding)).argmax(1, keepdim=True)
            return columns == last

        def read_by(arguments: dict[str, Any]) -> list[Tensor]:
            return [
                pad(labels[:, shift:].to(device) != -100, (0, shift))
                for shift, labels in _labels_in(arguments, call)
            ]

        # Without labels, a loss may well predict every real token from the position before it.
        reads = read_by(self._of_model) or [pad(call.mask[:, 1:] != 0, (0, 1))]
        reads += (read for arguments in self._of_trainers for read in read_by(arguments))
        return reads[0] if len(reads) == 1 else torch.stack(reads).any(0)


class PaddingGradients:
    """A loop may compute its loss from the logits. Its gradients then show what it has read."""

    def __init__(self) -> None:
        self.are_nonzero: bool | None = None  # until a backward pass has been seen
        self._evidence: Tensor | None = None  # on the device, until a call waits anyway
        self._has_skipped = False

    def watch(self, hidden_states: Tensor, unread: Array, is_skipped: bool) -> None:
        """`unread` marks the padded positions that no loss is expected to read."""
        if not (hidden_states.requires_grad and unread.any()):
            return
        self._has_skipped |= is_skipped
        positions = send(unread, hidden_states.device)

        def note(gradient: Tensor | None) -> None:
            if gradient is not None and not is_batched_gradient(gradient):
                # Loss scaling may have made it overflow.
                sizes = torch.linalg.vector_norm(gradient.detach(), torch.inf, -1)
                found = (sizes.nan_to_num(0, 0, 0) * positions).any()
                self._evidence = found if self._evidence is None else found | self._evidence

        hidden_states.register_hook(note)  # type: ignore[no-untyped-call]

    def take_evidence(self) -> Tensor | None:
        evidence, self._evidence = self._evidence, None
        return evidence

    def learn(self, found: bool) -> None:
        if found and self._has_skipped and not self.are_nonzero:
            warnings.warn(
                f"The last step's gradients show that {READS_PADDING}, which safeq had not "
                "computed. From now on it computes them. To have them from the first step, use "
                "safeq.patch(model, dedup=False).",
                stacklevel=2,
            )
        self.are_nonzero = found or bool(self.are_nonzero)


def _labels_in(arguments: dict[str, Any], call: Call) -> list[tuple[int, Tensor]]:
    """Each with the distance from the position that predicts it."""
    pairs = zip((1, 0), map(arguments.get, _LABELS), strict=True)
    shape = call.inputs.shape[:2]
    return [(shift, it) for shift, it in pairs if isinstance(it, Tensor) and it.shape == shape]


def _computes_loss(code: CodeType) -> bool:
    """Reading a frame's variables keeps them alive until it ends, so loops are left alone."""
    return "labels" in code.co_varnames and ("loss" in code.co_name or "forward" in code.co_name)


def _columns(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device)
