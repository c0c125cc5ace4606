"""Figures, tables and the plot, from made-up records."""

from xml.etree import ElementTree

import pytest

from benchmarks import report, tables, targets
from benchmarks.outcomes import by_machine, collect
from benchmarks.records import Record, Run

GPU = {"device": "cuda", "name": "Test GPU", "host": "Test host", "versions": {"torch": "2"}}
CPU = {"device": "cpu", "name": "Test CPU", "host": "Test CPU", "versions": {"torch": "2"}}
ONE_ROW, EIGHT_ROWS = "8B 4096>14336 nf4 bf16 r16 x1", "8B 4096>14336 nf4 bf16 r16 x8"


def records(group, label, **times):
    return [
        Record(group, label, name.replace("_", "+"), us, failure=None if us else "a fault")
        for name, us in times.items()
    ]


RECORDS = [
    *records("copy", "ceiling 1000>1000 nf4 bf16", dense=2.0),  # 2 TB/s
    *records("forward", ONE_ROW, safeq=20.0, peft=200.0, unsloth=160.0, dense=1.0),
    *records("forward", EIGHT_ROWS, safeq=20.0, peft=40.0, unsloth=90.0, dense=1.0),
    *records("forward", "held-out 512>512 nf4 bf16 r8 x4", safeq=10.0, peft=5.0),
    *records("model", "nf4 step 2x256", safeq=3e5, safeq_graphs=1e5, peft=6e5, unsloth=2.5e5),
]


def figure(name, chosen=RECORDS):
    return {f.name: f for f in targets.figures(collect(chosen), on_gpu=True)}[name]


@pytest.mark.parametrize(
    ("name", "value", "met"),
    [
        ("4-bit, 1 to 32 rows", (8 * 2) ** 0.5, True),  # without the floor and the held-out shape
        ("4-bit, 1 to 32 rows: the worst 8B case", 2, True),
        ("Held-out shapes, 1 to 32 rows", 0.5, False),
        ("Every layer case over peft + bitsandbytes: the worst", 0.5, False),
        ("4-bit, one row, large shapes: share of copy bandwidth", 30.306e6 / 20e-6 / 2e12, True),
        ("Whole model, nf4 step 2x256: safeq+graphs over unsloth", 2.5, False),
        ("Whole model, nf4 step 2x256: safeq over peft", 2, True),
    ],
)
def test_figures(name, value, met):
    assert figure(name).value == pytest.approx(value, rel=1e-4)
    assert figure(name).met == met


def test_a_target_is_not_met_while_safeq_fails_in_one_of_its_cases():
    failed = records("forward", "1B 64>64 nf4 bf16 x2", safeq=None, peft=9.0)
    assert not figure("4-bit, 1 to 32 rows", RECORDS + failed).met
    assert "| safeq | a fault | 1 |" in tables.sections(Run(GPU, failed))["Failures"]


def test_the_worst_ratio_comes_first():
    lines = tables.sections(Run(GPU, RECORDS))["Forward, µs"].splitlines()
    assert [line.split(" | ")[1] for line in lines[2:]] == ["2.00x", "8.00x"]


def test_a_run_survives_its_file(tmp_path):
    Run(GPU, RECORDS).save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == Run(GPU, RECORDS)


def test_runs_of_one_machine_are_joined_and_the_later_record_counts():
    again = Run(GPU, records("forward", ONE_ROW, safeq=16.0))
    gpu, cpu = by_machine([Run(CPU, RECORDS), Run(GPU, RECORDS), again])
    assert [o.speedup() for o in collect(gpu.records) if o.label == ONE_ROW] == [10]
    assert cpu == Run(CPU, RECORDS)


def test_the_docs_are_redrawn_between_their_markers(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text(f"Before.\n{report.BEGIN}\nstale\n{report.END}\nAfter.\n")
    report.update_docs([Run(GPU, RECORDS), Run(CPU, RECORDS)], tmp_path)
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n") and "stale" not in text
    assert "### Test GPU" in text and "### Test CPU" in text and ONE_ROW in text
    assert "Test GPU" in "".join(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())


def test_a_page_without_markers_is_left_alone(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text("Prose.")
    with pytest.raises(ValueError, match="needs the lines"):
        report.update_docs([Run(GPU, RECORDS)], tmp_path)
    assert page.read_text() == "Prose."
