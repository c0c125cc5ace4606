"""The whole-model benchmark, on tiny models."""

import gc
import re

import pytest
import torch

from benchmarks import contenders, runner
from benchmarks.models.cases import MODELS, ModelCase, model_cases
from benchmarks.models.session import Session
from benchmarks.workers import Failure

pytestmark = pytest.mark.slow
TINY = dict(vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2)
HEADS = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=32)
EXPERTS = dict(num_experts=12, moe_intermediate_size=64)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Shrinks every model, and returns the list of (case, contender) that the runner asks for."""
    asked = []
    for name, model in MODELS.items():
        sizes = model.sizes | TINY | HEADS | (EXPERTS if "num_experts" in model.sizes else {})
        monkeypatch.setitem(MODELS, name, model._replace(sizes=sizes))

    class Worker:
        def __init__(self, contender, service, device):
            self.session = Session(contender, device)

        def call(self, method, case):
            asked.append((case.label, self.session.contender))
            if not case.batch and case.group == "model":
                raise Failure("a planted fault")
            return self.session.measure(case)

        wait_for_imports = close = lambda self: None

    monkeypatch.setattr(runner, "Worker", Worker)
    monkeypatch.setattr(contenders, "can_run", lambda *_: True)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that the start-up case's change is undone
    monkeypatch.delenv("TRITON_CACHE_DIR")
    return asked


def run(device, *cases, measured=()):
    batches = runner.run_models(cases, device, lambda *_: True, measured)
    return {(r.case, r.contender): r for records in batches for r in records}


def report_of(record):
    return "\n".join(record.facts["report"])


@pytest.mark.parametrize("order", [("peft", "safeq"), ("safeq", "peft")])
def test_contenders_find_the_same_gradient_whoever_comes_first(order, device):
    records = run(device, ModelCase("nf4 step", "steps", order, 2, 8, 1))
    stock, ours = records["nf4 step", "peft"], records["nf4 step", "safeq"]
    assert stock.us > 0 and ours.us > 0 and "gradient" not in stock.facts | ours.facts
    assert 0 <= ours.error < 4 * torch.finfo(torch.bfloat16).eps


def test_what_has_no_figure_comes_first_and_a_failure_is_recorded(device, in_this_process):
    cases = [ModelCase(label, "steps", ("peft", "safeq")) for label in ["nf4 old", "nf4 new"]]
    measured = {("nf4 old", "peft"), ("nf4 old", "safeq"), ("nf4 new", "peft")}
    records = run(device, *cases, measured=measured)
    assert in_this_process[0] == ("nf4 new", "safeq") and len(in_this_process) == 4
    assert [(r.us, r.failure) for r in records.values()] == [(None, "a planted fault")] * 4


@pytest.mark.gpu
def test_the_graphs_contender_replays(device):
    """Unfused, since a virtual GPU interprets the fused kernels slowly."""
    activities = ["steps", "random_lengths", "tokens"]
    cases = [ModelCase(f"nf4 {a}", a, ("safeq+graphs+no-fuse",), 2, 24, 4) for a in activities]
    records = run(device, *cases)
    for record in records.values():
        assert re.search(r"graphs replayed \d+ ", report_of(record))
    assert records["nf4 random_lengths", "safeq+graphs+no-fuse"].facts["steps"] == 4


@pytest.mark.gpu
def test_graphs_replay_without_checkpointing(device):
    case = ModelCase("nf4 step", "steps", ("safeq+graphs+no-fuse+uncheckpointed",), 2, 24, 1)
    [record] = run(device, case).values()
    assert "CUDA graphs replayed 6 block calls in training, from 2 captures." in report_of(record)


def test_each_option_takes_effect(device):
    names = "safeq+int8+memory", "safeq+int8-backward"
    both, backward = run(device, ModelCase("nf4 step", "steps", names, 2, 24, 1)).values()
    assert "2 of 2 blocks kept" in report_of(both) and "matmul='int8':" in report_of(both)
    assert "matmul='int8-backward':" in report_of(backward) and "memory=" not in report_of(backward)


@pytest.mark.parametrize("model", ["int8", "SmolLM2-fp32"])
def test_other_models_generate(model, device):
    records = run(device, ModelCase(model, "tokens", ("peft", "safeq"), 1, 4, 16))
    assert [record.us > 0 for record in records.values()] == [True, True]


def test_the_experts_contenders_train_and_generate(device):
    names = ("safeq", "peft", "replace_parameter_4bit")
    cases = [
        ModelCase(f"A3B {a}", a, names, 2, 8, 16 if a == "tokens" else 1)
        for a in ["tokens", "steps"]
    ]
    records = run(device, *cases)
    assert all(record.us > 0 for record in records.values())
    losses = [records["A3B steps", name].facts["loss"] for name in names]
    assert losses == pytest.approx([losses[0]] * 3, rel=0.01)


def test_only_safeq_loads_the_experts_packed(device):
    ours, stock = run(device, ModelCase("A3B-slice load", "loading", ("safeq", "peft"))).values()
    saved = stock.facts["loaded_gib"] - ours.facts["loaded_gib"]
    assert saved == pytest.approx(2 * 0.74 * ours.facts["block_gib"], rel=0.02)  # two blocks
    assert ours.peak_gib > 0


def test_start_up_has_three_figures(device):
    records = run(device, ModelCase("patch", "startup", ("safeq",), 2, 24))
    assert [case for case, _ in records] == ["patch", "first step", "step of a new length"]


def test_every_case_has_a_model_and_an_activity():
    for case in [*model_cases(on_gpu=True), *model_cases(on_gpu=False)]:
        assert case.model in MODELS and hasattr(Session, f"_{case.activity}")
