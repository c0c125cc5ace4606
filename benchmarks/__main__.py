"""Time safeq beside its peers, on a GPU or (with small sizes) on a CPU."""

import argparse
import contextlib
import itertools
import math
import re
import sys
import time
from collections.abc import Generator, Sequence
from pathlib import Path

import torch

from benchmarks import catalog, contenders, machine, runner, tables
from benchmarks.cases import LAYER_GROUPS, Case
from benchmarks.outcomes import collect
from benchmarks.records import RESULTS, Record, Run
from benchmarks.workers import START_SECONDS, Failure, Worker

WORST_SHOWN = 30


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="a few cases for each target")
    add(
        "--groups",
        nargs="+",
        choices=["layers", *LAYER_GROUPS, "startup", "model"],
        help="layers: the five groups after it (default: all, with --quick only the layers)",
    )
    add("--cases", default="", metavar="REGEX", help="as in '8B.*nf4.* x1$'")
    add(
        "--case",
        nargs=2,
        action="append",
        metavar=("GROUP", "LABEL"),
        help="your own case in place of the suite's: forward 'mine 4096>4096 nf4 bf16 r16 x8'",
    )
    add("--contenders", nargs="+", metavar="NAME", help="as in the tables (default: all installed)")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="start no case later")
    add("--output", type=Path, metavar="FILE", help="default: a new file in benchmarks/results/")
    options = parser.parse_args(argv)
    everything = ["layers"] if options.quick or options.case else ["layers", "startup", "model"]
    options.groups = options.groups or everything
    if "layers" in options.groups:
        options.groups += LAYER_GROUPS
    try:
        options.cases = re.compile(options.cases)
        options.case = [Case.parse(group, label) for group, label in options.case or []]
    except re.error as error:
        parser.error(f"{options.cases!r} is not a regular expression: {error}")
    except ValueError as error:
        parser.error(str(error))
    for case in options.case:
        if case.group not in LAYER_GROUPS:
            parser.error(f"the group of a case is one of {', '.join(LAYER_GROUPS)}")
        if case.group in ("forward", "training", "host") and not case.rows:
            parser.error(f"{case.label!r} needs a number of rows at its end, as in ' x8'")
    return options


def measure(
    options: argparse.Namespace, device: torch.device, deadline: float
) -> Generator[list[Record], None, None]:
    def wanted(case: str, contender: str) -> bool:
        named = options.contenders is None or contender in options.contenders
        return case.startswith("ceiling") or (named and bool(options.cases.search(case)))

    cases = options.case or catalog.cases(device.type == "cuda", options.quick)
    chosen = [c for c in cases if c.group in options.groups and options.cases.search(c.label)]
    if any(case.group in ("forward", "dequantize") for case in chosen):
        chosen = [case for case in cases if case.group == "copy"] + chosen
    with contextlib.ExitStack() as cleanup:
        startup = None
        if "startup" in options.groups and wanted("patch", contenders.SAFEQ):
            # Started now, so that its imports overlap those of the others.
            startup = Worker(contenders.SAFEQ, "benchmarks.startup:Startup", device)
            cleanup.callback(startup.close)
        layers = runner.run(chosen, device, wanted, deadline)
        cleanup.callback(layers.close)
        yield from itertools.islice(layers, 1)  # after which no process is importing any more
        if startup and time.monotonic() < deadline:
            try:
                yield startup.call("measure", timeout=START_SECONDS)
            except Failure as failure:
                yield [Record("startup", "patch", contenders.SAFEQ, failure=str(failure))]
            startup.close()
        yield from layers
    if "model" in options.groups:
        from benchmarks import whole_model

        yield from ([record] for record in whole_model.run(device, options.quick, wanted, deadline))


def main(argv: Sequence[str] | None = None) -> int:
    """Exit code 1 if safeq failed in a case, or if there was nothing to run."""
    start, options = time.monotonic(), parse(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    run = Run(machine.describe(device))
    slug = re.sub(r"\W+", "-", run.machine["name"].lower())
    output = options.output or RESULTS / f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    with contextlib.closing(measure(options, device, start + options.budget)) as batches:
        for records in batches:
            run.records += records
            run.save(output)
            for outcome in collect(records):
                line = f"{time.monotonic() - start:4.0f} s  {tables.progress(outcome)}"
                print(line, file=sys.stderr, flush=True)
    if not run.records:
        print("No case matches these filters and this budget.", file=sys.stderr)
        return 1
    print(tables.overview(run, WORST_SHOWN))
    cut = " The budget ran out." if time.monotonic() - start > options.budget else ""
    print(f"\nWrote {output} in {time.monotonic() - start:.0f} s.{cut}")
    return int(any(r.failure and contenders.is_ours(r.contender) for r in run.records))


if __name__ == "__main__":
    sys.exit(main())
