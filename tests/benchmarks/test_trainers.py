"""The trainers' benchmark, on a tiny model."""

import pytest

from benchmarks import runner
from benchmarks.contenders import LAYERS_ONLY, SAFEQ
from benchmarks.models.cases import MODELS
from benchmarks.trainers import bench
from benchmarks.trainers.cases import FULL, Row, distinct_share, trainer_cases
from tests.benchmarks.test_models import HEADS, TINY


def test_the_distinct_share_leaves_out_padding_and_shared_prefixes():
    rows = [Row([5, 6], [7, 8]), Row([5, 6], [9]), Row([6], [7])]
    assert distinct_share(rows) == (4 + 1 + 2) / 12


@pytest.mark.slow
@pytest.mark.parametrize("case", trainer_cases(on_gpu=False), ids=lambda case: case.label)
def test_both_sides_train_on_the_same_batch(case, device, monkeypatch):
    class Worker:
        def __init__(self, contender, service, device):
            self.bench = bench.TrainerBench(contender, device)

        def call(self, method, *arguments):
            return getattr(self.bench, method)(*arguments)

        wait_for_imports = close = lambda self: None

    model = MODELS[case.model]
    monkeypatch.setitem(MODELS, case.model, model._replace(sizes=model.sizes | TINY | HEADS))
    monkeypatch.setattr(runner, "Worker", Worker)
    monkeypatch.setattr(runner, "TRAINER_ROUNDS", 1)
    case = case._replace(contenders=(SAFEQ, LAYERS_ONLY))
    [(ours, plain)] = runner.run_trainers([case], device, lambda *_: True)
    assert (ours.failure, plain.failure) == (None, None)
    assert ours.us > 0 and plain.us > 0
    assert ours.facts["loss"] == pytest.approx(plain.facts["loss"], abs=1e-3)
    assert (ours.facts["distinct"] == 1) == (case.job == FULL)
