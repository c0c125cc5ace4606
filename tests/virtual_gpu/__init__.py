"""CUDA devices on a machine that has none, under an unmodified CUDA build of torch.

docs/testing.md says how it works, and what it does not imitate.
"""

import os

# "values" computes everything on the CPU. "counts" launches the real kernels into the void.
MODE = os.environ.get("VIRTUAL_GPU_MODE")
