"""What a user is told when the CUDA kernels are missing or do not load."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from safeq.backends import cuda, dispatcher
from safeq.cli import info
from tests.kernels.cards import profile


@pytest.fixture(autouse=True)
def note(tmp_path, monkeypatch):
    """Where setup.py would leave the cause of a failed build."""
    monkeypatch.setattr(cuda, "_FAILURE_NOTE", tmp_path / "note")
    cuda.unavailable.cache_clear()
    yield tmp_path / "note"
    cuda.unavailable.cache_clear()


def raising(error):
    def call():
        raise error

    return call


def told(card):
    """The reason, and the warnings of two calls."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reason, _ = (cuda.unavailable(profile(card), False) for _ in range(2))
    return reason, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("built", "driver", "error", "cause"),
    [
        (13000, 12040, "CUDA driver version is insufficient for CUDA runtime version",
         "built with CUDA 13.0, but the driver supports only CUDA 12.4"),
        (12080, 12020, "the provided PTX was compiled with an unsupported toolchain.",
         "built with CUDA 12.8, but the driver supports only CUDA 12.2"),
        (12080, 12020, "no kernel image is available for execution on the device",
         "SAFEQ_CUDA_ARCHS=89"),
        (13000, 13000, "unknown error", "do not load: unknown error"),
    ],
)  # fmt: skip
def test_kernels_that_do_not_load_warn_once_with_the_cause(
    monkeypatch, built, driver, error, cause
):
    extension = SimpleNamespace(
        compiled_architecture=raising(RuntimeError(error)),
        built_version=lambda: built,
        driver_version=lambda: driver,
    )
    monkeypatch.setattr(cuda, "_extension", lambda: extension)
    reason, [warning] = told("RTX 4090")
    assert cause in reason and cause in warning


def test_a_failed_build_warns_only_on_a_gpu_that_lost_by_it(note):
    note.write_text("the CUDA kernels did not build: unsupported GNU version")
    reason, [warning] = told("A100")
    assert reason == note.read_text() and reason in warning
    assert told("T4") == ("compute capability 7.5 is below 8.0", [])


def test_info_repeats_why_the_build_failed(note, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(dispatcher, "_default", None)
    note.write_text("the CUDA kernels did not build: unsupported GNU version")
    assert any(note.read_text() in line for line in info.describe())


def test_an_install_without_nvcc_is_no_fault(monkeypatch):
    monkeypatch.setattr(cuda, "_extension", raising(ModuleNotFoundError("safeq._C")))
    reason, caught = told("A100")
    assert "installed without nvcc" in reason and not caught
