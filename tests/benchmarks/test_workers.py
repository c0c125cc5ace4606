from contextlib import closing

import pytest

from benchmarks import workers
from benchmarks.workers import Failure, Worker

pytestmark = pytest.mark.slow
SERVICE = "tests.benchmarks.services:Unreliable"


def test_neither_an_error_nor_a_crash_ends_a_contender():
    with closing(Worker("safeq-triton", SERVICE, None)) as worker:
        with pytest.raises(Failure, match=r"KeyError: 'a planted fault' \(services.py:\d+\)"):
            worker.call("fail")
        with pytest.raises(Failure, match="ended with status 7"):
            worker.call("die")
        assert worker.call("backend") == "triton"


def test_a_contender_that_keeps_hanging_is_given_up(monkeypatch):
    monkeypatch.setattr(workers, "MOST_STARTS", 1)
    with closing(Worker("peft", SERVICE, None)) as worker:
        with pytest.raises(Failure, match="no answer"):
            worker.call("hang", timeout=0.1)
        with pytest.raises(Failure, match="not run, after: no answer"):
            worker.call("backend")


def test_a_contender_that_cannot_import_says_why_every_time():
    with closing(Worker("peft", "no_such_module:Class", None)) as worker:
        for _ in range(2):
            with pytest.raises(Failure, match="No module named 'no_such_module'"):
                worker.call("backend")
