"""Runs csrc/'s CUDA kernels on a CPU: g++ compiles them over stand-ins for the PTX and the runtime.

Under `make sanitize` they are built with AddressSanitizer.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
import pytest
from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SANITIZING = "libasan" in os.environ.get("LD_PRELOAD", "")
DYNAMIC_SHARED = re.compile(r"extern __shared__ .*?(\w+) memory\[\];")
INCLUDE = re.compile(r'#include [<"](.+)[>"]')
CHECKS = ["-fsanitize=alignment", "-fno-sanitize-recover=all"]
if SANITIZING:  # the threads' stacks are unknown to it
    CHECKS += ["-fsanitize=address", "--param=asan-stack=0", "-g1"]


def cuda_headers():
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME", "/usr/local/cuda")]
    homes += [Path(nvcc).resolve().parents[1]] if nvcc else []
    for home in homes:
        if (Path(home) / "include" / "cuda_bf16.h").exists() and platform.machine() == "x86_64":
            return Path(home) / "include"
    pytest.skip("the emulator needs CUDA's headers and x86-64")


def sources():
    """By name. The emulator's files take the place of their namesakes."""
    paths = [*(ROOT / "csrc").glob("*.*"), *HERE.glob("*.[ch]*")]
    replacement = r"const auto memory = reinterpret_cast<\1*>(emulator::shared);"
    return {path.name: DYNAMIC_SHARED.sub(replacement, path.read_text()) for path in paths}


def with_includes(name, files):
    """The names of a file and of all that it includes from `files`."""
    included = set(INCLUDE.findall(files[name])) & files.keys()
    return {name}.union(*(with_includes(other, files) for other in included))


def cached(name, ingredients, make):
    """The path of a build product, which `make(path)` writes once for each set of ingredients."""
    folder = (
        ROOT / "build" / "emulator" / hashlib.sha256(str(ingredients).encode()).hexdigest()[:16]
    )
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / name).exists():
            make(folder / "unfinished")
            (folder / "unfinished").rename(folder / name)
    return folder / name


def compile_once(name, files, architecture):
    # Resolved, so that work trees that link to one environment share what was compiled.
    includes = [
        cuda_headers(),
        Path(pybind11.get_include()).resolve(),
        sysconfig.get_path("include"),
    ]
    flags = [
        "-std=c++17",
        "-fPIC",
        "-fvisibility=hidden",
        "-w",
        *(f"-I{i}" for i in [".", *includes]),
    ]
    if name != "bindings.cpp":
        # Only the tiled kernel differs between architectures.
        flags += [f"-DEMULATED_ARCH={architecture if name == 'tiled.cu' else 80}", *CHECKS]
        flags += ["-march=native", "-ffp-contract=off", "-fno-strict-aliasing"]
        flags += ["-O1" if name.endswith(".cu") else "-O3"]
    needed = {other: files[other] for other in sorted(with_includes(name, files))}

    def make(target):
        for other, text in needed.items():
            (target.parent / other).write_text(text)
        subprocess.run(
            ["g++", *flags, "-xc++", "-c", name, "-o", target], cwd=target.parent, check=True
        )

    return cached(f"{name}.o", (needed, flags), make)


@functools.cache
def extension(architecture):
    """`safeq._C` for compute capability 80 or 90, taking the addresses of CPU tensors."""
    files = sources()
    names = sorted((name for name in files if name.endswith((".cu", ".cpp"))), reverse=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda name: compile_once(name, files, architecture), names))
    library = cached(
        "_C.so",
        [path.parent.name for path in objects],
        lambda target: subprocess.run(
            ["g++", "-shared", *CHECKS, *objects, "-o", target], check=True
        ),
    )
    spec = importlib.util.spec_from_file_location(f"sm{architecture}._C", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def largest_shared_bytes(architecture):
    """A variable: the most dynamic shared memory that a launch has asked for."""
    library = ctypes.CDLL(extension(architecture).__file__)
    return ctypes.c_size_t.in_dll(library, "largest_shared_bytes")
