"""Count launches, waits and memory on a virtual H100, and fail where one is over its budget."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.costs import table
from tests.virtual_gpu import build


def measure(model: str, settings: list[str], environment: dict[str, str]) -> table.Costs:
    command = [str(build.python_and_torch()[0]), "-m", "tests.costs.measure", model, *settings]
    worker = subprocess.run(command, env=environment, capture_output=True, text=True)
    if worker.returncode:
        sys.exit(f"Counting {table.MODELS[model].title} failed:\n{worker.stdout}{worker.stderr}")
    rows = map(json.loads, worker.stdout.splitlines())
    return {(model, setting, case): cost and table.Cost(*cost) for setting, case, cost in rows}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make costs ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=table.MODELS, default=list(table.MODELS))
    ours = [setting for setting in table.SETTINGS if setting != table.STOCK]
    add("--settings", nargs="+", choices=table.SETTINGS, default=ours, help="default: safeq's")
    add("--record", action="store_true", help="make the counts the budgets, and redraw the docs")
    options = parser.parse_args()
    environment, costs = build.environment(["H100"], "counts"), table.Costs()
    # Stock has a process of its own, since what it leaves in the allocator moves safeq's peaks.
    groups = [[s for s in options.settings if s in group] for group in (ours, [table.STOCK])]
    jobs = [(model, group) for group in groups if group for model in options.models]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for found in pool.map(lambda job: measure(job[0], job[1], environment), jobs):
            costs |= found
    print(table.render(costs))
    print("No time passes on the virtual device, so none of this is a GPU's speed.")
    if options.record:
        table.record(table.recorded() | costs)
    sys.exit("\n".join(table.over_budget(costs, table.recorded())) or None)


if __name__ == "__main__":
    main()
