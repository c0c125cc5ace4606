"""What `safeq info` prints: versions, and the backends of each device after a trial run."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from safeq import __version__, backends, ops
from safeq.functional import lora_linear
from safeq.weights import QuantizedWeight, quantize_nearest

PACKAGES = ("torch", "triton", "bitsandbytes", "peft", "transformers")
WIDTH, RANK = 2048, 16


def versions(packages: Iterable[str] = PACKAGES) -> dict[str, str]:
    """Of safeq, Python and those of `packages` that are installed."""
    found = {"safeq": __version__, "python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def describe() -> Iterator[str]:
    yield ", ".join(f"{name} {number}" for name, number in versions().items())
    if forced := os.environ.get("SAFEQ_BACKEND"):
        yield f"SAFEQ_BACKEND forces {forced}"
    kinds: dict[str, list[torch.device]] = {}
    for index in range(torch.cuda.device_count()):
        kinds.setdefault(torch.cuda.get_device_name(index), []).append(torch.device("cuda", index))
    for name, devices in (kinds or {"torch sees no GPU": [torch.device("cpu")]}).items():
        yield f"\n{', '.join(map(str, devices))} ({name})"
        yield from _backends(devices[0])
    for sentence in backends.disabled():
        yield f"\nNote: {sentence}"


def _backends(device: torch.device) -> Iterator[str]:
    reasons = backends.availability(device)
    for backend, reason in reasons.items():
        yield f"  {backend:12} {f'no: {reason}' if reason else 'yes'}"
    yield f"  A {WIDTH} x {WIDTH} layer in bfloat16 runs on:"
    floats = torch.randn(WIDTH, WIDTH, device=device)
    formats: dict[str, Any] = {"4-bit": "nf4", "int8": "int8"}
    for name, kind in formats.items():
        weight = quantize_nearest([floats], floats.shape, kind, True, floats.dtype)
        if sum(reason is None for reason in reasons.values()) > 1:  # more than torch
            _try_kernels(weight, device)
        yield f"    {name:6}{ops.describe_plans(weight, torch.bfloat16)}"


def _try_kernels(weight: QuantizedWeight, device: torch.device) -> None:
    """A kernel that does not compile, or is wrong, is only disabled on its first use."""
    for rows in (1, WIDTH):
        x, A, B = (
            torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
            for shape in [(rows, WIDTH), (RANK, WIDTH), (WIDTH, RANK)]
        )
        lora_linear(x, weight, A, B, 1.0).sum().backward()
