import functools

import pytest

from tests.experts.test_files import by_expert
from tests.formats.published import build
from tests.kernels.conftest import backend, cpu_kernels, emulate  # noqa: F401


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The `Checkpoint` of a case. Do not change its files."""

    @functools.cache
    def checkpoint(case):
        if " " in case and by_expert.args[0]:
            pytest.skip(by_expert.kwargs["reason"])
        return build(case, tmp_path_factory.mktemp("published"))

    return checkpoint
