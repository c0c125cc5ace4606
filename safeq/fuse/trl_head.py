"""TRL's own output head, on the labelled positions alone.

TRL's trainers replace a model's `forward` with one that scores the labels in chunks. On a GPU it
leaves out the positions without a label, but on a CPU it scores them all, which is most of a step.
So on a CPU it is given the labelled positions as one row, and its results are spread back.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from safeq.nn.hooks import detached
from safeq.nn.libraries import defining_module
from safeq.nn.optimization import Method
from safeq.report import counted

# Any other argument of a batch's shape may be one that the head reads position by position.
_KNOWN = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels"}
_SWITCHES = {"fused_lm_head", "shift_labels"}


class TrlHead:
    def __init__(self, model: nn.Module, attach: Callable[[Method], None]) -> None:
        """A trainer usually comes after `patch`, so its `forward` is found in the first call."""
        self._attach = attach
        self._forwards: dict[Any, Any] = dict.fromkeys(filter(_has_backbone, model.modules()))
        self.calls = self.labelled = self.positions = 0

    def methods(self) -> Iterable[Method]:
        return [Method(m.base_model, "forward", partial(self._find, m)) for m in self._forwards]

    def describe(self) -> Iterator[str]:
        if self.calls:
            yield (
                f"TRL's head scored {self.labelled:,} of {self.positions:,} positions in "
                f"{counted(self.calls, 'call')}."
            )

    def _find(self, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        forward = detached(vars(model).get("forward"))
        is_new = forward is not self._forwards[model]
        if is_new and _is_trls(forward) and model.device.type == "cpu":
            self._forwards[model] = forward
            self._attach(Method(model, "forward", partial(self._forward, forward)))
        return stock(*args, **kwargs)

    def _forward(
        self, trls: MethodType, stock: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not (kwargs.get("fused_lm_head") and _is_plain(kwargs)):
            return stock(*args, **kwargs)
        targets = kwargs["labels"][:, 1:]
        labelled = targets != -100
        if not labelled.any():
            return stock(*args, **kwargs)
        row = targets[labelled][None]
        model = _WithLabelledStates(trls.__self__, labelled)
        outputs = trls.__func__(model, *args, **kwargs | {"shift_labels": row})
        for name, value in list(outputs.items()):
            if isinstance(value, Tensor) and value.shape[:2] == row.shape:
                spread = value.new_zeros(*labelled.shape, *value.shape[2:])  # as TRL leaves them
                outputs[name] = spread.index_put((labelled,), value[0])
        self.calls += 1
        self.labelled += row.numel()
        self.positions += labelled.numel()
        return outputs


class _WithLabelledStates:
    """The model, but its backbone returns one row of the hidden states that predict a label."""

    def __init__(self, model: Any, labelled: Tensor) -> None:
        self._model, self._labelled = model, labelled

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def base_model(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = copy.copy(self._model.base_model(*args, **kwargs))  # a hook may have kept them
        outputs.last_hidden_state = outputs.last_hidden_state[:, :-1][self._labelled][None]
        return outputs


def _has_backbone(module: nn.Module) -> bool:
    is_model = isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin)
    return is_model and module.base_model is not module


def _is_trls(forward: Any) -> bool:
    function: Any = getattr(forward, "__func__", None)
    is_from_trl = defining_module(function).startswith("trl.")
    return is_from_trl and set(function.__code__.co_varnames) >= _SWITCHES


def _is_plain(arguments: dict[str, Any]) -> bool:
    """Whether the labels are on the CPU, and are all that the head reads of the batch."""
    batched = {k: v for k, v in arguments.items() if isinstance(v, Tensor) and v.ndim > 1}
    return "labels" in batched and batched["labels"].is_cpu and batched.keys() <= _KNOWN
