from contextlib import closing

import pytest

from benchmarks.workers import Failure, RestartingWorker, Worker

SERVICE = "tests.benchmarks.services:Unreliable"


def test_neither_an_error_nor_a_crash_ends_a_contender():
    with closing(RestartingWorker(lambda: Worker("safeq-triton", SERVICE))) as worker:
        with pytest.raises(Failure, match=r"KeyError: 'a planted fault' \(services.py:\d+\)"):
            worker.call("fail")
        with pytest.raises(Failure, match="ended with status 7"):
            worker.call("die")
        assert worker.call("backend") == "triton"


def test_a_contender_that_hangs_is_ended():
    with closing(Worker("peft", SERVICE)) as worker:
        with pytest.raises(Failure, match="no answer"):
            worker.call("hang", timeout=0.1)
        with pytest.raises(Failure, match="not run, after: no answer"):
            worker.call("backend")


def test_a_contender_that_cannot_import_says_why_every_time():
    with closing(RestartingWorker(lambda: Worker("peft", "no_such_module:Class"))) as worker:
        for _ in range(2):
            with pytest.raises(Failure, match="No module named 'no_such_module'"):
                worker.call("backend")
