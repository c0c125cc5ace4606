"""Print result files as tables, or draw the docs' tables and the README's plot from them."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import plot, tables
from benchmarks.outcomes import by_machine
from benchmarks.records import RESULTS, Run

DOCS = Path(__file__).parents[1] / "docs"
BEGIN, END = "<!-- results: python -m benchmarks.report --docs -->", "<!-- end of results -->"
LONG_TABLE = 14  # lines; longer ones are folded in the docs


def render(runs: Sequence[Run], fold: bool) -> str:
    parts = []
    for run in runs:
        parts += [f"### {run.machine['name']}", tables.hardware(run), tables.summary(run)]
        for title, table in tables.sections(run).items():
            if fold and table.count("\n") > LONG_TABLE:
                parts += [f"<details><summary>{title}</summary>", table, "</details>"]
            else:
                parts += [f"**{title}**", table]
    return "\n\n".join(filter(None, parts))


def update_docs(runs: Sequence[Run], docs: Path) -> None:
    page = docs / "benchmarks.md"
    before, begin, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"{page} needs the lines {BEGIN} and {END}")
    body = render(runs, fold=True)
    page.write_text(f"{before}{BEGIN}\n\n{body}\n\n{END}{after}", encoding="utf-8")
    plot.draw(runs[0], docs / "speed.svg")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        default=sorted(RESULTS.glob("*.json")),
        help="default: benchmarks/results/*.json. For one card and case, the last file counts",
    )
    parser.add_argument(
        "--docs", action="store_true", help="rewrite docs/benchmarks.md's tables and docs/speed.svg"
    )
    options = parser.parse_args(argv)
    if not options.files:
        parser.error("there are no results yet: run python -m benchmarks")
    try:
        runs = by_machine(map(Run.load, options.files))
        if options.docs:
            update_docs(runs, DOCS)
        else:
            print(render(runs, fold=False))
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
