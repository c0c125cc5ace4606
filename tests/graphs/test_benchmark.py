"""The whole-model benchmark, at its size for a CPU."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from benchmarks import whole_model
from benchmarks.whole_model import schedule
from benchmarks.whole_model.cases import CASES
from benchmarks.whole_model.session import Session

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU gets the 8B model")
CPU = torch.device("cpu")


def test_contenders_run_in_processes_and_find_the_same_gradient():
    stock, ours = whole_model.run(CPU, True, lambda case, _: case == "nf4 step 2x256")
    assert (stock.contender, ours.contender) == ("peft", "safeq")
    assert stock.us > 0 and ours.us > 0
    assert ours.error < 4 * torch.finfo(torch.bfloat16).eps


def test_a_contender_that_does_not_answer_gets_a_failure_for_each_case():
    records = list(whole_model.run(CPU, True, lambda case, _: "int8" in case, timeout=0.01))
    assert len(records) == 3
    assert all(record.us is None and "no answer" in record.failure for record in records)


@pytest.mark.parametrize("gib", [40, 79])
def test_every_pair_gets_one_turn_and_every_wave_fits(monkeypatch, gib):
    properties = SimpleNamespace(total_memory=gib * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(schedule, "installed", lambda _: True)
    waves = list(schedule.waves(torch.device("cuda"), lambda *_: True))
    turns = [(c.name, contender) for wave in waves for contender, cases in wave for c in cases]
    assert sorted(turns) == sorted((c.name, name) for c in CASES for name in c.contenders)
    for wave in waves:
        held = sum(schedule.RESIDENT[cases[0].quantization] for _, cases in wave)
        assert held + schedule.WORKING <= gib


def test_steps_cut_off_by_the_budget_are_declared():
    case = next(case for case in CASES if case.activity == "random_lengths")
    session = Session("peft", "nf4", CPU, quick=False)
    session.prepare([case])
    facts = session.measure(case, seconds_left=0)["facts"]
    assert (facts["steps"], facts["steps_assumed_at_the_median"]) == (1, 4)


@pytest.mark.parametrize("activity", ["steps", "random_lengths", "tokens"])
def test_the_graphs_contender_replays(activity):
    case = next(dataclasses.replace(c, batch=2) for c in CASES if c.activity == activity)
    session = Session("safeq+graphs", "nf4", CPU, quick=True)
    session.prepare([case])
    (line,) = session.measure(case)["facts"]["graphs"]
    assert "replayed" in line
