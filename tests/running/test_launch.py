"""A program under `safeq run` is the process that it would be without. None here imports torch."""

import json
import signal
import subprocess
import sys
import zipapp

import pytest

from safeq.cli import main
from tests.running.processes import ROOT, SAFEQ_RUN, finish, variables

DESCRIBE = """
import json, sys
modules = sorted(set(sys.modules) - {"__future__"})
custom = getattr(sys.modules.get("sitecustomize"), "__file__", None)
names = __name__, __package__, globals().get("__file__"), sys.modules["__main__"].__doc__
print(json.dumps([sys.argv, sys.path, names, custom, modules, sys.stdin.read()]))
"""
ARGUMENTS = ["--graphs", "-m", "--m", "--", "-h", "--version", "two words", "", "é"]
OPTIONS = "from safeq.cli.run import patch_options; print(patch_options())"


def script(folder, text, name="program.py"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    return name


@pytest.mark.parametrize("own_sitecustomize", [False, True])
@pytest.mark.parametrize(
    "program", [["app/__main__.py"], ["app"], ["app.pyz"], ["-m", "app"], ["plain"], ["-"]], ids=str
)
def test_the_program_sees_what_python_would_show_it(tmp_path, program, own_sitecustomize):
    script(tmp_path, DESCRIBE, "app/__main__.py")
    script(tmp_path, DESCRIBE, "plain")
    zipapp.create_archive(tmp_path / "app")
    script(tmp_path, "", f"mine/{'sitecustomize' if own_sitecustomize else 'other'}.py")
    typed = DESCRIBE if program == ["-"] else "typed"
    ours, python = (
        finish([*start, *program, *ARGUMENTS], tmp_path, tmp_path / "mine", input=typed)
        for start in (SAFEQ_RUN, [sys.executable])
    )
    assert (ours.returncode, ours.stderr) == (0, "")
    assert json.loads(ours.stdout) == json.loads(python.stdout)
    assert ("mine/sitecustomize.py" in ours.stdout) == own_sitecustomize


def test_a_broken_sitecustomize_is_reported_as_ever(tmp_path):
    script(tmp_path, "import missing_package", "mine/sitecustomize.py")
    done = finish([*SAFEQ_RUN, script(tmp_path, "")], tmp_path, tmp_path / "mine")
    assert done.stderr.count("No module named 'missing_package'") == 2  # safeq's and the program's


def test_an_empty_pythonpath_does_not_become_the_current_folder(tmp_path):
    name = tmp_path / script(tmp_path, "import sys; print(sys.path)")
    ours, python = (
        finish([*start, name], ROOT, env={"PYTHONPATH": ""})
        for start in (SAFEQ_RUN, [sys.executable])
    )
    assert ours.stdout == python.stdout != ""


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--graphs", "--"], {"graphs": True}),
        (["--matmul", "int8", "--memory=0.5"], {"matmul": "int8", "memory": 0.5}),
        (["--graphs", "-m", "safeq", "run", "--memory", "1"], {"graphs": True, "memory": 1.0}),
    ],
)
def test_only_the_given_flags_reach_a_grandchild(tmp_path, flags, options):
    text = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {OPTIONS!r}])"
    done = finish([*SAFEQ_RUN, *flags, script(tmp_path, text)], tmp_path)
    assert (done.stdout, done.stderr) == (f"{options}\n", "")


def test_a_command_is_found_past_a_folder_of_its_name(tmp_path):
    (tmp_path / "sh").mkdir()
    done = finish([*SAFEQ_RUN, "--graphs", "sh", "-c", f"python -c '{OPTIONS}'; exit 9"], tmp_path)
    assert (done.returncode, done.stdout) == (9, "{'graphs': True}\n")


def test_a_shell_script_gets_the_usual_broken_pipe(tmp_path):
    name = script(tmp_path, "#!/bin/sh\nyes | head -n 1", "train.sh")
    (tmp_path / name).chmod(0o755)
    done = finish([*SAFEQ_RUN, f"./{name}"], tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "y\n", "")


def test_unbuffered_output_stays_so(tmp_path):
    name = script(tmp_path, "import os; print('seen'); os._exit(7)")
    done = finish([sys.executable, "-u", *SAFEQ_RUN[1:], name], tmp_path)
    assert (done.returncode, done.stdout) == (7, "seen\n")


@pytest.mark.parametrize(
    ("text", "code"), [("raise SystemExit(42)", 42), ("raise OSError('mine')", 1), ("(", 1)]
)
def test_exits_and_tracebacks_are_the_programs(tmp_path, text, code):
    name = script(tmp_path, text)
    ours, python = (finish([*start, name], tmp_path) for start in (SAFEQ_RUN, [sys.executable]))
    assert ours.returncode == code
    assert ours.stderr == python.stderr


@pytest.mark.parametrize(
    ("name", "code"), [("SIGTERM", -15), ("SIGKILL", -9), ("SIGINT", -2), ("SIGUSR1", 5)]
)
def test_signals_reach_the_program_and_nothing_is_left(tmp_path, name, code):
    text = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
print(os.getpid(), flush=True)
time.sleep(60)
"""
    (tmp_path / "temporary").mkdir()
    env = variables(tmp_path) | {"TMPDIR": str(tmp_path / "temporary")}
    command = [*SAFEQ_RUN, script(tmp_path, text)]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(getattr(signal, name))
        assert process.wait(timeout=30) == code
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["program.py", "temporary"]


def test_a_python_without_safeq_says_so_and_goes_on(tmp_path):
    script(tmp_path, "", "transformers/modeling_utils.py")
    script(tmp_path, "", "safeq.py")  # hides the real one
    name = script(tmp_path, "import transformers.modeling_utils; print('done')")
    script(tmp_path, "", "transformers/__init__.py")
    done = finish([*SAFEQ_RUN, tmp_path / name], ROOT)
    assert done.stdout == "done\n"
    assert f"{sys.executable} cannot import safeq" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["--matmul", "fp8", "a.py"], "invalid choice"),
        (["--graph", "a.py"], "unrecognized arguments: --graph"),
        *((["--memory", share, "a.py"], "not a share") for share in ("0", "90", "nan", "a.py")),
    ],
)
def test_bad_flags_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.py", "neither a script nor a command"), ("./headless", "cannot start ./headless")],
)
def test_what_cannot_start_is_named(tmp_path, name, message):
    (tmp_path / script(tmp_path, "echo", "headless")).chmod(0o755)
    done = finish([*SAFEQ_RUN, name], tmp_path)
    assert done.returncode == 2 and message in done.stderr
