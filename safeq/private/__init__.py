"""The private names of other libraries that safeq uses: one module for each library.

A release may drop any of them. The feature that needs it then goes, and the report says so.
"""

import importlib
from operator import attrgetter
from typing import Any

MISSING: dict[str, str] = {}  # for each name that has gone, what safeq does without it


def look_up(module: str, name: str, *, instead: Any, without: str) -> Any:
    """`module.name`, or else `instead`, which must be safe. `without` says what that costs."""
    try:
        return attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        MISSING[f"{module}.{name}"] = without
        return instead
