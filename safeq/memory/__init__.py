"""Spend spare memory on activations, so that checkpointed blocks need not be recomputed."""

from safeq.memory.budget import Budget, BudgetedCheckpoint, check_share, install, remove

__all__ = ["Budget", "BudgetedCheckpoint", "check_share", "install", "remove"]
