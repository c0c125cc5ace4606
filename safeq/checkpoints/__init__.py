"""Checking and converting saved checkpoints, without a GPU."""

from safeq.checkpoints.check import check_checkpoint
from safeq.checkpoints.conversion import convert

__all__ = ["check_checkpoint", "convert"]
