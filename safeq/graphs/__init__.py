"""Replay blocks in training and generate()'s decode step as CUDA graphs."""

from safeq.graphs.installation import Graphs, install, remove

__all__ = ["Graphs", "install", "remove"]
