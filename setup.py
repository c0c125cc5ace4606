"""Builds the CUDA kernels with nvcc and ninja, and the CPU's with g++. safeq runs without either.

SAFEQ_CUDA_ARCHS lists what to build: architectures, and "ptx" for compute_80 code that any later
GPU compiles when it loads it. "none" skips the CUDA kernels.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ARCHITECTURES = os.environ.get("SAFEQ_CUDA_ARCHS", "80 86 89 90 ptx").replace(",", " ").split()
CUDA_HOME = os.environ.get("CUDA_HOME", "/usr/local/cuda")
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=f"{CUDA_HOME}/bin")


def code_generation_flags() -> list[str]:
    """Hopper has its own source path; every other architecture assembles the compute_80 one."""
    portable = ["compute_80" if a == "ptx" else f"sm_{a}" for a in ARCHITECTURES if a != "90"]
    flags = [f"-gencode=arch=compute_80,code=[{','.join(portable)}]"] if portable else []
    return flags + (["-gencode=arch=compute_90a,code=sm_90a"] if "90" in ARCHITECTURES else [])


def ninja_path(path: Path) -> str:
    return str(path.resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def ninja_command(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if ext is not cuda:
            return super().build_extension(ext)
        assert NVCC is not None
        folder = Path(self.build_temp)
        target = Path(self.get_ext_fullpath(ext.name))
        compiler = ninja_command(
            NVCC,
            *("-O3", "-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden"),
            *(f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))),
            *code_generation_flags(),
        )
        objects = {f"{Path(source).stem}.o": Path(source) for source in ext.sources}
        # The CUDA runtime is linked in and hidden, so it need not match torch's.
        linker = ninja_command(NVCC, "-shared", "-Xlinker=--exclude-libs,ALL")
        rules = [
            f"rule compile\n  command = {compiler} -MD -MF $out.d -c $in -o $out",
            "  depfile = $out.d\n  deps = gcc",
            f"rule link\n  command = {linker} $in -o $out",
            *(f"build {name}: compile {ninja_path(source)}" for name, source in objects.items()),
            f"build {ninja_path(target)}: link {' '.join(objects)}\n",
        ]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(rules))
        subprocess.run([sys.executable, "-m", "ninja", "-C", folder], check=True)


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


cuda = Extension("safeq._C", sources("*.cu", "*.cpp"))
cpu = Extension(
    "safeq._cpu",
    sources("cpu/*.cpp"),
    depends=sources("*.h", "cpu/*.h"),
    include_dirs=[pybind11.get_include()],
    extra_compile_args=[
        *("-O3", "-g0", "-std=c++17", "-fvisibility=hidden"),
        *("-fopenmp", "-ffp-contract=off"),
    ],
    extra_link_args=["-fopenmp"],
    optional=True,
)
extensions = []
if sys.platform == "linux" and NVCC is not None and ARCHITECTURES != ["none"]:
    extensions.append(cuda)
if sys.platform == "linux" and platform.machine() == "x86_64":
    extensions.append(cpu)
setup(ext_modules=extensions, cmdclass={"build_ext": BuildWithNinja})
