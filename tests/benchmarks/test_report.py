"""Targets, tables and the plot from made-up records, and the docs from the published ones."""

from xml.etree import ElementTree

import pytest

from benchmarks import headlines, plot, report, tables, targets
from benchmarks.contenders import LAYERS_ONLY
from benchmarks.records import RESULTS, Record, Run, by_machine

ONE_ROW, EIGHT_ROWS = "8B 4096>14336 nf4 bf16 r16 x1", "8B 4096>14336 nf4 bf16 r16 x8"
FEW = "4-bit forward, rows 1 to 32: safeq over the best peer"


def machine(name="Test GPU", version="1.0"):
    device = "cuda" if "GPU" in name else "cpu"
    return {"device": device, "name": name, "host": "Test host", "versions": {"safeq": version}}


def records(group, label, times):
    return [
        Record(group, label, name, us, failure=None if us else "a fault")
        for name, us in times.items()
    ]


RECORDS = [
    *records("copy", "ceiling 1000>1000 nf4 bf16", dict(dense=2.0)),  # 2 TB/s
    *records("forward", ONE_ROW, dict(safeq=20.0, peft=200.0, unsloth=160.0, dense=1.0)),
    *records("forward", EIGHT_ROWS, dict(safeq=20.0, peft=40.0, unsloth=90.0, dense=1.0)),
    *records("forward", EIGHT_ROWS, {"safeq-bitsandbytes": 50.0}),
    *records("forward", "held-out 512>512 nf4 bf16 r8 x4", dict(safeq=10.0, peft=5.0)),
    *records("model", "nf4 step 2x256", {"safeq+graphs+liger": 1e5, "unsloth": 2.5e5}),
    *records("model", "nf4 step 2x256", dict(safeq=3e5, peft=6e5)),
    *records("model", "SmolLM2-bf16 step 2x256", {"safeq": 7e5, "safeq+memory": 5e5}),
    *records("model", "SmolLM2-bf16 token batch 1", dict(safeq=1e4, peft=3e4)),
    *records(
        "experts-forward",
        "A3B 2048>768 nf4 mixed r16 x1",
        dict(safeq=10.0, peft=15.0, replace_parameter_4bit=70.0),
    ),
    Record(
        "loading",
        "A3B load",
        "safeq",
        1e6,
        peak_gib=1.2,
        facts=dict(loaded_gib=0.75, block_gib=0.25),
    ),
]


def figure(name, where="Test GPU", more=()):
    return {f.name: f for f in targets.figures(Run(machine(where), [*RECORDS, *more]))}[name]


@pytest.mark.parametrize(
    ("where", "name", "value", "met"),
    [
        ("GPU", FEW, (8 * 2) ** 0.5, True),  # without the floor and the held-out shape
        ("GPU", f"8B {FEW}, the worst", 2, True),
        ("GPU", "held-out forward, rows 1 to 32: safeq over the best peer", 0.5, False),
        ("GPU", "Every layer case over peft: the worst", 0.5, False),
        ("GPU", "The bitsandbytes backend over peft: the worst", 0.8, False),
        ("GPU", "4-bit, one row, large shapes: share of copy bandwidth", 0.75765, True),
        ("GPU", "nf4 step 2x256: safeq over unsloth", 2.5 / 3, False),
        ("GPU", "nf4 step 2x256: safeq over peft", 2, True),
        ("GPU", "experts-forward, rows 1 to 512: safeq over the best peer, the worst", 1.5, False),
        ("AVX2", "8B 4-bit bf16 forward, rows 1 to 4: safeq over peft, the worst", 10, True),
        ("AVX512", "SmolLM2-bf16 step 2x256: safeq+memory over safeq", 1.4, True),
        ("AVX2", "SmolLM2-bf16 token batch 1: safeq over peft", 3, True),
        (
            "AVX512",
            "experts-forward, rows 1: safeq over replace_parameter_4bit, the worst",
            7,
            True,
        ),
        ("AVX512", "`safeq.load`'s peak against its result plus one dense block", 1.2, False),
    ],
)
def test_figures(where, name, value, met):
    assert figure(name, where).value == pytest.approx(value, rel=1e-4)
    assert figure(name, where).met == met


def test_a_target_is_missed_where_safeq_fails_but_not_where_its_peer_does():
    ours = records("forward", "1B 64>64 nf4 bf16 x2", dict(safeq=None, peft=9.0))
    theirs = records("forward", "1B 64>64 nf4 bf16 x2", dict(safeq=9.0, peft=None))
    assert not figure(FEW, more=ours).met and figure(FEW, more=theirs).met
    assert "a fault" in tables.sections(Run(machine(), ours))["Failures"]


def test_the_options_of_a_long_step_have_their_targets():
    label = "nf4 step 4x2048"
    taken = {"unsloth": (750, 8), "safeq": (650, 9), "safeq+int8-backward": (500, 9.9)}
    taken |= {"safeq+memory": (600, 40), "safeq+int8+memory": (300, 40)}
    more = [Record("model", label, name, us, peak_gib=gib) for name, (us, gib) in taken.items()]
    met = [figure(f"{label}: {name} over unsloth", more=more).met for name in list(taken)[1:]]
    assert met == [True, True, False, True]
    name = "Peak memory of safeq+int8-backward against safeq: the worst"
    assert figure(name, more=more).value == pytest.approx(1.1)


def test_a_trainers_step_is_held_to_its_share_of_distinct_tokens():
    label, times = "SmolLM2-fp32 DPO, TRL", {"safeq": 6e5, LAYERS_ONLY: 1e6, "peft": 1.5e6}
    more = [Record("trainers", label, n, us, facts={"distinct": 0.5}) for n, us in times.items()]
    assert not figure(f"{label}: safeq over {LAYERS_ONLY}", "AVX2", more).met
    excess = figure("A step against what its distinct tokens predict: the worst", "AVX2", more)
    assert excess.value == pytest.approx(1.2) and not excess.met
    table = headlines.blocks([Run(machine("AVX2"), more)])["cpu trainers"]
    assert table.splitlines()[2] == "| DPO, TRL | 50% | 600 | 1000 | 1500 | 2.50x |"


def test_the_worst_ratio_comes_first():
    lines = tables.sections(Run(machine(), RECORDS))["Forward, µs"].splitlines()
    assert [line.split(" | ")[1] for line in lines[2:]] == ["0.50x", "2.00x", "8.00x"]


def test_a_run_survives_its_file(tmp_path):
    Run(machine(), RECORDS).save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == Run(machine(), RECORDS)


def test_runs_are_joined_within_a_machine_and_a_version_and_the_later_record_counts():
    again = records("forward", ONE_ROW, dict(safeq=16.0))
    machines = [machine("CPU"), machine(version="0.9"), machine()]
    new, old, cpu = by_machine([*(Run(m, RECORDS) for m in machines), Run(machine(), again)])
    assert [o.speedup() for o in new.outcomes if o.label == ONE_ROW] == [10]
    assert (old, cpu) == (Run(machines[1], RECORDS), Run(machines[0], RECORDS))


def test_what_did_not_run_gets_no_number():
    other = Run(machine("Other GPU"), records("model", "nf4 step 2x256", {"peft+liger": 4e5}))
    blocks = headlines.blocks([Run(machine(), RECORDS), other])
    assert blocks["dense models"].splitlines()[-1].count("not run") == 4
    assert blocks["experts model"] == "Not measured."


def test_the_readme_shows_only_cases_that_both_peers_ran():
    alone = records("model", "nf4 token batch 1", dict(safeq=1e4, peft=3e4))
    table = headlines.blocks([Run(machine(), [*RECORDS, *alone])])["nf4 model"]
    assert table.splitlines()[2:] == [
        "| Training step, 2 x 256 tokens | plain patch | 300 | 600 | 250 |",
        "| Training step, 2 x 256 tokens | with graphs and Liger | 100 | 600 | 250 |",
    ]


def test_figures_are_redrawn_between_their_markers(tmp_path):
    page = "Before.\n<!-- figures: gpu layers -->\nstale\n<!-- end -->\nAfter.\n"
    text = report.redraw(page, [Run(machine(), RECORDS)])
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n") and "stale" not in text
    assert "| 4-bit, 1 to 32 rows | 4.00x (2.00x) |" in text
    plot.draw(Run(machine(), RECORDS), tmp_path / "speed.svg")
    assert "Test GPU" in "".join(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_published_results(page):
    runs = by_machine(map(Run.load, sorted(RESULTS.glob("*.json"))))
    text = page.read_text(encoding="utf-8")
    assert report.redraw(text, runs) == text, "run python -m benchmarks.report --docs"
