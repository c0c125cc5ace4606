"""The hardware and the versions that a run's figures belong to."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from safeq import info


def describe(device: torch.device) -> dict[str, Any]:
    versions = info.versions([*info.PACKAGES, "unsloth", "liger_kernel"])
    host = f"{_processor()}, {os.cpu_count()} cores"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else host
    return {"device": device.type, "name": name, "host": host, "versions": versions}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else platform.machine()
