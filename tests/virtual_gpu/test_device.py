"""The virtual device shows the faults that it is there to show."""

import pytest
import torch

pytestmark = pytest.mark.virtual_gpu


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_that_does_not_wait_reads_stale_values(device, waits):
    x, side = torch.zeros(4, device=device), torch.cuda.Stream()
    torch.cuda.synchronize()
    x += 1
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert x.clone().tolist() == [waits] * 4


def test_a_replay_writes_to_memory_that_has_been_handed_on(device):
    x, graph = torch.zeros(4, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
    address = x.data_ptr()
    del x
    later = [torch.zeros(4, device=device)]
    while later[-1].data_ptr() != address:
        later.append(torch.zeros(4, device=device))
    graph.replay()
    assert later[-1].tolist() == [1] * 4


def test_launches_and_waits_are_counted(device):
    from tests.virtual_gpu.device import counts

    x = torch.ones(4, device=device)
    before = counts()
    assert (2 * x).tolist() == [2] * 4
    assert (counts().launches - before.launches, counts().waits - before.waits) == (2, 1)
