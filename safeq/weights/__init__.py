"""Quantized weights: their formats, and how they are read and validated."""

from safeq.weights.format import Format
from safeq.weights.quantized import QuantizedWeight

__all__ = ["Format", "QuantizedWeight"]
