"""`python -m benchmarks.whole_model`: these cases alone, with logs and profiles."""

import argparse
import dataclasses
import json
import math
import re
import time
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.records import Run
from benchmarks.whole_model import TIMEOUT, run
from benchmarks.whole_model.cases import CONTENDERS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_model")
    parser.add_argument("--cases", type=re.compile, default="", help="a regular expression")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument(
        "--skip", type=re.compile, default="^$", help='a regular expression for "case contender"'
    )
    parser.add_argument("--quick", action="store_true", help="fewer steps")
    parser.add_argument("--budget", type=float, default=math.inf, help="start nothing after (s)")
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="for each answer (s)")
    parser.add_argument("--output", type=Path, help="a JSON file, as `python -m benchmarks` writes")
    parser.add_argument("--logs", type=Path, help="a folder for each process's output")
    parser.add_argument(
        "--profile",
        type=re.compile,
        help='a regular expression for "case contender"; writes profiles.txt among the logs',
    )
    options = parser.parse_args()
    if options.profile and not options.logs:
        parser.error("--profile needs --logs")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    taken = Run(machine.describe(device))

    def wanted(case: str, contender: str) -> bool:
        chosen = contender in options.contenders and options.cases.search(case)
        return bool(chosen and not options.skip.search(f"{case} {contender}"))

    start = time.monotonic()
    records = run(
        device,
        options.quick,
        wanted,
        start + options.budget,
        logs=options.logs,
        profiled=lambda *names: options.profile and options.profile.search(" ".join(names)),
        timeout=options.timeout,
    )
    for record in records:
        taken.records.append(record)
        if options.output:
            taken.save(options.output)
        fields = {name: value for name, value in dataclasses.asdict(record).items() if value}
        print(f"{time.monotonic() - start:4.0f} s", json.dumps(fields), flush=True)


if __name__ == "__main__":
    main()
