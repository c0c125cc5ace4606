"""Turning a quantized model and its adapters into one model, dense or quantized, all or nothing."""

from safeq.merging.layers import Mergeable
from safeq.merging.model import merge
from safeq.nn import LoraModel  # whole-model pickles from 0.2.0 look for it here

__all__ = ["LoraModel", "Mergeable", "merge"]
