"""Runs steps in order within a time budget, and keeps their results for the next run."""

import contextlib
import json
import os
import re
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

GREEN, FAILED, UNFINISHED = 0, 1, 3


class Step(NamedTuple):
    """A command that is killed when the budget ends, so a long one must resume by itself."""

    name: str
    command: list[str]
    environment: dict[str, str] | None = None
    skip: str = ""  # why it cannot run here
    prepares: bool = False  # it runs every time, and nothing runs after its failure
    fault: str = "$^."  # a line of output that fails it for good, even if it resumes and ends well
    refusal: str = "$^."  # a line of output which says that it cannot run here


def run(steps: list[Step], folder: Path, budget: float) -> int:
    """Run the steps that have not passed yet, then print every step's result."""
    deadline, path = time.monotonic() + budget, folder / "steps.json"
    folder.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {}

    def note(step: Step, result: str) -> None:
        results.setdefault(step.name, {"faults": []})["result"] = result
        path.with_suffix(".partial").write_text(json.dumps(results, indent=1))
        path.with_suffix(".partial").replace(path)

    def result_of(step: Step) -> str:
        return results.get(step.name, {}).get("result", "not run")

    for step in steps:
        if step.skip:
            note(step, f"skipped: {step.skip}")
        elif (step.prepares or result_of(step) != "passed") and time.monotonic() < deadline:
            print(f"\n== {step.name} ({deadline - time.monotonic():.0f} s left)", flush=True)
            note(step, "unfinished")
            faults, refusal = results[step.name]["faults"], ""
            with _started(step, deadline) as process, open(folder / "log.txt", "a", 1) as log:
                print(f"== {step.name}", file=log)
                for line in process.stdout:
                    print(line, end="", flush=True)
                    log.write(line)
                    if re.search(step.refusal, line):
                        refusal = line.strip("= \n")
                        break
                    if re.search(step.fault, line) and line.strip() not in faults:
                        faults.append(line.strip())
                        note(step, "unfinished")
                else:
                    process.wait()
            if refusal:
                note(step, f"skipped: {refusal}")
            elif process.returncode >= 0 or time.monotonic() < deadline:
                note(step, "FAILED" if process.returncode or faults else "passed")
            print(f"== {step.name}: {result_of(step)}", flush=True)
            if step.prepares and result_of(step) != "passed":
                break

    print(f"\nResults in {folder}:")
    for step in steps:
        print(f"  {step.name:18}{result_of(step)}")
        for fault in results.get(step.name, {}).get("faults", []):
            print(f"    {fault}")
    words = {result_of(step) for step in steps}
    unfinished = bool(words & {"unfinished", "not run"})
    if unfinished:
        print("Run it again to go on.")
    return FAILED if "FAILED" in words else UNFINISHED if unfinished else GREEN


@contextlib.contextmanager
def _started(step: Step, deadline: float):
    """The step's process, which ends with all its descendants at the deadline or on leaving."""
    process = subprocess.Popen(
        step.command,
        env={**os.environ, "PYTHONUNBUFFERED": "1", **(step.environment or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )

    killed: list[psutil.Process] = []

    def kill() -> None:
        # Not a process group: the benchmark's workers each have their own.
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            for member in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
                    killed.append(member)

    timer = threading.Timer(deadline - time.monotonic(), kill)
    timer.start()
    with process:
        try:
            yield process
        finally:
            timer.cancel()
            timer.join()
            if process.poll() is None:
                kill()
            # A killed process takes time to free its memory, which the next step needs.
            while any(map(_is_alive, killed)):
                time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    """A zombie is not. `psutil.wait_procs` would wait for it, and some containers reap none."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
