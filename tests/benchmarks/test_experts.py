"""Every contender's experts give the checked result, call after call."""

import pytest
import torch

from benchmarks import contenders
from benchmarks.layers.cases import Case
from benchmarks.layers.checks import WrongResult
from benchmarks.layers.experts import ExpertBench
from benchmarks.models.cases import MODELS
from safeq.cli.peak_memory import added_memory

pytestmark = pytest.mark.slow
CASES = [
    Case.parse("experts-forward", "test 128>64 nf4 mixed r4 x1"),
    Case.parse("experts-training", "test 128>64 nf4 autocast r4 x9"),
]


@pytest.fixture(autouse=True)
def few_experts(monkeypatch):
    sizes = MODELS["A3B"].sizes | dict(num_experts=12, num_attention_heads=4, head_dim=32)
    monkeypatch.setitem(MODELS, "A3B", MODELS["A3B"]._replace(sizes=sizes))


@pytest.mark.parametrize(
    "contender", ["safeq", "peft", "replace_parameter_4bit", "experts4bit-qlora"]
)
def test_a_right_result_is_timed(contender, device):
    if not contenders.can_run(contender, device):
        pytest.skip(f"{contender} is not installed")
    bench = ExpertBench(contender, device)
    for case in CASES:
        facts = bench.prepare(case)["facts"]
        assert bench.sample() > 0
        assert ("kernels" in facts) == (contender == "safeq")


def test_leaving_out_an_adapter_is_refused(device):
    bench = ExpertBench("peft", device)
    bench.prepare(CASES[0])
    bench.layer = bench.layer.base_layer
    with pytest.raises(WrongResult, match="output"):
        bench.prepare(CASES[0])


def test_memory_is_what_the_work_adds(device):
    kept = []
    gib = added_memory(lambda: kept.append(torch.ones(2**26, device=device)), device)
    assert gib == pytest.approx(0.25, rel=0.1)
