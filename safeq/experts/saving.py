"""Keeping `save_pretrained` from rearranging packed bytes."""

import re
from collections.abc import Collection
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

from safeq.experts.interface import STACK_NAMES
from safeq.private.transformers import CONVERSIONS


def builds_stacks(conversion: Any) -> bool:
    return conversion.target_patterns[0].rpartition(".")[2] in STACK_NAMES


def save_as_they_are(model: Any, names: Collection[str]) -> None:
    """Drop the conversions that produce the named parameters.

    Saving runs those of the last load backwards, or else the architecture's. They would split a
    stack by expert, as if its packed bytes were matrices.
    """
    conversions = vars(model).get(CONVERSIONS)
    if conversions is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [c for c in usual if not isinstance(c, PrefixChange)]

    def produces_any(conversion: Any) -> bool:
        if not (isinstance(conversion, WeightConverter) or builds_stacks(conversion)):
            return False
        patterns = [target.replace("*", ".*") for target in conversion.target_patterns]
        return any(re.search(pattern, name) for pattern in patterns for name in names)

    vars(model)[CONVERSIONS] = [c for c in conversions if not produces_any(c)]
