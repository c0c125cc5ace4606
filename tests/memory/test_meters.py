"""The real meters: on this machine, on made-up files and counters, and on a GPU."""

import math
import mmap
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from safeq.backends import memory as meters
from safeq.backends.memory import HostMeter, Reading
from tests.memory.counting import allocator_limited_to
from tests.memory.jobs import model_with, train

MIB, GIB = 2**20, 2**30
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the host's meter reads /proc")


@pytest.mark.parametrize(
    ("after", "rise"),
    [
        (Reading(12, 70, 200, 0), (60, 60)),  # a new peak is exact
        (Reading(12, 50, 200, 0), (2, 40)),  # an old one is a bound
        (Reading(12, 50, 105, 0), (2, 5)),  # and so is all that was allocated
        (Reading(12, 20, 130, 0), (2, 30)),  # the user has reset the peak
        (Reading(12, 50, math.nan, 0), (2, 40)),
        (Reading(12, 20, 3, 0), (2, 900)),  # and the totals too
    ],
)
def test_a_rise_is_never_understated(after, rise):
    assert after.rise_since(Reading(10, 50, 100, 900)) == rise


@on_linux
def test_the_host_meter_sees_memory_that_came_and_went():
    meter = HostMeter()
    for size in (96 * MIB, 64 * MIB):  # the second stays under the peak of the first
        before = meter.read(0.9)
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
        assert meter.read(0.9).rise_since(before)[1] > size - 8 * MIB
    assert meter.read(0.01).room < meter.read(0.9).room < psutil.virtual_memory().total


@on_linux
@pytest.mark.parametrize(
    "files",
    [
        {},
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": 10 * GIB,
            "sys/fs/cgroup/job/memory.current": 5 * GIB,
            "sys/fs/cgroup/job/memory.stat": f"active_file 7\ninactive_file {GIB}",
        },
        {
            "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 10 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 5 * GIB,
            "sys/fs/cgroup/memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}",
        },
    ],
    ids=["machine", "version 2", "version 1"],
)
def test_a_containers_limit_counts_and_ranks_divide_the_room(tmp_path, monkeypatch, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    machine = SimpleNamespace(total=100 * GIB, available=80 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    room = (9 - 4 if files else 90 - 20) * GIB
    assert HostMeter(tmp_path).read(0.9).room == pytest.approx(room)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert HostMeter(tmp_path).read(0.9).room == pytest.approx(room / 2)


def test_a_device_of_another_kind_is_named():
    with pytest.raises(meters.Unmetered, match="memory of mps"):
        meters.meter_for(torch.device("mps"))


@on_linux
def test_the_devices_own_meter_keeps_a_small_model_and_heeds_a_small_share(device):
    assert train(model_with(device, 1.0), [20, 20])[0] == [2, 0]
    assert train(model_with(device, 1e-6), [20, 20])[0] == [2, 2]


@pytest.mark.gpu
def test_a_gpu_under_a_limit_of_its_allocator(device):
    options = dict(num_hidden_layers=16, attn_implementation="eager", max_position_embeddings=4096)
    lengths = [100, 100, 2000, 2000, 600, 600]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _, expected = train(model_with(device, None, **options), lengths)
    limit, peak = 2.5 * torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
    with allocator_limited_to(limit):
        recomputed, found = train(model_with(device, 0.9, **options), lengths)
    assert torch.equal(found, expected) and torch.cuda.max_memory_allocated() >= peak
    assert recomputed[1] == 0 and recomputed[3] > 0 and recomputed[5] < 16
