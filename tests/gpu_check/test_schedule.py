"""The check's own logic, on steps that take no time."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.gpu_check import __main__ as command
from tests.gpu_check.schedule import FAILED, GREEN, UNFINISHED, Step, run

HANG = "exec sleep 600"
DEAD = psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD


def step(name, script="true", **options):
    """It leaves its name in the file `ran`."""
    return Step(name, ["sh", "-c", f"echo {name} >> ran; {script}"], **options)


def child_has_ended():
    """The one whose number is in the file `child`. A zombie holds nothing."""
    try:
        return psutil.Process(int(Path("child").read_text())).status() in DEAD
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs steps, and returns the exit code, the steps that ran and every step's result."""
    monkeypatch.chdir(tmp_path)

    def check(*steps, budget=600):
        Path("ran").write_text("")
        code = run(list(steps), tmp_path / "results", budget)
        results = json.loads(Path("results/steps.json").read_text())
        return code, Path("ran").read_text().split(), [v["result"] for v in results.values()]

    return check


def test_a_failure_stops_nothing_and_only_it_runs_again(check):
    steps = step("build", prepares=True), step("a", "echo why; test -e fixed"), step("b")
    assert check(*steps) == (FAILED, ["build", "a", "b"], ["passed", "FAILED", "passed"])
    assert "== a\nwhy\n" in Path("results/log.txt").read_text()
    Path("fixed").touch()
    assert check(*steps) == (GREEN, ["build", "a"], ["passed"] * 3)


def test_nothing_runs_on_a_failed_build(check):
    assert check(step("build", "false", prepares=True), step("a"))[:2] == (FAILED, ["build"])


def test_a_crash_is_a_failure(check):
    assert check(step("a", "kill -SEGV $$")) == (FAILED, ["a"], ["FAILED"])


def test_the_budget_ends_a_step_with_its_children_and_the_next_run_goes_on(check):
    long = step("long", "test -e child && exit; setsid sleep 600 & echo $! > child; wait")
    assert check(long, step("b"), budget=2) == (UNFINISHED, ["long"], ["unfinished"])
    assert child_has_ended()
    assert check(long, step("b")) == (GREEN, ["long", "b"], ["passed"] * 2)


def test_a_step_is_over_only_when_its_children_have_freed_their_memory(check):
    Path("hold.py").write_text(
        "import os, pathlib, time\n"
        "held = b'x' * 2**29\n"  # which makes it slow to die
        "pathlib.Path('child').write_text(str(os.getpid()))\n"
        "print('refused')\n"
        "time.sleep(600)\n"
    )
    large = step("large", f"setsid {shlex.quote(sys.executable)} hold.py & wait", refusal="refused")
    assert check(large) == (GREEN, ["large"], ["skipped: refused"])
    assert child_has_ended()


def test_a_fault_outlasts_the_run_that_saw_it(check, capsys):
    check(step("a", f"echo Invalid read; {HANG}", fault="Invalid"), budget=2)
    capsys.readouterr()
    assert check(step("a", fault="Invalid"))[0] == FAILED
    assert "Invalid read" in capsys.readouterr().out


def test_what_cannot_run_here_says_why(check, capsys):
    refused = step("b", f"echo Device not supported; {HANG}", refusal="not supported")
    reasons = ["skipped: it needs a GPU", "skipped: Device not supported"]
    assert check(step("a", skip="it needs a GPU"), refused) == (GREEN, ["b"], reasons)
    assert "skipped: it needs a GPU" in capsys.readouterr().out


def test_without_a_gpu_the_rest_runs(tmp_path):
    chosen = [step.name for step in command.steps(tmp_path, None, None) if not step.skip]
    assert chosen == ["build", "info", "first-run", "tests", "layers"]


def test_on_a_gpu_the_build_is_for_that_card_and_the_fallback_must_match_stock(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("SAFEQ_CUDA_ARCHS", raising=False)
    (tmp_path / "peer.whl").touch()
    steps = {step.name: step for step in command.steps(tmp_path, (9, 0), tmp_path)}
    assert steps["wheels"].command[-1] == str(tmp_path / "peer.whl")
    assert steps["build"].environment == {"SAFEQ_CUDA_ARCHS": "90"}
    assert steps["layers"].command[-2:] == ["--require", "bitsandbytes backend"]
    files = [word for step in steps.values() for word in step.command if word.startswith("tests/")]
    assert files and all((command.ROOT / file).exists() for file in files)


def test_other_source_or_another_card_starts_afresh(tmp_path):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/kernel.cu").write_text("one")
    first = command.fingerprint(tmp_path, "H100")
    (tmp_path / "csrc/kernel.o").write_text("built")
    assert command.fingerprint(tmp_path, "H100") == first != command.fingerprint(tmp_path, "A100")
    (tmp_path / "csrc/kernel.cu").write_text("two")
    assert command.fingerprint(tmp_path, "H100") != first


@pytest.mark.parametrize("workers", [0, 1])
def test_the_journal_names_a_failure_at_once_and_resumes(workers, tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import pathlib\n"
        "def test_bad(): assert pathlib.Path('fixed').exists()\n"
        "def test_good(): pathlib.Path('ran').mkdir()\n"  # which fails the second time
    )
    plugins = ["-p", "xdist", "-p", "tests.gpu_check.journal", "--journal=journal.txt"]
    arguments = [sys.executable, "-m", "pytest", *plugins, f"-n{workers}", "-q", "-rN"]
    environment = {"PYTHONPATH": str(command.ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = dict(cwd=tmp_path, env=environment, capture_output=True, text=True)
    first = subprocess.run(arguments, **options)
    assert first.stdout.index("FAILED test_two.py::test_bad") < first.stdout.index("FAILURES")
    (tmp_path / "fixed").touch()
    assert (first.returncode, subprocess.run(arguments, **options).returncode) == (1, 0)
    assert (tmp_path / "journal.txt").read_text().splitlines() == [
        "failed test_two.py::test_bad",
        "passed test_two.py::test_good",
        "passed test_two.py::test_bad",
    ]
