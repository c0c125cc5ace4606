from tests.experts.conftest import checkpoints, dense, folder  # noqa: F401 (fixtures)
