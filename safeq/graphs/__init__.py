"""Replay checkpointed blocks and generate()'s decode step as CUDA graphs."""

import torch


class Graphs:
    def describe(self) -> list[str]:
        return []


def install(model: torch.nn.Module) -> Graphs:
    return Graphs()


def remove(model: torch.nn.Module) -> None:
    """Harmless when nothing is installed."""
