"""Refusing a checkpoint that lacks a part of the model, which transformers would draw at random."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedModel

from safeq.errors import CheckpointError
from safeq.private.transformers import optional_keys

# The ends of the names of the heads that peft trains in full.
HEADS = ("classifier", "score", "qa_outputs")
# What transformers keeps inside a base model for some tasks only, so sound checkpoints lack it.
_OF_A_TASK = {"pooler", "mask_token", "masked_spec_embed"}
_MOST_NAMED = 3


def refuse_missing(model: Any, held: Collection[str]) -> None:
    """Only a head may be new, and only in another class than the one that was saved."""
    same_class = type(model).__name__ in (model.config.architectures or ())
    lost = [name for name in _missing(model, held) if not _may_be_new(model, name, same_class)]
    if lost:
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        raise CheckpointError(
            f"The checkpoint lacks {', '.join(lost[:_MOST_NAMED])}{more}, which "
            f"{type(model).__name__} would draw at random. Only a new head may be missing. Save or "
            "download the checkpoint again, or check that the config and model_class are its own."
        )


def _missing(model: Any, held: Collection[str]) -> list[str]:
    """The parameters that are held under none of their names, those of ties included."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ties = getattr(model, "all_tied_weights_keys", {})
    names = defaultdict(list)
    for name, parameter in parameters.items():
        names[parameters.get(ties.get(name, name), parameter)].append(name)
    saved, optional = model.state_dict().keys(), optional_keys(model)
    absent = (group for group in names.values() if not any(name in held for name in group))
    return [
        name
        for group in absent
        for name in group
        if name in saved and not any(re.search(pattern, name) for pattern in optional)
    ]


def _may_be_new(model: Any, name: str, same_class: bool) -> bool:
    top, *steps = name.split(".")
    of_a_task = _OF_A_TASK & {top, *steps}
    is_bare = model.base_model is model  # or it has no separate body, as T5 has none
    if same_class:  # a pooler that feeds a saved head was saved with it
        return bool(of_a_task if is_bare else of_a_task - {"pooler"})
    part = getattr(model, top)
    if is_bare:
        return bool(of_a_task) or top.endswith(HEADS) or part is model.get_output_embeddings()
    inside = any(isinstance(m, PreTrainedModel) for m in getattr(part, "modules", list)())
    return bool(of_a_task) or not (inside or part is model.base_model)
