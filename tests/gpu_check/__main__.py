"""Check this checkout on a GPU, the most telling steps first. Run it again to resume.

Exit code: 0 green, 1 a step failed, 3 the budget ran out first.
"""

import argparse
import hashlib
import os
import shutil
import sys
import time
from pathlib import Path

import torch

from tests.gpu_check import schedule
from tests.gpu_check.schedule import Step

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build" / "site-packages"  # by this name, graphs tell libraries from the user's code
SOURCES = ["safeq", "triton_kernels", "csrc", "tests", "benchmarks"]
SUFFIXES = {".py", ".cu", ".cuh", ".cpp", ".h"}
# Without torch's pool no graph can be captured, and these capture none.
SANITIZED = [
    *(
        f"tests/kernels/test_{name}.py"
        for name in ["tiles", "linear", "dequantize", "dropout", "groups", "matmul_int8"]
    ),
    *("-k", "cuda or triton"),
]


def steps(folder: Path, gpu: tuple[int, int] | None, wheels: Path | None) -> list[Step]:
    """`gpu` is the card's compute capability."""
    python, no_gpu = [sys.executable, "-m"], "" if gpu else "it needs a GPU"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    )
    # Only this card's kernels, which takes a fraction of the time.
    native = gpu and gpu >= (8, 0) and not torch.version.hip
    architectures = os.environ.get("SAFEQ_CUDA_ARCHS", "{}{}".format(*gpu) if native else "none")

    def pytest(journal: str, *arguments: str) -> list[str]:
        plugin = ["-p", "tests.gpu_check.journal", f"--journal={folder / journal}"]
        return [*python, "pytest", *plugin, "-q", "--tb=short", *arguments]

    def benchmarks(file: str, *arguments: str) -> list[str]:
        return [*python, "benchmarks", "--resume", f"--output={folder / file}.json", *arguments]

    install = ["install", "-q", "--no-index", "--no-deps", "--no-compile", "--upgrade"]
    packages = sorted(map(str, wheels.glob("*.whl"))) if wheels else []
    as_stock = ["--require", "bitsandbytes backend"] if gpu else []
    found = [
        Step("wheels", [*python, "pip", *install, f"--target={SITE}", *packages], prepares=True),
        Step(
            "build",
            [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"],
            {"SAFEQ_CUDA_ARCHS": architectures},
            prepares=True,
        ),
        Step("info", [*python, "safeq", "info"]),
        Step("first-run", pytest("tests.txt", "-rs", "tests/gpu_check/test_first_run.py")),
        Step(
            "tests",
            pytest("tests.txt", "--numprocesses=auto", "-o", "faulthandler_timeout=240"),
            {"OMP_NUM_THREADS": "1"},
        ),
        Step(
            "models",
            benchmarks("models", "--groups", "model", "--cases", "^(nf4|int8)"),
            skip=no_gpu,
        ),
        Step("trainers", benchmarks("trainers", "--groups", "trainers"), skip=no_gpu),
        Step("layers", benchmarks("layers", "--quick", *as_stock)),
        Step(
            "sanitizer",
            [
                *(str(sanitizer), "--error-exitcode=1", "--report-api-errors=no"),
                *pytest("sanitizer.txt", *SANITIZED),
            ],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or an overrun lands in torch's own pool
            skip=no_gpu or ("" if sanitizer else "compute-sanitizer is not installed"),
            fault=r"={9} (Invalid|Misaligned|Illegal|Out-of|Warp|Stack)",
            refusal=r"={9} Error: Device not supported",
        ),
        Step("experts", benchmarks("experts", "--groups", "experts", "loading"), skip=no_gpu),
        Step(
            "experts-model",
            benchmarks("experts-model", "--groups", "model", "--cases", "^A3B"),
            skip=no_gpu,
        ),
        Step(
            "all-layers",
            benchmarks("layers", "--groups", "layers", "startup", *as_stock),
            skip=no_gpu,
        ),
    ]
    return found if wheels else found[1:]


def fingerprint(root: Path, device: str) -> str:
    """Results count only for the source and the card that gave them."""
    digest = hashlib.sha256(device.encode())
    paths = {path.resolve() for name in SOURCES for path in (root / name).rglob("*")}
    for path in sorted({*paths, root.resolve() / "setup.py"}):
        if path.suffix in SUFFIXES and path.is_file():
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:8]


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--budget", type=float, default=540, metavar="SECONDS", help="default: %(default)s")
    add("--folder", type=Path, default=ROOT / "build/gpu-check", help="default: build/gpu-check")
    names = [step.name for step in steps(ROOT, None, None) if not step.prepares]
    add("--steps", nargs="+", choices=names, default=names, help="default: all, in this order")
    add("--wheels", type=Path, metavar="FOLDER", help="install these under build/ first")
    options = parser.parse_args()
    gpu = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    device = torch.cuda.get_device_name() if gpu else "no GPU"
    folder = options.folder.resolve() / fingerprint(ROOT, device)
    wheels = options.wheels and options.wheels.resolve()
    paths = [ROOT, wheels and SITE, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.chdir(ROOT)
    print(f"Checking on {device}", flush=True)
    chosen = [s for s in steps(folder, gpu, wheels) if s.prepares or s.name in options.steps]
    return schedule.run(chosen, folder, options.budget - (time.monotonic() - start))


if __name__ == "__main__":
    sys.exit(main())
