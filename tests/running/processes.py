"""Starting `safeq run` as a user does: on the CPU, offline, and from this copy of safeq."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.integration.test_distributed import ENVIRONMENT

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SAFEQ_RUN = [sys.executable, "-m", "safeq", "run"]


def variables(folder, *python_path):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    own = dict(
        PATH=path,
        PYTHONPATH=os.pathsep.join(map(str, [*python_path, ROOT])),
        HF_HOME=str(folder / "hub"),
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    return os.environ | ENVIRONMENT | own


def finish(command, folder, *python_path, env=None, **options):
    env = variables(folder, *python_path) | (env or {})
    options = dict(capture_output=True, text=True, timeout=600) | options
    return subprocess.run(list(map(str, command)), cwd=folder, env=env, **options)
