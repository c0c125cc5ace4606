"""The README's plot: one layer's speed as the rows grow."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.contenders import PEFT, SAFEQ, UNSLOTH
from benchmarks.headlines import CONFIGURATIONS, where
from benchmarks.records import Run
from benchmarks.targets import select

COLOURS = {SAFEQ: "#0b5394", UNSLOTH: "#e69f00", PEFT: "#9aa0a6"}
PANELS = {"forward": "8B 4096>14336 nf4 bf16 r16", "training": "8B 4096>14336 nf4 autocast r16"}


def draw(run: Run, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    figure.suptitle(f"One layer, without the host's time, against stock: {where(run)}")
    for axes, (group, label) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        series = [o for o in select(run, group) if o.case._replace(rows=0).label == label]
        series.sort(key=lambda outcome: outcome.case.rows)
        rows = [outcome.case.rows for outcome in series]
        for name, colour in COLOURS.items():
            speeds = [outcome.speedup(name, PEFT) for outcome in series]
            axes.plot(rows, speeds, "o-", ms=3, color=colour, label=CONFIGURATIONS[name])
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(title=f"{group}: {label}", xlabel="rows", ylabel="times as fast", ylim=(0, None))
    axes.legend(frameon=False)
    # Equal results give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "safeq"}):
        figure.savefig(path, metadata={"Date": None})
