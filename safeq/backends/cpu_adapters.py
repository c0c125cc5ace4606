"""The launchers of the CPU kernels for DoRA and for mixed batches."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.interface import Launcher, Mix, Norms, Scale, ScaleBack
from safeq.backends.native import DTYPES, addresses, format_of
from safeq.backends.specs import RowsSpec, WeightSpec
from safeq.weights import QuantizedWeight

KERNELS = ("norms", "scale", "scale_back", "mix")


def _factors(adapters: Sequence[Adapter]) -> list[tuple[int, int, int, int, float]]:
    return [
        (a.A.data_ptr(), a.B.data_ptr(), DTYPES[a.A.dtype], a.A.shape[0], a.scaling)
        for a in adapters
    ]


def _norms(extension: ModuleType, spec: WeightSpec) -> Norms:
    run, form, device = extension.norms, format_of(extension, spec), spec.profile.device
    dtypes = DTYPES[spec.math.decoded], DTYPES[spec.math.adapter]

    def launch(weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        out = torch.empty(spec.format.out_features, dtype=torch.float32, device=device)
        run(form, *addresses(weight), *dtypes, *_factors([adapter]), out.data_ptr())
        return out

    return launch


def _scale(extension: ModuleType, spec: RowsSpec) -> Scale:
    run, width = extension.scale, spec.width
    read, written = DTYPES[spec.dtype], DTYPES[spec.other_dtype]

    def launch(out: Tensor, z: Tensor, gains: Tensor, bias: Tensor | None) -> None:
        added = (0, 0) if bias is None else (bias.data_ptr(), DTYPES[bias.dtype])
        rows = z.numel() // width
        run((out.data_ptr(), written), (z.data_ptr(), read), gains.data_ptr(), added, rows, width)

    return launch


def _scale_back(extension: ModuleType, spec: RowsSpec) -> ScaleBack:
    run, width = extension.scale_back, spec.width
    of_dy, of_z = DTYPES[spec.dtype], DTYPES[spec.other_dtype]

    def launch(dy: Tensor, z: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
        dz, sums = torch.empty_like(z), torch.empty_like(gains)
        run(
            (dz.data_ptr(), of_z), sums.data_ptr(), (dy.data_ptr(), of_dy), (z.data_ptr(), of_z),
            gains.data_ptr(), z.numel() // width, width,
        )  # fmt: skip
        return dz, sums

    return launch


def _mix(extension: ModuleType, spec: RowsSpec) -> Mix:
    run, width = extension.mix, spec.width

    def launch(out: Tensor, x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int]) -> None:
        length = out.numel() // (width * len(owners))
        tensors = (out.data_ptr(), DTYPES[out.dtype]), (x.data_ptr(), DTYPES[x.dtype])
        run(*tensors, _factors(adapters), owners, length, x.shape[-1], width)

    return launch


def bind(extension: ModuleType, spec: WeightSpec | RowsSpec) -> Launcher:
    if isinstance(spec, WeightSpec):
        return _norms(extension, spec)
    if spec.kernel == "mix":
        return _mix(extension, spec)
    return (_scale if spec.kernel == "scale" else _scale_back)(extension, spec)
