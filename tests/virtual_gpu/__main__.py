"""Run the tests that need a CUDA device on virtual ones, or one Python command."""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.virtual_gpu import build
from tests.virtual_gpu.cards import NVIDIA


class Suite(NamedTuple):
    cards: list[str]  # the first is the current device
    arguments: list[str]  # Python's


def pytest(markers: str, *paths: str) -> list[str]:
    options = ["-q", "--tb=short", "-rsf", "-p", "no:cacheprovider"]
    return ["-m", "pytest", *options, "-m", markers, *paths]


def suites(folder: str) -> dict[str, Suite]:
    """The longest first. A T4 takes no emulated kernel, and so is the quickest card."""
    on_a_t4 = ["tests/graphs", "tests/memory", "tests/loading/test_hub_kernels.py"]
    on_a_t4 += ["tests/layers/test_mixed_batches.py", "tests/merging/test_experts.py"]
    elsewhere = [f"--ignore={path}" for path in (*on_a_t4, "tests/gpu_check")]
    check = ["-m", "tests.gpu_check", f"--folder={folder}", "--budget=3000"]
    return {
        "graphs-and-memory": Suite(["T4"], pytest("not virtual_gpu", *on_a_t4)),
        "cards": Suite(
            ["H100", *(card for card in NVIDIA if card != "H100")],
            pytest("virtual_gpu"),
        ),
        "gpu-only": Suite(["H100"], pytest("gpu and not virtual_gpu", *elsewhere)),
        "graphs-with-experts": Suite(["A100"], pytest("gpu", "tests/graphs/test_experts.py")),
        "gpu-check": Suite(["T4"], [*check, "--steps", "first-run"]),
    }


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        known = suites(folder)
        parser = argparse.ArgumentParser(prog="make virtual-gpu ARGS=...", description=__doc__)
        add = parser.add_argument
        add("--suites", nargs="+", choices=known, default=list(known), help="default: all")
        add("--cards", nargs="+", choices=NVIDIA, default=["H100"], help="for --python")
        add("--python", nargs=argparse.REMAINDER, help="run Python with these arguments instead")
        options = parser.parse_args()
        python = str(build.python_and_torch()[0])
        if options.python:
            return subprocess.call([python, *options.python], env=build.environment(options.cards))
        # The emulator takes the place of the CUDA kernels, so gpu-check need not build them.
        own = dict(OMP_NUM_THREADS="1", SAFEQ_CUDA_ARCHS="none")
        environments = {name: build.environment(known[name].cards) | own for name in options.suites}

        def passes(name: str) -> bool:
            command = [python, *known[name].arguments]
            result = subprocess.run(
                command, env=environments[name], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            heading = f"== {name}, on {', '.join(known[name].cards)}\n"
            print(heading + result.stdout.decode(errors="replace"), flush=True)
            return result.returncode == 0

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = dict(zip(options.suites, pool.map(passes, options.suites), strict=True))
    for name, passed in results.items():
        print(f"{name:22}{'passed' if passed else 'FAILED'}")
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main())
