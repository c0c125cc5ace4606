"""All merging: in place, into a new model, and in `offline` from file to file."""

from safeq.merging.model import merge

__all__ = ["merge"]
