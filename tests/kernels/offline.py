"""Compiles the Triton kernels that a card's dispatch chooses, on a machine without that card.

Run as `python -m tests.kernels.offline CARD [int8|shared]`, outside Triton's interpreter.
"""

import re
import subprocess
import sys
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from safeq.backends import triton as backend
from safeq.backends.oracle import Samples
from safeq.backends.triton.compiled import Compiled
from tests.kernels.cards import profile
from tests.kernels.workloads import chosen_variants, plan_layers_in_int8, plan_shared_launches

MOST_SPILLED_BYTES = 256  # a thread; a tile that is too large spills thousands
INT8_MMA = re.compile(r"mma\S*\.s32\.s8\.s8")


def compile_only(capability):
    """Makes launches compile and do nothing else. Returns the binaries, by hash, as they come."""
    target, binaries = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: target)
    )

    def launch(self, grid, *arguments):
        binary = self.kernel.warmup(*arguments, *self.fixed, grid=grid, **self.options)
        binaries[binary.hash] = binary

    Compiled.__call__ = launch
    return binaries


def spilled_bytes(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main():
    card, faults, workload = profile(sys.argv[1]), [], sys.argv[2:]
    binaries, most_spilled = compile_only(card.capability), 0 if workload else MOST_SPILLED_BYTES
    if workload == ["shared"]:
        chosen = chosen_variants(card, "triton", [(plan_shared_launches, "no nvcc")])
    elif workload == ["int8"]:
        chosen = chosen_variants(card, "triton", [(plan_layers_in_int8, None)])
        chosen = [(spec, variant) for spec, variant in chosen if spec.kernel == "matmul_int8"]
    else:
        chosen = chosen_variants(card, "triton")
    for spec, variant in chosen:
        known = len(binaries)
        backend.bind(spec, variant)(*Samples(card.device).operands(spec))
        for binary in list(binaries.values())[known:]:
            spilled, shared = spilled_bytes(binary), binary.metadata.shared
            if spilled > most_spilled or shared > card.shared_bytes:
                faults.append(f"{binary.name}: {spilled=}, {shared=}, {variant}, {spec}")
            if binary.name == "matmul_int8_kernel" and not INT8_MMA.search(binary.asm["ptx"]):
                faults.append(f"no int8 tensor-core instruction: {variant}, {spec}")
    print(*sorted({binary.name for binary in binaries.values()}))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
