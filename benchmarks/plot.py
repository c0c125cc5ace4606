"""The README's plot: whole-model speed, and one layer's speed-up as the rows grow."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.contenders import PEFT, SAFEQ, UNSLOTH
from benchmarks.outcomes import Outcome, collect
from benchmarks.records import Run

COLOURS = {
    PEFT: "#9aa0a6",
    "peft+liger": "#c9ccd1",
    UNSLOTH: "#e69f00",
    SAFEQ: "#56b4e9",
    "safeq+liger": "#3a8fc7",
    "safeq+graphs": "#0b5394",
    "safeq+graphs+liger": "#072f54",
}
STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "safeq",  # equal results give an equal file
}


def draw(run: Run, path: Path) -> None:
    outcomes = collect(run.records)
    models = [o for o in outcomes if o.group == "model" and o.us(PEFT)]
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, 6.4 if models else 3.2), layout="constrained")
        layout = [["model", "model"]] * bool(models) + [["forward", "training"]]
        axes = figure.subplot_mosaic(layout)  # type: ignore[arg-type]
        figure.suptitle(f"Speed relative to peft + bitsandbytes, {run.machine['name']}")
        if models:
            _bars(axes["model"], models)
        for group, title in [("forward", "forward"), ("training", "forward + backward")]:
            _curves(axes[group], [o for o in outcomes if o.group == group], title)
        keys: dict[str, Artist] = {}
        for panel in axes.values():
            handles, labels = panel.get_legend_handles_labels()
            keys.update(zip(labels, handles, strict=True))
        figure.legend(keys.values(), keys.keys(), loc="outside lower center", ncols=len(COLOURS))
        figure.savefig(path, metadata={"Date": None})


def _bars(axes: Axes, outcomes: Sequence[Outcome]) -> None:
    widest = max(len(outcome.records) for outcome in outcomes)
    for centre, outcome in enumerate(outcomes):
        speeds = {name: speed for name in COLOURS if (speed := outcome.speedup(name, PEFT))}
        for place, (name, speed) in enumerate(speeds.items()):
            width = 0.88 / widest
            at = centre + (place - (len(speeds) - 1) / 2) * width
            bar = axes.bar(at, speed, width, color=COLOURS[name], label=name)
            axes.bar_label(bar, fmt="%.1f", fontsize=6.5)
    labels = [
        " ".join(o.label.split()[:2]) + "\n" + " ".join(o.label.split()[2:]) for o in outcomes
    ]
    axes.set_xticks(range(len(outcomes)), labels)
    axes.set(title="Whole model", ylabel="times as fast")


def _curves(axes: Axes, outcomes: Sequence[Outcome], title: str) -> None:
    """The layer that was timed at the most row counts; among equals, the largest."""
    layers: dict[str, list[Outcome]] = {}
    for outcome in sorted(outcomes, key=lambda o: o.case.rows):
        layers.setdefault(outcome.case._replace(rows=0).label, []).append(outcome)
    if not layers:
        axes.set_axis_off()
        return
    label, series = max(layers.items(), key=lambda item: (len(item[1]), item[1][0].case.weights))
    for name in (SAFEQ, UNSLOTH, PEFT):
        points = [(o.case.rows, speed) for o in series if (speed := o.speedup(name, PEFT))]
        if points:
            axes.plot(*zip(*points, strict=True), "o-", ms=3, color=COLOURS[name], label=name)
    axes.set(title=f"One layer, {title}\n{label}", xlabel="rows", ylabel="times as fast")
    axes.set_xscale("log")
    ticks = [4**power for power in range(8) if series[0].case.rows <= 4**power]
    ticks = [tick for tick in ticks if tick <= series[-1].case.rows]
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(bottom=0)
