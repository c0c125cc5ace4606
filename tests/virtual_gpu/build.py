"""Builds what a process needs to see virtual devices, and gives it its environment."""

import functools
import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path

from tests.emulator import ROOT, cached, cuda_headers
from tests.virtual_gpu.cards import NVIDIA

NATIVE = Path(__file__).parent / "native"
# torch and bitsandbytes load these when they are imported, in child processes too.
ENTRY_POINTS = """
[torch.backends]
virtual_gpu = tests.virtual_gpu.device:after_torch
[bitsandbytes.backends]
virtual_gpu = tests.virtual_gpu.device:after_bitsandbytes
"""


@functools.cache
def python_and_torch() -> tuple[Path, Path]:
    """An interpreter that has a CUDA build of torch, and that package's folder.

    Beside a CPU build, it is that of an environment which adds only torch to this one.
    """
    torch = importlib.metadata.distribution("torch")
    if Path(str(torch.locate_file("torch/lib/libtorch_cuda.so"))).exists():
        return Path(sys.executable), Path(str(torch.locate_file("torch")))
    release = torch.version.partition("+")[0]
    home = (ROOT / "build" / f"torch-{release}-cuda").resolve()  # work trees may link to one
    python = home / "bin" / "python"
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    if not (home / "installed").exists():
        print(f"Installing the CUDA build of torch {release}, which takes 4 GB.", flush=True)
        venv.create(home, symlinks=True)
        outer = sysconfig.get_path("purelib")
        (site / "outer.pth").write_text(f"import site; site.addsitedir({outer!r})\n")
        # With `==`, a `+cpu` build would satisfy it.
        install = ["pip", "install", "--quiet", "--no-compile", f"torch==={release}"]
        subprocess.run([python, "-m", *install], check=True)
        (home / "installed").touch()
    return python, site / "torch"


def _library(name: str, inputs: Sequence[Path], *flags: str) -> Path:
    def make(target: Path) -> None:
        common = ["-std=c++20", "-O1", "-fPIC", "-shared", f"-I{cuda_headers()}"]
        subprocess.run(["g++", *common, *inputs, *flags, "-o", target], check=True)

    contents = [path.read_bytes() for path in (*inputs, *sorted(NATIVE.glob("*.h")))]
    return cached(name, (contents, flags), make)


@functools.cache
def _runtime() -> Path:
    """One library plays the CUDA runtime, the driver, cuBLAS and NVML."""
    sources = sorted(set(NATIVE.glob("*.cpp")) - {NATIVE / "operators.cpp"})
    library = _library("libcuda.so.1", sources, "-Wl,-soname,libcuda.so.1")
    if not (nvml := library.with_name("libnvidia-ml.so.1")).exists():
        nvml.symlink_to(library.name)
    metadata = library.with_name("virtual_gpu-0.dist-info")
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: virtual_gpu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    return library


@functools.cache
def _operators() -> Path:
    torch = python_and_torch()[1]
    version = next(torch.parent.glob("torch-*.dist-info")).name
    flags = [f"-I{torch}/include", f"-I{sysconfig.get_path('include')}", f"-L{torch}/lib"]
    flags += [f"-l{name}" for name in ("c10", "c10_cuda", "torch_cpu", "torch_cuda")]
    flags += ["-ltorch_python", f'-DTORCH_DISTRIBUTION="{version}"']  # a new torch rebuilds it
    return _library("operators.so", [NATIVE / "operators.cpp"], *flags)


def _real_launchers() -> Path:
    """`safeq._C` again, without the CUDA runtime that setup.py links into it."""
    sources = {path.stem for path in (ROOT / "csrc").iterdir()}
    if not (objects := sorted(p for p in ROOT.glob("build/temp.*/*.o") if p.stem in sources)):
        sys.exit("Counting needs the CUDA kernels: run `make extension`, with nvcc installed.")
    return _library("_C.so", objects)


def environment(cards: Sequence[str], mode: str = "values") -> dict[str, str]:
    """The variables of a process that sees these cards. The mode is "values" or "counts"."""
    folder = _runtime().parent
    variables = os.environ | {
        "VIRTUAL_GPU_MODE": mode,
        "VIRTUAL_GPU_CARDS": "\n".join(" ".join(map(str, (*NVIDIA[c], c))) for c in cards),
        "VIRTUAL_GPU_OPERATORS": str(_operators()),
        "LD_PRELOAD": str(_runtime()),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_INTERPRET": str(int(mode == "values")),
    }
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    for name, paths in dict(LD_LIBRARY_PATH=[folder], PYTHONPATH=[ROOT, folder]).items():
        variables[name] = os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))
    if mode == "counts":
        variables["VIRTUAL_GPU_LAUNCHERS"] = str(_real_launchers())
    return variables
