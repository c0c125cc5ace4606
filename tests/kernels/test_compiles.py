import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_triton_kernel_compiles(capability):
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.offline", capability],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    kernels = ["dequantize", "expand", "multiply", "outer", "project", "sum_parts"]
    assert run.stdout.split() == [f"{name}_kernel" for name in kernels]
