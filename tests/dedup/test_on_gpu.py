"""Variable-length attention, the rectangle in its place, offloading, and waits for the device."""

import copy

import pytest
import torch

from safeq.dedup import paths
from safeq.dedup.layout import repeat
from tests import virtual_gpu
from tests.dedup.models import batch_of, counts, deduplicated, ragged, step, tiny
from tests.layers.paths import assert_as_accurate

pytestmark = pytest.mark.gpu
LEFT_PADDED = "...abcdefghij", "...abcdexyz..", "...abcdefghij", ".pqrstuv....."
UNSHARED = "abcdefghij", "klmn......", "opqrstu..."


@pytest.fixture
def one_calls(monkeypatch):
    """The number of tokens in each call of the kernel, including its self-test's."""
    seen, plain = [], paths._in_one_call
    monkeypatch.setattr(paths, "_in_one_call", lambda q, *a: seen.append(len(q)) or plain(q, *a))
    return seen


def has_flash():
    return torch.cuda.get_device_capability() >= (8, 0)


def assert_accurate(model, stock, batch):
    exact = step(copy.deepcopy(stock).cpu().double(), batch)
    batch = {name: tensor.cuda() for name, tensor in batch.items()}
    with torch.autocast("cuda", torch.float16):
        results = step(model, batch), step(stock, batch)
    for ours, theirs, reference in zip(*results, exact, strict=True):
        assert_as_accurate(ours, theirs, reference, torch.float16)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_one_call_for_all_rows(name, one_calls):
    stock = tiny(name).cuda()
    model = deduplicated(stock)
    for batch in ragged(), batch_of(*LEFT_PADDED), batch_of(*UNSHARED):
        batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = -100
        assert_accurate(model, stock, batch)
    assert counts(model).calls == 3
    assert bool(counts(model).on_rectangle) != has_flash()
    assert one_calls[-6:] == [27, 27, 21, 21, 22, 22] * has_flash()


def test_a_kernel_that_fails_its_self_test_is_not_used(monkeypatch):
    plain = paths._in_one_call
    monkeypatch.setattr(paths, "_in_one_call", lambda *a: plain(*a).roll(1, 0))
    monkeypatch.setattr(paths, "_self_test", paths._self_test.__wrapped__)
    stock = tiny().cuda()
    model = deduplicated(stock)
    assert_accurate(model, stock, ragged())
    (reason,) = counts(model).on_rectangle
    assert ("failed its self-test" if has_flash() else "Ampere") in reason


@pytest.mark.parametrize("reentrant", [False, True])
def test_offloaded_checkpoints(reentrant):
    stock = tiny().cuda().train()
    model = deduplicated(stock)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant}, offload=True)
    assert_accurate(model, stock, batch_of(*LEFT_PADDED))
    assert counts(model).calls == 1


@pytest.mark.skipif(not virtual_gpu.MODE, reason="only the virtual device counts its waits")
def test_a_step_waits_for_the_device_once():
    from tests.virtual_gpu import device

    model, batch = deduplicated(tiny().cuda().half()), ragged("cuda")
    step(model, batch)
    before = device.counts()[2]
    step(model, batch)
    assert device.counts()[2] - before == 1 and counts(model).calls == 2


@pytest.mark.parametrize("highest", [6, 9])
def test_a_shared_tokens_gradients_are_added_without_atomics(highest, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "index_add_", None)
    index = torch.cat([torch.randint(highest, (40,)), torch.full((150,), highest)])
    index, dy = index[torch.randperm(190)], torch.randint(-9, 9, (190, 2, 4)).half()
    rows = torch.zeros(10, 2, 4, dtype=torch.float16, device="cuda", requires_grad=True)
    repeat(rows, index).backward(dy.cuda())
    assert torch.equal(rows.grad.cpu(), torch.zeros(10, 2, 4).half().index_add(0, index, dy))
