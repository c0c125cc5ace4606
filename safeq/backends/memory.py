"""Measuring a device's memory. It resets nothing: the user's peak statistics stay theirs."""

import ctypes
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil
import torch

FRESH_SECONDS = 0.25  # for what others use, which is slow to ask
_HUGE_PAGE = 2**21


class Unmetered(Exception):
    """The block is recomputed as without a budget. The message is the reason in the report."""


class Reading(NamedTuple):
    """In bytes."""

    used: int
    peak: int  # the most ever used, unless the user has reset it
    turnover: float  # all that was ever allocated; NaN if unknown
    room: float  # left within the share
    excess: float = 0  # what the allocator holds beyond the share, its cache included

    def rise_since(self, before: "Reading") -> tuple[float, float]:
        """The least and the most that use can have stood above `before`, at its highest."""
        least = max(self.used - before.used, 0)
        if self.peak > before.peak:
            return (self.peak - before.used,) * 2
        # A higher peak from earlier hides this one. A counter that has fallen was reset.
        bounds: list[float] = [self.peak - before.used] if self.peak == before.peak else []
        bounds += [self.turnover - before.turnover] if self.turnover >= before.turnover else []
        return least, max(least, min(bounds, default=before.room))


class Meter(Protocol):
    def read(self, share: float) -> Reading: ...

    def release(self) -> None:
        """Make memory that has been freed show as such."""


def meter_for(device: torch.device) -> Meter:
    if device.type == "cuda":
        if torch.cuda.get_allocator_backend() != "native":
            raise Unmetered("only torch's own CUDA allocator can be measured")
        return CudaMeter(device)
    if device.type == "cpu" and sys.platform == "linux":
        return HostMeter()
    raise Unmetered(f"safeq cannot measure the memory of {device.type} on {sys.platform}")


class _Ceiling:
    """Remembers for a moment how high `used` may go."""

    def __init__(self) -> None:
        self._asked, self._share, self._ceiling = -math.inf, 0.0, 0.0

    def _room(self, share: float, used: int) -> float:
        if share != self._share or time.monotonic() - self._asked > FRESH_SECONDS:
            self._ceiling = used + self._measure_room(share)
            self._asked, self._share = time.monotonic(), share
        return self._ceiling - used

    def _measure_room(self, share: float) -> float:
        raise NotImplementedError


class CudaMeter(_Ceiling):
    """The share is of the whole card, with what other processes and CUDA itself hold."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pools = (0, 0)  # how many segments had been made, and what graphs' pools then held

    def read(self, share: float) -> Reading:
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        allocated = stats["allocated_bytes"]["all"]
        # A gap in a segment that is partly in use may be too small for the next tensor.
        gaps = stats["inactive_split_bytes"]["all"]["current"]
        used, room = allocated["current"], self._room(share, allocated["current"])
        cached = stats["reserved_bytes"]["all"]["current"] - used - self._pools[1]
        excess = max(cached - room, 0)
        return Reading(used, allocated["peak"], allocated["allocated"], room - gaps, excess)

    def _measure_room(self, share: float) -> float:
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        free, total = torch.cuda.mem_get_info(self._device)
        reserved = stats["reserved_bytes"]["all"]
        allowed = torch.cuda.get_per_process_memory_fraction(self._device) * total
        ceiling = min(reserved["current"] + free - (1 - share) * total, share * allowed)
        if self._pools[0] != (changes := reserved["allocated"] + reserved["freed"]):
            self._pools = changes, idle_in_pools(self._device.index)
        return ceiling - self._pools[1] - stats["allocated_bytes"]["all"]["current"]

    def release(self) -> None:
        """The allocator's cache counts as room already."""


def idle_in_pools(index: int) -> int:
    """What CUDA graphs hold on a device: it is not allocated, and nothing else can have it."""
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == index and tuple(segment["segment_pool_id"]) != (0, 0)
    )


class HostMeter(_Ceiling):
    """The share is of the machine, and of each limit that a container or a job sets."""

    def __init__(self, root: Path = Path("/")) -> None:
        super().__init__()
        self._root = root
        self._groups = list(self._limited_groups())
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's

    def read(self, share: float) -> Reading:
        import resource  # Windows has none

        status = self._text("proc/self/status")
        used = 1024 * _field(status, "VmRSS:")
        peak = 1024 * _field(status, "VmHWM:")
        # Memory arrives through page faults. Huge ones are counted only for the whole machine.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        turnover = (usage.ru_minflt or math.nan) * resource.getpagesize()
        turnover += _HUGE_PAGE * _field(self._text("proc/vmstat"), "thp_fault_alloc ")
        return Reading(used, peak or used, turnover, self._room(share, used))

    def _measure_room(self, share: float) -> float:
        # DDP's ranks all see the same room at the same moment.
        return self.room_within(share, ranks=int(os.environ.get("LOCAL_WORLD_SIZE") or 1))

    def room_within(self, share: float, ranks: int = 1) -> float:
        machine = psutil.virtual_memory()
        rooms = [machine.available - (1 - share) * machine.total]
        for limit, usage, statistics in self._groups:
            if (size := self._text(limit).strip()).isdigit():
                cache = _field(self._text(statistics), "inactive_file ")
                rooms.append(share * int(size) - int(self._text(usage) or 0) + cache)
        room = min(rooms) / ranks
        process = psutil.Process()
        if (addresses := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            room = min(room, share * addresses - process.memory_info().vms)
        return room

    def release(self) -> None:
        if self._trim:
            self._trim(0)

    def _limited_groups(self) -> Iterator[tuple[Path, Path, Path]]:
        """The files of this process's control groups, of either version, and of their parents."""
        for line in self._text("proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                top, names = Path("sys/fs/cgroup"), ("max", "current", "stat")
            elif "memory" in controllers.split(","):
                top, names = (
                    Path("sys/fs/cgroup/memory"),
                    ("limit_in_bytes", "usage_in_bytes", "stat"),
                )
            else:
                continue
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):  # a container may show its own as the top
                limit, usage, statistics = (top / folder / f"memory.{name}" for name in names)
                size = self._text(limit).strip()
                if size.isdigit() and int(size) < psutil.virtual_memory().total:
                    yield limit, usage, statistics

    def _text(self, path: str | Path) -> str:
        try:
            with open(f"{self._root}/{path}", "rb", buffering=0) as file:
                return file.read().decode(errors="replace")
        except OSError:
            return ""


def free_bytes(device: torch.device) -> int:
    """What this process alone could still allocate, within a container's limits too."""
    if device.type != "cuda":
        is_linux = sys.platform == "linux"
        return int(HostMeter().room_within(1.0)) if is_linux else psutil.virtual_memory().available
    try:
        return int(meter_for(device).read(1.0).room)
    except Unmetered:
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached


def _field(text: str, name: str) -> int:
    """The number after the last `name`: version 1 gives a group's totals after its own figures."""
    _, found, rest = text.rpartition(name)
    return int(rest.split(maxsplit=1)[0]) if found else 0
