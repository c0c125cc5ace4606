"""The private names of other libraries that safeq uses: one module for each library.

A release may drop any of them. The feature that needs it then goes, and the report says so.
Other code uses only the names in a module's `IN_PLACE`: those that a subclass overrides, or that
a layer reads on every call.
"""

import re
from importlib import import_module, util
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

MISSING: dict[str, str] = {}  # for each name that has gone, what safeq does without it

# The features that need several names. A name that several features need joins their sentences.
NO_PATCH = "safeq.patch refuses every model."
NO_FUSION = "Adapters run through peft's own forward, which is slower."
NO_GRAPHS = "Models run eagerly, without CUDA graphs."
NO_BUDGET = "patch(memory=...) recomputes every checkpointed block."
NO_MERGE = "safeq.merge and merge_and_unload refuse every model."
NO_LOAD = "safeq.load refuses every model."
NO_EXPERTS = "safeq does not run 4-bit experts."


def look_up(module: str, name: str, *, instead: Any, without: str) -> Any:
    """`module.name`, or else `instead`, which must be safe. `without` says what that costs."""
    try:
        return attrgetter(name)(import_module(module))
    except (ImportError, AttributeError):
        MISSING[f"{module}.{name}"] = without
        return instead


def expect(owner: Any, *names: str, without: str) -> bool:
    """Whether a module, a class or an instance still has all of these attributes."""
    if isinstance(owner, ModuleType):
        place = owner.__name__
    else:
        cls = owner if isinstance(owner, type) else type(owner)
        place = f"{cls.__module__}.{cls.__name__}"
    lost = {f"{place}.{name}": without for name in names if not hasattr(owner, name)}
    MISSING.update(lost)
    return not lost


def expect_in_source(library: str, files: str, name: str, *, without: str) -> bool:
    """The same for an attribute that a library sets only as it runs, so that no object shows it.

    `files` is a pattern within its folder. They are read, not imported.
    """
    spec: Any = util.find_spec(library)
    sources = (path.read_text("utf-8") for path in Path(spec.origin).parent.glob(files))
    found = any(re.search(rf"{name}\b", source) for source in sources)
    if not found:
        MISSING[f"{library}.{name}"] = without
    return found


def obstacle(feature: str) -> str | None:
    """Why a feature has gone, if it has."""
    if lost := [name for name, cost in MISSING.items() if feature in cost]:
        return f"the installed libraries no longer have {', '.join(lost)}"
    return None


def require(feature: str) -> None:
    if reason := obstacle(feature):
        raise RuntimeError(
            f"{feature.removesuffix('.')}, since {reason}. Upgrade safeq, or go back to an "
            "earlier release of that library."
        )
