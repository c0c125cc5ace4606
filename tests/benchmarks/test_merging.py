"""The merging benchmark's checkpoints are ones that the command takes."""

import pytest

from benchmarks import merging
from benchmarks.models import checkpoints
from benchmarks.models.cases import Model
from safeq.merging.offline import merge_checkpoint

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("packed", [False, True])
def test_its_adapter_fits_its_base(packed, tmp_path):
    model = Model(merging.SIZES["tiny"])
    merging.save_adapter(model, tmp_path / "adapter")
    with checkpoints.on_disk(model, packed) as base:
        outcome = merge_checkpoint(base, tmp_path / "adapter", tmp_path / "result")
    assert ("NF4" in outcome.base) == packed and not outcome.findings
    assert outcome.kept == pytest.approx(1, abs=0.02)


def test_a_processs_peak_is_its_own():
    figures = merging.run(["-c", "import time; held = b'x' * 10**8; time.sleep(2)"])
    assert 0.1 < figures["peak_gb"] < 0.15
