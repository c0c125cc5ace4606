"""Merging an adapter into its base from file to file, with the arithmetic of `safeq.merge`."""

from safeq.merging.offline.command import Outcome, merge_checkpoint

__all__ = ["Outcome", "merge_checkpoint"]
