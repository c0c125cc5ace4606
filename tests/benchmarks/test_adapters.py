import pytest

from benchmarks import adapters
from benchmarks.records import Run

pytestmark = pytest.mark.slow


def test_every_layer_case_is_checked_against_stock_and_timed(tmp_path, monkeypatch):
    small = adapters.LAYERS[0]._replace(model="test", in_features=128, out_features=64)
    monkeypatch.setattr(adapters, "LAYERS", [small])
    monkeypatch.setattr(adapters, "STACK_WEIGHTS", 0)
    adapters.main(["--cases", "^test", "--rounds", "1", "--output", str(tmp_path / "run.json")])
    outcomes = Run.load(tmp_path / "run.json").outcomes
    for outcome, job in zip(outcomes, adapters.LAYER_JOBS, strict=True):
        assert len(outcome.records) == 4 and all(r.us > 0 for r in outcome.records.values())
        # On bitsandbytes' operators it may equal stock's to the bit. An unchecked one is None.
        assert 0 <= outcome.records[f"safeq, {job.feature}"].error < 0.01
