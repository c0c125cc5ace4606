import pytest


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def dst(tmp_path):
    return tmp_path / "dst"
