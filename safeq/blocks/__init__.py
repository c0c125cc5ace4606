"""Wrappers around a model's blocks and stacks, for `patch`'s options `graphs` and `memory`."""

from safeq.blocks.block import checkpoint_options
from safeq.blocks.model import (
    SavedOptions,
    install,
    remove,
    without_options,
    without_recomputation,
    wrappers_in,
)
from safeq.blocks.report import describe, options_of, unused_options

__all__ = [
    "SavedOptions",
    "checkpoint_options",
    "describe",
    "install",
    "options_of",
    "remove",
    "unused_options",
    "without_options",
    "without_recomputation",
    "wrappers_in",
]

SavedOptions.__module__ = __name__  # what pickles name
