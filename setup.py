"""Builds the CUDA kernels with nvcc and ninja, and the CPU's with g++. safeq runs without either.

SAFEQ_CUDA_ARCHS lists what to build: architectures, and "ptx" for compute_80 code that any later
GPU compiles when it loads it. "none" skips the CUDA kernels. If it lists any, the install fails
when they do not build. Otherwise it goes on without them, and leaves the cause for `safeq info`.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

REQUESTED = os.environ.get("SAFEQ_CUDA_ARCHS", "").replace(",", " ").split()
CUDA_HOME = os.environ.get("CUDA_HOME", "/usr/local/cuda")
ON_PATH, IN_CUDA_HOME = shutil.which("nvcc"), shutil.which("nvcc", path=f"{CUDA_HOME}/bin")
COMPILERS = [nvcc for nvcc in (ON_PATH, IN_CUDA_HOME) if nvcc and sys.platform == "linux"]
FAILURE_NOTE = "cuda_build_failure.txt"  # in the package; safeq/backends/cuda reads it

Version = tuple[int, int]


def run(*command: str | Path) -> str:
    """The command's output. If it fails, the error is the line that says why."""
    try:
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise CompileError(str(error)) from error
    if result.returncode:
        print(result.stdout, file=sys.stderr)
        output = re.sub(r"ninja: build stopped.*", "", result.stdout).strip()
        lines = output.splitlines() or [f"{command[0]} failed without a message"]
        causes = (line for line in lines if re.search(r"\b(error|fatal) *:|cannot find", line))
        raise CompileError(next(causes, lines[-1]).strip())
    return result.stdout


def usable_version(nvcc: str) -> Version:
    release = re.search(r"release (\d+)\.(\d+)", run(nvcc, "--version"))
    if release is None:
        raise CompileError(f"{nvcc} --version names no CUDA release")
    if (version := (int(release[1]), int(release[2]))) < (11, 8):
        raise CompileError(f"{nvcc} is {release[0]}, and they need CUDA 11.8 or later")
    return version


def usable_compiler() -> tuple[str, Version]:
    """A distribution's old nvcc is often on the PATH, beside a newer one in CUDA_HOME."""
    faults = []
    for nvcc in COMPILERS:
        try:
            return nvcc, usable_version(nvcc)
        except CompileError as fault:
            faults.append(fault)
    missing = f"they need Linux, and nvcc on the PATH or in {CUDA_HOME}/bin"
    raise faults[0] if faults else CompileError(missing)


def code_generation_flags(version: Version) -> list[str]:
    """Each virtual architecture is a pass of the compiler, so real ones share them."""
    blackwell = ["100", "120"] if version >= (12, 8) else []
    targets: dict[str, list[str]] = {}
    for name in REQUESTED or ["80", "86", "89", "90", *blackwell, "ptx"]:
        if name == "ptx":
            virtual, real = "80", "compute_80"
        elif not name.isdecimal() or int(name) < 80:
            raise CompileError(
                f"SAFEQ_CUDA_ARCHS has {name!r}, but takes 'ptx', compute capabilities from 80 on "
                "(86 for 8.6), or 'none' alone"
            )
        elif name == "90" and version >= (12, 0):
            virtual, real = "90a", "sm_90a"  # adds wgmma, which only Hopper has
        else:  # 90 adds programmatic dependent launch
            virtual, real = "90" if int(name) >= 90 else "80", f"sm_{name}"
        targets.setdefault(virtual, []).append(real)
    return [f"-gencode=arch=compute_{v},code=[{','.join(reals)}]" for v, reals in targets.items()]


def ninja_path(path: Path) -> str:
    return str(path.resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def ninja_command(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")


def build_with_nvcc(sources: list[str], folder: Path, target: Path) -> None:
    nvcc, version = usable_compiler()
    compiler = ninja_command(
        nvcc,
        *("-O3", "-std=c++17", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"),
        *(f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))),
        *code_generation_flags(version),
    )
    objects = {f"{Path(source).stem}.o": Path(source) for source in sources}
    # The CUDA runtime is linked in and hidden, so it need not match torch's.
    linker = ninja_command(nvcc, "-shared", "-Xlinker=--exclude-libs,ALL")
    rules = [
        f"rule compile\n  command = {compiler} -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = {linker} $in -o $out",
        *(f"build {name}: compile {ninja_path(source)}" for name, source in objects.items()),
        f"build {ninja_path(target)}: link {' '.join(objects)}\n",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(rules))
    print(f"Compiling the CUDA kernels with {nvcc}, which can take minutes.", flush=True)
    run(sys.executable, "-m", "ninja", "-C", folder)


class BuildExtensions(build_ext):
    failure: str | None = None  # why the CUDA kernels did not build

    def run(self) -> None:
        super().run()
        library = Path(self.get_ext_fullpath(cuda.name))
        note = library.with_name(FAILURE_NOTE)
        note.unlink(missing_ok=True)
        if self.failure or not (self.inplace or cuda in self.extensions):
            library.unlink(missing_ok=True)  # an earlier build's would not match this Python code
        if self.failure:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(self.failure, encoding="utf-8")

    def build_extension(self, ext: Extension) -> None:
        if ext is not cuda:
            return super().build_extension(ext)
        target = Path(self.get_ext_fullpath(ext.name))
        try:
            build_with_nvcc(ext.sources, Path(self.build_temp), target)
        except CompileError as error:
            self.failure = f"the CUDA kernels did not build: {error}"
            raise CompileError(self.failure) from error  # only a warning if they are optional


class BuildModules(build_py):
    def run(self) -> None:
        # An editable install imports from the source tree, so it needs the link itself.
        link = Path("safeq/triton_kernels")
        if self.editable_mode and link.is_file() and sys.platform == "linux":
            link.unlink()
            link.symlink_to("../triton_kernels")
        super().run()


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


cuda = Extension("safeq._C", sources("*.cu", "*.cpp"), optional=not REQUESTED)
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
if (REQUESTED or COMPILERS) and REQUESTED != ["none"]:
    extensions.append(cuda)
if sys.platform == "linux" and platform.machine() == "x86_64":
    extensions.append(cpu)
setup(
    # The top-level folder's own name would shadow OpenAI's package. safeq/triton_kernels links to
    # it, but a zip archive or a checkout on Windows has a small file in the link's place.
    packages=sorted({*find_namespace_packages(include=["safeq*"]), "safeq.triton_kernels"}),
    package_dir={"safeq.triton_kernels": "triton_kernels"},
    ext_modules=extensions,
    cmdclass={"build_ext": BuildExtensions, "build_py": BuildModules},
)
