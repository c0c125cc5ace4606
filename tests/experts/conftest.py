import pytest
import torch

from tests.experts.models import dense_model


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """(dense model, its folder) for a kind of model. Do not change either."""
    made = {}

    def checkpoint(kind):
        if kind not in made:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(7)
                made[kind] = dense_model(kind), tmp_path_factory.mktemp(kind)
            made[kind][0].save_pretrained(made[kind][1])
        return made[kind]

    return checkpoint


@pytest.fixture
def dense(checkpoints):
    return checkpoints("qwen3_moe")[0]


@pytest.fixture
def folder(checkpoints):
    return checkpoints("qwen3_moe")[1]
