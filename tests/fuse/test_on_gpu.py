"""Whole models on a card's own kernels."""

import copy

import pytest
import torch

from safeq import backends
from safeq.backends import self_test, triton
from safeq.backends.device import profile_of
from safeq.backends.specs.attention import AttendSpec, RopeSpec
from safeq.backends.specs.fusion import GateSpec, NormSpec
from safeq.ops import fusion
from tests import builders
from tests.fuse.blocks import counted, dense_model, patch, step
from tests.kernels.cards import profile

pytestmark = pytest.mark.gpu
SMALL = dict(num_hidden_layers=1)
FORWARD = "rms_norm", "rope", "gate"


@pytest.fixture
def gpu():
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := fusion.why_unfused(device):
        pytest.skip(reason)
    return device


def assert_as_accurate(found, stock, exact):
    for ours, theirs, truth in zip(found, stock, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert builders.relative_error(ours, truth) <= 1.5 * builders.relative_error(theirs, truth)


@pytest.mark.parametrize(
    ("name", "dtype", "norms"), [("llama", torch.bfloat16, 3), ("gemma3_text", torch.float16, 7)]
)
def test_a_step_is_fused_and_as_accurate_as_stocks(gpu, name, dtype, norms):
    model = dense_model(name, **SMALL).to(dtype)
    exact = step(copy.deepcopy(model).double(), shape=(2, 4))
    stock = step(model.to(gpu), shape=(2, 4))
    report = patch(model)
    with counted("triton") as counts:
        assert_as_accurate(step(model, shape=(2, 4)), stock, exact)
    for end in "", "_back":
        assert [counts[kernel + end] for kernel in FORWARD] == [norms, 1, 1]
    assert f"Fused kernels run {norms} norms, 1 RoPE, 1 gated activation." in str(report)
    assert not backends.disabled()


def test_frozen_norms_take_safeqs_backward_kernel(gpu, monkeypatch):
    model = dense_model("qwen3", **SMALL).half()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" not in name)
    exact = step(copy.deepcopy(model).double(), shape=(2, 5))
    stock = step(model.to(gpu), shape=(2, 5))
    patch(model)
    monkeypatch.delattr("safeq.backends.triton.liger.rms_norm_back")
    with counted("triton") as counts:
        assert_as_accurate(step(model, shape=(2, 5)), stock, exact)
    assert counts["rms_norm_back"] == 5


def real_sizes(card, dtype=torch.bfloat16):
    """Specs and their rows. Liger has other kernels for 32,768 short rows or more."""
    for width, rows in (128, 40_001), (5120, 1001):
        for kernel in "rms_norm", "add_rms_norm", "rms_norm_back":
            yield NormSpec(kernel, card, width, dtype, dtype), rows
        yield NormSpec("rms_norm_back", card, width, dtype, dtype, trained=True), rows
    for kernel in "gate", "gate_back":
        yield GateSpec(kernel, card, 14336, dtype, "silu"), 101
        yield GateSpec(kernel, card, 36864, dtype, "gelu_tanh"), 101
    for kernel in "rope", "rope_back":
        yield RopeSpec(kernel, card, 96, 96, 96, dtype, dtype, dtype), 4001
    for channels, group in (80, 1), (128, 4), (256, 2):
        yield AttendSpec("attend", card, channels, group, dtype), 20_001


@pytest.mark.real_gpu("Triton's interpreter is too slow for these sizes")
def test_the_kernels_agree_with_the_oracle_at_real_sizes(gpu):
    for spec, rows in real_sizes(profile_of(gpu)):
        launcher = triton.bind(spec, triton.choose(spec))
        assert self_test.disagreement(spec, launcher, (3, rows)) is None, spec


def test_a_kernel_that_does_not_compile_is_replaced_and_reported(
    gpu, fresh_dispatcher, monkeypatch
):
    def bind(spec, variant):
        raise RuntimeError("no C compiler")

    model = dense_model(**SMALL).half()
    exact = step(copy.deepcopy(model).double())
    stock = step(model.to(gpu))
    monkeypatch.setattr(triton, "bind", bind)
    report = patch(model)
    with pytest.warns(RuntimeWarning, match="no C compiler"):
        assert_as_accurate(step(model), stock, exact)
    assert "rms_norm kernel is disabled" in str(report) and "no C compiler" in str(report)


def test_a_card_without_tritons_kernels_runs_the_models_own_code(fresh_dispatcher):
    fresh_dispatcher.__init__(lambda device: profile("T4", device))
    model = dense_model(**SMALL).half().cuda()
    stock, report = step(model), patch(model)
    with counted() as counts:
        assert all(map(torch.equal, step(model), stock))
    assert not counts and "are not fused: compute capability 7.5" in " ".join(str(report).split())


def test_a_replayed_step_is_lean_and_gives_the_eager_logits(gpu):
    model = dense_model(**SMALL).half().to(gpu).eval()
    prompt = builders.token_batch(gpu, shape=(2, 5))
    del prompt["labels"]
    prompt["attention_mask"][0, :2] = 0
    options = dict(min_new_tokens=3, max_new_tokens=3, do_sample=False, output_logits=True)

    def logits(model):
        inputs = {name: t.to(model.device) for name, t in prompt.items()}
        return [
            torch.stack(model.generate(**inputs, **options, return_dict_in_generate=True).logits)
        ]

    stock, exact = logits(model), logits(copy.deepcopy(model).cpu().double())
    report = patch(model, graphs=True)
    with counted("triton") as counts:
        assert_as_accurate(logits(model), stock, exact)
    # The step's Python runs twice: to warm up, and in the capture.
    assert [counts[kernel] for kernel in ("rope_write", "attend", "add_rms_norm")] == [2, 2, 4]
    assert "2 decoding steps" in str(report)
