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


def compile_once(folder, name, flags):
    target = folder / f"{name}.{hashlib.sha256(str(flags).encode()).hexdigest()[:8]}.o"
    if not target.exists():
        subprocess.run(["g++", *flags, "-xc++", "-c", folder / name, "-o", target], check=True)
    return target


def build(folder, files, architecture, library):
    includes = [folder, cuda_headers(), pybind11.get_include(), sysconfig.get_path("include")]
    checks = ["-fsanitize=alignment", "-fno-sanitize-recover=all"]
    if SANITIZING:  # the threads' stacks are unknown to it
        checks += ["-fsanitize=address", "--param=asan-stack=0", "-g1"]
    common = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-w", *(f"-I{i}" for i in includes)]

    def flags(name):
        if name == "bindings.cpp":
            return common
        # Only the tiled kernel differs between architectures.
        emulated = f"-DEMULATED_ARCH={architecture if name == 'tiled.cu' else 80}"
        numerics = ["-march=native", "-ffp-contract=off", "-fno-strict-aliasing"]
        return [*common, *checks, *numerics, emulated, "-O1" if name.endswith(".cu") else "-O3"]

    for name, text in files.items():
        (folder / name).write_text(text)
    names = [name for name in files if name.endswith((".cu", ".cpp"))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda name: compile_once(folder, name, flags(name)), names))
    subprocess.run(["g++", "-shared", *checks, *objects, "-o", library], check=True)


@functools.cache
def extension(architecture):
    """`safeq._C` for compute capability 80 or 90, taking the addresses of CPU tensors."""
    files = sources()
    digest = hashlib.sha256(str(sorted(files.items())).encode()).hexdigest()[:16]
    folder = ROOT / "build" / "emulator" / digest
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"sm{architecture}{'-sanitized' * SANITIZING}.so"
    with FileLock(folder / "lock"):
        if not library.exists():
            build(folder, files, architecture, library)
    spec = importlib.util.spec_from_file_location(f"sm{architecture}._C", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def largest_shared_bytes(architecture):
    """A variable: the most dynamic shared memory that a launch has asked for."""
    library = ctypes.CDLL(extension(architecture).__file__)
    return ctypes.c_size_t.in_dll(library, "largest_shared_bytes")
