"""A pytest plugin: notes each result as it comes, names failures at once, skips what has passed."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, required=True, help="a line for each finished test")


def pytest_configure(config):
    config.pluginmanager.register(Journal(config), "journal-of-this-run")


class Journal:
    def __init__(self, config):
        self.path = config.getoption("journal")
        self.writes = not hasattr(config, "workerinput")  # xdist's workers report to their parent
        self.terminal = config.pluginmanager.get_plugin
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        latest = {test: word for word, _, test in (line.partition(" ") for line in lines)}
        self.passed = {test for test, word in latest.items() if word == "passed"}

    # Skipped, not deselected: xdist's workers must collect the same tests, whenever they start.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if item.nodeid in self.passed:
            pytest.skip("passed in an earlier run")

    def pytest_runtest_logreport(self, report):
        if not self.writes or not (report.failed or (report.passed and report.when == "call")):
            return
        with self.path.open("a") as file:
            print(report.outcome, report.nodeid, file=file)
        if report.failed:
            terminal = self.terminal("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)
