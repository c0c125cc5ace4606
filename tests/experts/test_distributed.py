"""DDP, FSDP1 and FSDP2 on 4-bit experts: two gloo processes on loopback."""

import pytest

from tests.integration.test_distributed import run_workers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_workers("tests.experts.sharded_worker", tmp_path_factory.mktemp("distributed"))


@pytest.mark.parametrize("engine", ["ddp", "fsdp1_by_block", "fsdp2"])
def test_training_follows_stock_ddp_on_the_decoded_weights(results, engine):
    for rank in results:
        assert rank[engine] == pytest.approx(rank["stock"], rel=1e-4)
        assert rank["stock"][-1] < 0.99 * rank["stock"][0]


def test_fsdp2_shards_the_stacks(results):
    assert [rank["share"] for rank in results] == [0.5, 0.5]
