"""A layer benchmark's case, and the label that spells it out in tables and result files."""

import re
from typing import NamedTuple

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Precision(NamedTuple):
    inputs: torch.dtype
    compute: torch.dtype
    adapter: torch.dtype
    autocast: bool = False


PRECISIONS = {
    "bf16": Precision(BF16, BF16, BF16),
    "fp16": Precision(FP16, FP16, FP16),
    "mixed": Precision(BF16, BF16, FP32),  # peft's float32 adapters, as generation meets them
    "autocast": Precision(BF16, BF16, FP32, autocast=True),
    "prepared": Precision(FP32, BF16, FP32, autocast=True),  # prepare_model_for_kbit_training
    "fp32": Precision(FP32, FP32, FP32),  # BitsAndBytesConfig's default
}
# Bytes a weight, scales included. "nf4" is double-quantized, "nf4-single" and "fp4" are not.
FORMATS = {"nf4": 0.5 + 1 / 64, "nf4-single": 0.5 + 4 / 64, "fp4": 0.5 + 4 / 64, "int8": 1.0}
LAYER_GROUPS = ["forward", "training", "dequantize", "host", "merge"]
# One block's experts. A case's sizes are the model's width and an expert's; its rows are tokens.
EXPERT_GROUPS = ["experts-forward", "experts-training"]
HELD_OUT = "held-out"
LABEL = re.compile(
    rf"(\S+) (\d+)>(\d+)( bias)? ({'|'.join(FORMATS)}) ({'|'.join(PRECISIONS)})"
    r"(?: r(\d+))?(?: p(0\.\d+))?( lora_linear)?(?: x(\d+))?"
)


class Case(NamedTuple):
    group: str
    model: str
    in_features: int
    out_features: int
    bias: bool = False
    format: str = "nf4"
    precision: str = "bf16"
    rank: int = 0  # 0: a bare layer
    dropout: float = 0.0
    functional: bool = False  # safeq runs `lora_linear`, not a patched layer
    rows: int = 0

    @property
    def label(self) -> str:
        words = [
            f"{self.model} {self.in_features}>{self.out_features}",
            "bias" if self.bias else "",
            f"{self.format} {self.precision}",
            f"r{self.rank}" if self.rank else "",
            f"p{self.dropout}" if self.dropout else "",
            "lora_linear" if self.functional else "",
            f"x{self.rows}" if self.rows else "",
        ]
        return " ".join(filter(None, words))

    @classmethod
    def parse(cls, group: str, label: str) -> "Case":
        match = LABEL.fullmatch(label)
        if match is None:
            raise ValueError(f"{label!r} is not a case like '8B 4096>14336 nf4 bf16 r16 x32'")
        model, k, n, bias, form, precision, rank, dropout, functional, rows = match.groups()
        adapter = int(rank or 0), float(dropout or 0), bool(functional)
        layer = model, int(k), int(n), bool(bias), form, precision
        return cls(group, *layer, *adapter, int(rows or 0))

    @property
    def dtypes(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def weights(self) -> int:
        return self.in_features * self.out_features

    @property
    def bytes_moved(self) -> float:
        """The least that a call reads of its own weight and writes to its own output."""
        if self.group == "copy":
            return 2 * self.weights * self.dtypes.compute.itemsize
        written = self.weights if self.group == "dequantize" else self.rows * self.out_features
        return self.weights * FORMATS[self.format] + written * self.dtypes.compute.itemsize
