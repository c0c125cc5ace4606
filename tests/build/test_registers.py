"""Spills and registers of the compiled CUDA kernels, read from the extension that was built."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from safeq.backends.cuda.tuning import TILINGS

pytestmark = pytest.mark.slow
extension = pytest.importorskip("safeq._C", reason="the CUDA kernels are not built")
knobs = pytest.importorskip("triton.knobs", reason="cuobjdump comes with Triton")

CHECKED_RELEASE = 13000  # CI's. Each release of the compiler allocates registers in its own way.
# For a thread. Only tiles of 128 tokens spill.
SPILLED_BYTES = {80: 0, 86: 0, 89: 0, 90: 0, 100: 128, 120: 64}
MOST_SPILLED_BYTES = 256  # with any other release or architecture
REGISTERS_IN_SM = 65536


@pytest.fixture(scope="module")
def kernels():
    """Architecture, mangled name, registers and bytes of stack."""
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", extension.__file__]
    dump = subprocess.run(command, capture_output=True, text=True)
    if dump.returncode and extension.built_version() != CHECKED_RELEASE:
        pytest.skip(f"Triton's cuobjdump cannot read this release's code: {dump.stderr}")
    assert dump.returncode == 0, dump.stderr
    sections = dump.stdout.split("arch = sm_")[1:]
    found = [
        (int(re.match(r"\d+", section)[0]), name, int(registers), int(stack))
        for section in sections
        for name, registers, stack in re.findall(
            r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", section
        )
    ]
    assert found or "Fatbin elf" not in "".join(sections), "cuobjdump's output has changed"
    return found or pytest.skip("only PTX was built")


def test_spills_stay_within_each_architectures_bound(kernels):
    bounds = SPILLED_BYTES if extension.built_version() == CHECKED_RELEASE else {}
    for architecture, name, _, stack in kernels:
        assert stack <= bounds.get(architecture, MOST_SPILLED_BYTES), (architecture, name)


def test_hoppers_products_overlap(kernels):
    """Where it cannot prove that safe, the compiler waits after each, and reports no error."""
    names = [
        name for arch, name, _, _ in kernels if arch == 90 and "tiled_kernelI13__nv_bf" in name
    ]
    if not names or extension.built_version() != CHECKED_RELEASE:
        pytest.skip("it needs sm_90a code from CI's release")
    tool = knobs.nvidia.cuobjdump.path
    command = [tool, "-sass", "-arch=sm_90a", f"--function={','.join(names)}", extension.__file__]
    environment = os.environ | {"NVDISASM_PATH": str(Path(knobs.nvidia.nvdisasm.path).parent)}
    dump = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    functions = dump.stdout.split("Function : ")[1:]
    assert len(functions) == len(names)
    for code in functions:
        assert 0 < code.count("WARPGROUP.DEPBAR") < code.count("HGMMA"), code.split()[0]


def test_an_sm_holds_as_many_tiled_blocks_as_the_tuning_expects(kernels):
    for tiling in TILINGS:
        tile = tiling.tile
        instance = re.compile(rf"tiled_kernel.*Lb[01]ELi{tile.tokens}ELi{tile.warps}E")
        most = max(registers for _, name, registers, _ in kernels if instance.search(name))
        allotted = -(-most // 8) * 8  # a thread's registers come in eights
        assert tiling.resident * 32 * tile.warps * allotted <= REGISTERS_IN_SM, tile
