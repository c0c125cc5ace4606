import pytest

from benchmarks.__main__ import main
from benchmarks.records import Run

pytestmark = pytest.mark.slow
LABEL = "test 128>128 nf4 bf16 r8 x2"


def test_a_run_writes_its_records_and_prints_the_targets(tmp_path, capsys):
    output = tmp_path / "run.json"
    arguments = ["--case", "forward", LABEL, "--contenders", "safeq", "peft"]
    assert main([*arguments, "--output", str(output)]) == 0
    run = Run.load(output)
    assert [(r.case, r.contender) for r in run.records] == [(LABEL, "safeq"), (LABEL, "peft")]
    assert all(record.us > 0 and 0 < record.error < 0.01 for record in run.records)
    assert "torch" in run.machine["versions"]
    assert "Every layer case over peft" in capsys.readouterr().out

    # Nothing is left to resume, and a required target without a result is a failure.
    assert main([*arguments, "--output", str(output), "--resume", "--require", "nothing"]) == 1
    assert Run.load(output) == run
    assert "FAILED no target with 'nothing'" in capsys.readouterr().out

    run.machine["name"] = "another card"
    run.save(output)
    with pytest.raises(SystemExit, match="other hardware"):
        main([*arguments, "--output", str(output), "--resume"])


def test_filters_that_match_nothing_write_nothing(tmp_path, capsys):
    output = tmp_path / "run.json"
    assert main(["--quick", "--cases", "no such case", "--output", str(output)]) == 1
    assert "No case matches" in capsys.readouterr().err
    assert not output.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case", "backward", LABEL], "the group of a case is one of"),
        (["--case", "forward", "test 128>128 nf4 bf16"], "needs a number of rows"),
        (["--cases", "("], "not a regular expression"),
        (["--resume"], "needs --output"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
