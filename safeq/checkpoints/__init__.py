"""Checking and converting saved checkpoints, without a GPU."""

from safeq.checkpoints.conversion import convert
from safeq.checkpoints.inspection import check_checkpoint

__all__ = ["check_checkpoint", "convert"]
