"""Building a wheel with compilers that do and do not work. A script stands in for nvcc."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOTE = "safeq/cuda_build_failure.txt"
NEW_GCC = "crt/host_config.h:132:2: error: #error -- unsupported GNU version!"
NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release {release}, V{release}.1" && exit
echo "$@" >> "$0.log"
{failure}
while [ "$1" != -o ]; do [ "$1" = -MF ] && touch "$2"; shift; done
touch "$2"
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the kernels build only on Linux"),
]


class Project:
    """A copy of the checkout as pip unpacks it from a zip archive, which has no links."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "source"
        built = shutil.ignore_patterns("__pycache__", "*.so", "triton_kernels", Path(NOTE).name)
        for name in ("safeq", "csrc", "triton_kernels"):
            shutil.copytree(ROOT / name, self.root / name, ignore=built)
        for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, self.root)
        (self.root / "safeq" / "triton_kernels").write_text("../triton_kernels")
        (folder / "bin").mkdir()
        (folder / "bin" / "touch").symlink_to(shutil.which("touch"))

    def add_nvcc(self, release, error=None, place="bin"):
        nvcc = self.folder / place / "nvcc"
        nvcc.parent.mkdir(parents=True, exist_ok=True)
        failure = f"echo 'In file included from x:'; echo '{error}' >&2; exit 1" if error else ""
        nvcc.write_text(NVCC.format(release=release, failure=failure))
        nvcc.chmod(0o755)
        return nvcc

    def run(self, *arguments, archs=""):
        """There is no g++ on its PATH, so the CPU kernels take no time."""
        variables = {
            "PATH": str(self.folder / "bin"),
            "CUDA_HOME": str(self.folder / "cuda"),
            "SAFEQ_CUDA_ARCHS": archs,
            "CC": "absent",
            "CXX": "absent",
            "PYTHONPATH": "",
        }
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=self.root,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def build(self, kind="wheel", archs=""):
        program = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
        return self.run("-c", program, archs=archs)

    def wheel(self, kind="wheel", archs=""):
        """Its files' contents, by name."""
        result = self.build(kind, archs)
        assert result.returncode == 0, result.stdout
        [path] = (self.root / "dist").glob("*.whl")
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def has_cuda_kernels(files):
    return any(name.startswith("safeq/_C.") for name in files)


def targets(nvcc):
    """The real architectures of each virtual one that nvcc was asked for."""
    flags = re.findall(r"-gencode=arch=(\w+),code=\[(.*?)\]", Path(f"{nvcc}.log").read_text())
    return {virtual: real.split(",") for virtual, real in flags}


AMPERE_AND_ADA = {"compute_80": ["sm_80", "sm_86", "sm_89", "compute_80"]}
HOPPER = {"compute_90a": ["sm_90a"]}


@pytest.mark.parametrize(
    ("release", "archs", "expected"),
    [
        ("11.8", "", AMPERE_AND_ADA | {"compute_90": ["sm_90"]}),
        ("12.6", "", AMPERE_AND_ADA | HOPPER),
        ("12.8", "", AMPERE_AND_ADA | HOPPER | {"compute_90": ["sm_100", "sm_120"]}),
        ("13.0", "86,121", {"compute_80": ["sm_86"], "compute_90": ["sm_121"]}),
    ],
)
def test_each_release_builds_what_it_can(project, release, archs, expected):
    nvcc = project.add_nvcc(release)
    files = project.wheel(archs=archs)
    assert has_cuda_kernels(files) and NOTE not in files
    assert targets(nvcc) == expected


@pytest.mark.parametrize(
    ("release", "error", "cause"),
    [
        ("11.5", None, "is release 11.5, and they need CUDA 11.8 or later"),
        ("12.0", NEW_GCC, NEW_GCC),
        ("13.0", "Killed", "Killed"),
        ("unknown", None, "names no CUDA release"),
    ],
)
def test_an_unusable_nvcc_fails_the_install_only_on_request(project, release, error, cause):
    project.add_nvcc(release, error)
    files = project.wheel()
    assert not has_cuda_kernels(files) and "safeq/cli/__init__.py" in files
    assert files[NOTE].decode().endswith(cause) and b"\n" not in files[NOTE]
    result = project.build(archs="80")
    assert result.returncode and result.stdout.strip().endswith(cause)


def test_an_old_nvcc_on_the_path_gives_way_to_cuda_homes(project):
    project.add_nvcc("11.5")
    newer = project.add_nvcc("12.6", place="cuda/bin")
    assert has_cuda_kernels(project.wheel())
    assert targets(newer) == AMPERE_AND_ADA | HOPPER


def test_a_request_that_cannot_be_met_is_refused(project):
    assert "they need Linux, and nvcc" in project.build(archs="80").stdout
    project.add_nvcc("13.0")
    result = project.build(archs="8.6")
    assert result.returncode and "SAFEQ_CUDA_ARCHS has '8.6'" in result.stdout


def test_nothing_of_an_earlier_build_is_installed(project):
    project.add_nvcc("11.5")
    assert NOTE in project.wheel()
    for release, archs, built in (("13.0", "", True), ("13.0", "none", False)):
        project.add_nvcc(release)
        files = project.wheel(archs=archs)
        assert has_cuda_kernels(files) == built and NOTE not in files


def test_a_failed_build_in_place_leaves_its_cause_and_no_stale_kernels(project):
    for release, built in (("13.0", True), ("11.5", False)):
        project.add_nvcc(release)
        assert project.run("setup.py", "build_ext", "--inplace").returncode == 0
        assert any((project.root / "safeq").glob("_C.*")) == built
        assert (project.root / NOTE).exists() != built


def test_a_zip_archive_installs_the_triton_kernels(project):
    files = project.wheel()
    assert not has_cuda_kernels(files) and NOTE not in files
    kernels = list((ROOT / "triton_kernels").glob("*.py"))
    assert kernels and all(
        files[f"safeq/triton_kernels/{k.name}"] == k.read_bytes() for k in kernels
    )
    assert all(name.startswith(("safeq/", "safeq-")) for name in files)


def test_a_zip_archive_has_them_in_an_editable_install_too(project):
    site = project.folder / "site"
    site.mkdir()
    for name, content in project.wheel("editable").items():
        if "/" not in name:
            (site / name).write_bytes(content)
    # Finds the module without running safeq/__init__.py, which would import torch.
    program = f"""
import importlib.util, site, sys
site.addsitedir({str(site)!r})
sys.modules["safeq"] = importlib.util.module_from_spec(importlib.util.find_spec("safeq"))
print(importlib.util.find_spec("safeq.triton_kernels.matmul").origin)
"""
    found = project.run("-S", "-c", program).stdout.strip()
    assert Path(found).resolve() == project.root / "triton_kernels" / "matmul.py", found


def test_the_sdist_builds_the_same_wheel(project):
    from_source = project.wheel().keys()
    assert project.build("sdist").returncode == 0
    [sdist] = (project.root / "dist").glob("*.tar.gz")
    subprocess.run(["tar", "-xf", sdist, "-C", project.folder], check=True)
    project.root = project.folder / sdist.name.removesuffix(".tar.gz")
    assert project.wheel().keys() == from_source
