"""Time safeq beside its peers, on a GPU or (with smaller sizes) on a CPU.

Exit code 1 if safeq failed in a case, a required target was missed, or there was nothing to run.
"""

import argparse
import contextlib
import math
import re
import sys
import time
from collections.abc import Generator, Sequence
from pathlib import Path

import torch

from benchmarks import contenders, runner, tables, targets
from benchmarks.layers import catalog
from benchmarks.layers.cases import EXPERT_GROUPS, LAYER_GROUPS, Case
from benchmarks.models.cases import model_cases
from benchmarks.records import RESULTS, Record, Run, describe_machine
from benchmarks.trainers.cases import trainer_cases

GROUPS = ["layers", "experts", "model", "trainers", "startup", "loading"]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="a few layer cases for each target")
    add("--groups", nargs="+", choices=[*GROUPS, *LAYER_GROUPS], help="default: all")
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
    add("--resume", action="store_true", help="add the cases that the output file lacks")
    add("--require", metavar="TEXT", help="fail unless the targets with this in their name are met")
    options = parser.parse_args(argv)
    options.groups = options.groups or (["layers"] if options.quick or options.case else [*GROUPS])
    options.groups += LAYER_GROUPS * ("layers" in options.groups)
    options.groups += EXPERT_GROUPS * ("experts" in options.groups)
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
    if options.resume and not options.output:
        parser.error("--resume needs --output")
    return options


def measure(
    options: argparse.Namespace, device: torch.device, earlier: Sequence[Record]
) -> Generator[list[Record], None, None]:
    done = {(record.group, record.case, record.contender) for record in earlier}

    def wanted(group: str, label: str, contender: str) -> bool:
        if (group, label, contender) in done:
            return False
        named = contender in (options.contenders or [contender]) and options.cases.search(label)
        return bool(named) and (group in options.groups or (group == "copy" and layers))

    on_gpu, layers = device.type == "cuda", "layers" in options.groups
    yield from runner.run_layers(
        options.case or catalog.layers(on_gpu, options.quick), device, wanted
    )
    yield from runner.run_layers(catalog.experts(on_gpu), device, wanted)
    published = [record for path in RESULTS.glob("*.json") for record in Run.load(path).records]
    measured = {(record.case, record.contender) for record in published}
    yield from runner.run_models(model_cases(on_gpu), device, wanted, measured)
    yield from runner.run_trainers(trainer_cases(on_gpu), device, wanted)


def main(argv: Sequence[str] | None = None) -> int:
    start, options = time.monotonic(), parse(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    run = Run(describe_machine(device))
    slug = re.sub(r"\W+", "-", run.machine["name"].lower())
    output = options.output or RESULTS / f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    if options.resume and output.exists():
        earlier = Run.load(output)
        if any(earlier.machine[key] != run.machine[key] for key in ("name", "versions")):
            sys.exit(f"{output} is from other hardware or other versions: choose a new file.")
        run = earlier
    with contextlib.closing(measure(options, device, list(run.records))) as batches:
        for records in batches:
            run.records += records
            run.save(output)
            seconds = time.monotonic() - start
            for outcome in Run(run.machine, records).outcomes:
                print(f"{seconds:4.0f} s  {tables.progress(outcome)}", file=sys.stderr, flush=True)
            if seconds > options.budget:
                print("The budget ran out. --resume runs the rest.", file=sys.stderr)
                break
    if not run.records:
        print("No case matches these filters.", file=sys.stderr)
        return 1
    print(f"{tables.scorecard(run)}\n\nWrote {output} in {time.monotonic() - start:.0f} s.")
    faults = [
        f"{r.case}, {r.contender}"
        for r in run.records
        if r.failure and contenders.is_ours(r.contender)
    ]
    if options.require:
        required = [figure for figure in targets.figures(run) if options.require in figure.name]
        faults += [figure.name for figure in required if not figure.met]
        faults += [f"no target with {options.require!r} has a result"] * (not required)
    for fault in faults:
        print(f"FAILED {fault}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
