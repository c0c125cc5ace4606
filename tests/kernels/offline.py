"""Compiles the Triton kernels that a GPU would launch, on a machine without one.

Run as `python -m tests.kernels.offline CAPABILITY`, outside Triton's interpreter.
"""

import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from safeq.backends.hardware import Hardware
from triton.backends.compiler import GPUTarget

from safeq.backends import probe
from safeq.backends import triton as backend
from safeq.backends.specs import AdapterSpec, Math, WeightSpec
from safeq.backends.triton import tuning
from safeq.backends.triton.compiled import Compiled
from safeq.weights import Format

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMALLEST_SHARED_MEMORY = 99 << 10  # of compute capabilities 8.6 and 8.9
MOST_SPILLED_BYTES = 256  # a thread; a tile that is too large spills thousands


def compile_only(capability):
    """Makes launches compile and do nothing else. Returns the list that collects the binaries."""
    target, binaries = GPUTarget("cuda", capability, 32), []
    triton.runtime.driver.set_active(
        mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: target)
    )

    def launch(self, grid, *arguments):
        binaries.append(self.kernel.warmup(*arguments, *self.fixed, grid=grid, **self.options))

    Compiled.__call__ = launch
    tuning.hardware = lambda device: Hardware(capability, 108, SMALLEST_SHARED_MEMORY, 40 << 20)
    return binaries


def launch_small(spec, variant):
    small = probe.miniature(spec)._replace(device=CPU)
    backend.bind(small, variant)(*probe.arguments(small, CPU))


def specs():
    nested = Format("nf4", 4096, 4096, BF16, 64, 256)
    single = Format("fp4", 4096, 4096, FP16, 64)
    int8 = Format("int8", 4096, 4096, FP32)
    yield WeightSpec("dequantize", GPU, nested._replace(in_features=101), Math(FP32, FP32))
    yield WeightSpec("dequantize", GPU, int8._replace(layout="col_ampere"), Math(FP16, FP16))
    for form, math, rank, rows in (
        (nested, Math(BF16, BF16), 16, 1),
        (nested, Math(BF16, BF16), 128, 32),
        (single, Math(FP16, FP32), 256, 8),
        (int8, Math(FP32, FP32), 7, 4),
    ):
        weight = WeightSpec("fold", GPU, form, math, rank, FP32, rows=32768)
        if math.compute != FP32:
            yield weight
        product = weight._replace(kernel="multiply", rows=rows, out_dtype=math.compute)
        yield product._replace(bias_dtype=math.compute)
        if rows == 32:
            yield product._replace(transposed=True, given_low=True)
        masked = rank != 16
        adapter = AdapterSpec(
            "outer", GPU, math, 512 * rows, 14336, math.compute, rank, FP32, masked, masked
        )
        yield adapter._replace(projects=True, rows=8192 if rank == 16 else adapter.rows)
        yield adapter._replace(kernel="expand", accumulates=True)


def spilled_bytes(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main():
    binaries = compile_only(int(sys.argv[1]))
    for spec in specs():
        launch_small(spec, backend.choose(spec))
    for binary in binaries:
        assert spilled_bytes(binary) <= MOST_SPILLED_BYTES, (binary.name, spilled_bytes(binary))
        assert binary.metadata.shared <= SMALLEST_SHARED_MEMORY, (
            binary.name,
            binary.metadata.shared,
        )
    print(*sorted({binary.name for binary in binaries}))


if __name__ == "__main__":
    main()
