"""Print result files: the scorecard and every case. Or redraw the figures in the docs from them."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import headlines, plot, tables, targets
from benchmarks.records import RESULTS, Run, by_machine

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- figures: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def render(run: Run) -> str:
    parts = [f"## {run.machine['name']}", tables.hardware(run), tables.scorecard(run)]
    parts += [f"### {title}\n\n{table}" for title, table in tables.sections(run).items()]
    return "\n\n".join(filter(None, parts))


def redraw(text: str, runs: Sequence[Run]) -> str:
    blocks = headlines.blocks(runs)
    return BLOCK.sub(lambda found: f"{found[1]}\n{blocks[found[2]]}\n\n{found[3]}", text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        default=sorted(RESULTS.glob("*.json")),
        help="default: benchmarks/results/*.json. For one machine and case, the last file counts",
    )
    parser.add_argument("--docs", action="store_true", help="redraw the README's and docs' figures")
    options = parser.parse_args(argv)
    try:
        runs = by_machine(map(Run.load, options.files))
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"Not a results file: {error!r}")
    if not options.docs:
        print("\n\n".join(map(render, runs)))
        return
    for page in PAGES:
        page.write_text(redraw(page.read_text(encoding="utf-8"), runs), encoding="utf-8")
    plot.draw(next(run for run in runs if targets.select(run, "forward")), ROOT / "docs/speed.svg")


if __name__ == "__main__":
    main()
