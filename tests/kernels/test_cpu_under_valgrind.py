"""Valgrind's processor has AVX2 and no AVX512, and it sees every access outside a buffer."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

# Without torch, which would take minutes to import there. Buffers are of their exact sizes.
EVERY_PATH = """
import array, itertools, sys
sys.path.insert(0, sys.argv[1])
import _cpu

assert _cpu.instruction_sets() == ["AVX2"]
try:
    _cpu.select("AVX512-BF16")
except ValueError:
    _cpu.select("AVX2")

buffers = []
def address(size, values=(0,), code="B"):
    buffers.append(array.array(code, values) * size)
    return buffers[-1].buffer_info()[0]

E, N, K, RANK = 2, 7, 64, 3
for (bits, nested), dtype in zip([(4, -1), (4, 8), (8, -1)] * 3, [0, 1, 2, 1, 2, 0, 2, 0, 1]):
    size, form = 2 if dtype else 4, _cpu.Format(bits, N, K, 6 - dtype % 2, nested, 0)
    blocks = 1 + (dtype % 2 if bits == 4 else 0)  # in a row
    scales, tables = E * N * blocks * (1 if nested > 0 else 4), 4 * (274 if nested > 0 else 16)
    weight = address(E * N * K * bits // 8), address(scales), address(tables)
    form.dequantize(*weight, address(N * K * size), dtype, 0)
    for transposed, rows, grouped in itertools.product([False, True], [1, 7, 20], [False, True]):
        inputs, outputs = (N, K) if transposed else (K, N)
        bound = _cpu.Matmul(form, transposed, *[dtype] * 4, RANK, 0, not transposed, 0, 0, 0, 1)
        if grouped:
            order, offsets = address(1, range(rows), "i"), address(1, [0, 0, rows], "i")
            bound = bound.grouped(E, 1, address(rows, [1], "i"), order, offsets, 1, E * RANK, E)
        sizes = rows * inputs, E * outputs, rows * outputs, E * RANK * K, E * N * RANK
        operands = [address(count * size) for count in sizes]
        bound.matmul(rows, *weight, *operands, 1.0, address(4 * rows * RANK), 0, 0)
        segment = (*weight, *operands, 1.0, address(4 * rows * RANK), 0)
        for count, activation in [] if grouped else [(3, 0)] if transposed else [(3, 0), (2, 1)]:
            _cpu.Launch([bound] * count, activation).matmul(rows, [segment] * count, 0)
    adapter = address(RANK * K * size), address(N * RANK * size), dtype, RANK, 1.0
    _cpu.norms(form, *weight, dtype, dtype, adapter, address(4 * N))
    y, z, dz = ((address(6 * N * size), dtype) for _ in range(3))
    _cpu.scale(y, z, address(4 * N), (address(N * size), dtype), 6, N)
    _cpu.scale_back(dz, address(4 * N), y, z, address(4 * N), 6, N)
    adapter = address(RANK * 13 * size), *adapter[1:]
    _cpu.multi_lora(y, (address(6 * 13 * size), dtype), [adapter], [-1, 0], 3, 13, N)
    _cpu.fingerprint(address(77), 77, 0, 0)
print("all ran")
"""


@pytest.mark.slow
def test_avx2_needs_no_avx512_and_stays_inside_its_buffers():
    extension = importlib.util.find_spec("safeq._cpu")
    if extension is None or shutil.which("valgrind") is None:
        pytest.skip("needs the CPU kernels and valgrind")
    options = "-q", "--undef-value-errors=no", "--partial-loads-ok=no"
    python = sys.executable, "-S", "-c", EVERY_PATH, os.path.dirname(extension.origin)
    settings = {"PYTHONMALLOC": "malloc", "OMP_NUM_THREADS": "1", "LD_PRELOAD": ""}
    done = subprocess.run(
        ["valgrind", *options, *python], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.stdout == "all ran\n", done.stderr
    # The dynamic loader has reports of its own, which never begin in the extension's frames.
    reports = done.stderr.split("== \n")
    assert not [report for report in reports if "/_cpu." in report and "_dl_" not in report]
