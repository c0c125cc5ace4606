"""Saving an adapter while it is merged.

Beside the adapter, peft saves a targeted embedding and head, and biases that were trained. If those
held the merged adapter, loading the file would apply it twice.
"""

import copy
import functools
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from torch import Tensor

from safeq.nn.merge_steps import base_of, base_prefix, is_adapter_layer
from safeq.nn.mixins import Mixin


class SavesUnmerged(Mixin):
    """For `PeftModel` and its subclasses."""

    @staticmethod
    def applies_to(stock: type) -> bool:
        return issubclass(stock, PeftModel)

    @functools.wraps(PeftModel.save_pretrained)
    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("state_dict") is not None:
            kwargs["state_dict"] = _without_merges(self, kwargs["state_dict"])
        super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        # Any other reader wants the merged weights, and peft has no hook that tells the two apart.
        frame: Any = inspect.currentframe()
        for_adapter = frame.f_back.f_code is get_peft_model_state_dict.__code__
        del frame  # or it would refer to itself, and keep the tensors until the next collection
        return _without_merges(self, state) if for_adapter else state


def _without_merges(model: Any, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """`state`, in which all that peft may save has its values from before the merge."""
    layers = {n: m for n, m in model.named_modules() if is_adapter_layer(m) and m.merged}
    if not layers:
        return state
    embeddings = []
    with suppress(AttributeError, NotImplementedError):  # not every model has them
        embeddings.append(model.get_input_embeddings())
        embeddings.append(model.get_output_embeddings())
    saves_biases = any(getattr(c, "bias", "none") != "none" for c in model.peft_config.values())
    unmerged: dict[str, Any] = {}
    for path, layer in layers.items():
        whole, biased = layer in embeddings, getattr(base_of(layer), "bias", None) is not None
        if whole or (saves_biases and biased):
            twin = copy.deepcopy(layer)
            twin.unmerge()
            tensors = base_of(twin).state_dict(prefix=f"{path}.{base_prefix(layer)}")
            unmerged |= {key: t for key, t in tensors.items() if whole or key.endswith(".bias")}
    return {key: unmerged.get(key, tensor) for key, tensor in state.items()}
