"""Count launches, waits and memory on a virtual H100, and fail where one is over its budget."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.costs import table
from tests.virtual_gpu import build


def measure(model: str, environment: dict[str, str]) -> table.Costs:
    command = [str(build.python_and_torch()[0]), "-m", "tests.costs.measure", model]
    worker = subprocess.run(command, env=environment, capture_output=True, text=True)
    if worker.returncode:
        sys.exit(f"Counting {table.MODELS[model]} failed:\n{worker.stdout}{worker.stderr}")
    rows = map(json.loads, worker.stdout.splitlines())
    return {(model, setting, case): cost and table.Cost(*cost) for setting, case, cost in rows}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make costs ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=table.MODELS, default=list(table.MODELS))
    add("--record", action="store_true", help="make the counts the budgets, and redraw the docs")
    options = parser.parse_args()
    environment, costs = build.environment(["H100"], "counts"), table.Costs()
    with ThreadPoolExecutor() as pool:
        for found in pool.map(lambda model: measure(model, environment), options.models):
            costs |= found
    print(table.render(costs))
    print("No time passes on the virtual device, so none of this is a GPU's speed.")
    if options.record:
        table.record(table.recorded() | costs)
    sys.exit("\n".join(table.over_budget(costs, table.recorded())) or None)


if __name__ == "__main__":
    main()
