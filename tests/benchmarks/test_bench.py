"""Right results are timed, and wrong ones never."""

import pytest
import torch
from bitsandbytes.functional import has_avx512bf16

from benchmarks.layers import calls
from benchmarks.layers.bench import Bench
from benchmarks.layers.cases import Case
from benchmarks.layers.checks import WrongResult

pytestmark = pytest.mark.slow
TRAINING = Case.parse("training", "test 256>192 bias nf4 autocast r16 x256")


@pytest.mark.parametrize("contender", ["safeq", "peft"])
@pytest.mark.parametrize(
    ("group", "label"),
    [
        ("forward", "test 256>192 bias nf4 bf16 r8 x3"),
        ("forward", "test 256>192 int8 fp16 x3"),
        ("host", "test 256>192 fp4 fp32 r8 lora_linear x1"),
        ("training", "test 256>192 nf4-single prepared r16 p0.1 x256"),
        ("training", "test 256>192 int8 bf16 r16 x33"),
        ("dequantize", "test 256>192 nf4 bf16"),
        ("merge", "test 256>192 nf4 mixed r8"),
        ("merge", "test 256>192 int8 mixed r8"),
    ],
)
@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_a_right_result_is_timed(contender, group, label, device):
    bench = Bench(contender, device)
    facts = bench.prepare(Case.parse(group, label))["facts"]
    assert bench.sample() > 0
    assert ("kernels" in facts) == (contender == "safeq")


@pytest.mark.parametrize(
    ("group", "label"),
    [("copy", "ceiling 256>256 nf4 bf16"), ("training", "test 256>192 bias nf4 bf16 r8 p0.1 x9")],
)
def test_the_floor_is_timed(group, label, device):
    bench = Bench("dense", device)
    bench.prepare(Case.parse(group, label))
    assert bench.sample() > 0


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        (lambda layer, x: layer(x) - layer.base_layer.bias, "output"),
        (lambda layer, x: layer(x) * torch.nan, "output"),
        (lambda layer, x: layer(1.1 * x - 0.1 * x.detach()), "dX"),
    ],
)
def test_a_wrong_result_is_refused(fault, culprit, device, monkeypatch):
    monkeypatch.setattr(calls, "forward", lambda _, __, layer, ___: lambda x: fault(layer, x))
    with pytest.raises(WrongResult, match=culprit):
        Bench("safeq", device).prepare(TRAINING)


@pytest.mark.skipif(not has_avx512bf16(), reason="bitsandbytes repacks only on AVX512-BF16")
def test_only_the_repacked_contender_gives_up_float32():
    case = Case.parse("forward", "test 256>192 fp4 fp32 r8 x3")
    plain = Bench("peft", torch.device("cpu")).prepare(case)["error"]
    repacked = Bench("peft-repacked", torch.device("cpu")).prepare(case)["error"]
    assert plain < 1e-5 and repacked > 1e-3


def test_leaving_out_the_adapter_is_refused(device, monkeypatch):
    monkeypatch.setattr(calls, "forward", lambda _, __, layer, ___: layer.base_layer)
    with pytest.raises(WrongResult, match="output"):
        Bench("peft", device).prepare(TRAINING._replace(group="forward"))


def test_leaving_out_the_dropout_is_refused(device, monkeypatch):
    monkeypatch.setattr(calls, "forward", lambda _, __, layer, ___: layer.eval())
    with pytest.raises(WrongResult, match="output"):
        Bench("peft", device).prepare(TRAINING._replace(dropout=0.05))
