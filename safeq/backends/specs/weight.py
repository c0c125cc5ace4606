"""The kernels that read a quantized weight: dequantize, fold, matmul and matmul_int8."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from safeq.backends import oracle
from safeq.backends.adapter import Adapter
from safeq.backends.device import CPU_CHUNK, DeviceProfile
from safeq.backends.launch import Activation, Launch, Segment, ready, ready_weight
from safeq.backends.oracle import Samples
from safeq.backends.specs import (
    DEFINITIONS,
    ComputeDtypes,
    Definition,
    Grouping,
    SegmentSpec,
    shorten,
)
from safeq.backends.specs.adapter import AdapterSpec, narrowed_xa
from safeq.private import torch as private
from safeq.weights import Format, QuantizedWeight, rotation, row_range, slices
from safeq.weights import dequantize as dequantize_in_torch
from safeq.weights.rounding import is_spread_evenly

# Weights that a forward matmul dequantizes at once. A CPU would page a larger temporary in anew on
# every call, and on a GPU stock's int8 matmul makes no dense copy at all.
_CPU_SLICE, _GPU_SLICE = 2**22, 2**24

_EXACT_SUM = 2**10  # products of 127 by 127 whose sum float32 holds

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


class WeightSpec(NamedTuple):
    kernel: Literal["dequantize", "fold", "matmul", "matmul_int8", "norms"]
    profile: DeviceProfile
    format: Format  # with groups, of one expert
    dtypes: ComputeDtypes
    rank: int = 0
    factor_dtype: torch.dtype | None = None  # of A and B
    rows: int = 0  # of the result, rounded up by `row_bucket`
    out_dtype: torch.dtype | None = None
    bias_dtype: torch.dtype | None = None
    transposed: bool = False
    given_xa: bool = False
    groups: Grouping | None = None
    tile: int = 0  # for "matmul_int8", whose tiles are timed against each other
    # Of a matmul with several weights. `out_features` is then their sum, and `rank` the largest.
    segments: tuple[SegmentSpec, ...] = ()
    activation: Activation | None = None  # the epilogue of two segments

    @staticmethod
    def shared(specs: Sequence["WeightSpec"], activation: Activation | None = None) -> "WeightSpec":
        """They can share a launch if the result's `each` gives them back."""
        if len(specs) == 1:
            return specs[0]
        first = max(specs, key=lambda spec: spec.rank)
        segments = tuple(
            SegmentSpec(spec.format.out_features, spec.rank, spec.bias_dtype is not None)
            for spec in specs
        )
        return first._replace(
            format=first.format._replace(out_features=sum(s.width for s in segments)),
            bias_dtype=next((spec.bias_dtype for spec in specs if spec.bias_dtype), None),
            segments=segments,
            activation=activation,
        )

    def each(self) -> tuple["WeightSpec", ...]:
        """The spec of each segment alone."""
        alone = self._replace(segments=(), activation=None)
        each = (
            (alone._replace(rank=rank) if rank else alone.without_adapter())._replace(
                format=self.format._replace(out_features=width),
                bias_dtype=self.bias_dtype if biased else None,
            )
            for width, rank, biased in self.segments
        )
        return tuple(each) or (self,)

    def without_adapter(self) -> "WeightSpec":
        segments = tuple(segment._replace(rank=0) for segment in self.segments)
        return self._replace(rank=0, factor_dtype=None, given_xa=False, segments=segments)

    @property
    def x_width(self) -> int:
        """The length of the matmul's sums."""
        return self.format.out_features if self.transposed else self.format.in_features

    @property
    def out_width(self) -> int:
        return self.format.in_features if self.transposed else self.format.out_features

    @property
    def projects(self) -> bool:
        return self.kernel == "matmul" and self.rank > 0 and not self.given_xa

    @property
    def dithers(self) -> bool:
        """Whether a fold rounds up or down by a dither, rather than to the nearest value."""
        spread = is_spread_evenly(self.format)
        return self.kernel == "fold" and not spread and self.dtypes.dequantized != torch.float32

    def projection(self) -> "AdapterSpec":
        """For the scaling * x A^T that a matmul needs unless it is given."""
        assert self.factor_dtype is not None
        if self.segments:  # for those that have an adapter
            return AdapterSpec.shared([own.projection() for own in self.each() if own.rank])
        return AdapterSpec(
            "project", self.profile, self.dtypes, self.rows, self.format.in_features,
            self.dtypes.input, self.rank, self.factor_dtype, is_a=True, groups=self.groups,
        )  # fmt: skip

    def miniature(self) -> "WeightSpec":
        if self.segments:
            return WeightSpec.shared([own.miniature() for own in self.each()], self.activation)
        form = self.format
        whole_blocks = form.blocksize and form.in_features % form.blocksize == 0
        form = form._replace(
            out_features=shorten(form.out_features),
            in_features=shorten(form.in_features, form.blocksize if whole_blocks else 0),
            dtype=torch.float32,
        )
        # Launchers pick other instances of a kernel past 8 and 64 rows.
        rows = 8 if self.rows <= 8 else 19 if self.rows <= 64 else 67
        rows = rows if self.kernel in ("matmul", "matmul_int8") else 0
        return self._replace(format=form, rows=rows, groups=self.groups and self.groups.miniature())


Dequantizer = Callable[[QuantizedWeight, torch.dtype], Tensor]
# x W^T or x W as a new matrix, or in the given one where that saves a copy.
BaseMatmul = Callable[[WeightSpec, Tensor, QuantizedWeight, Tensor | None], Tensor]


# Samples and references


def sample_weight(spec: WeightSpec, samples: Samples) -> tuple[Any, ...]:
    """The weight, and an adapter if the spec has a rank."""
    weight = samples.weight(spec.format)
    return (weight, samples.adapter(spec, *weight.shape)) if spec.rank else (weight,)


def _sample_launch(spec: WeightSpec, samples: Samples) -> tuple[Launch]:
    if spec.segments:
        launches = [_sample_launch(own, samples)[0] for own in spec.each()]
        segments = [launch.segments[0] for launch in launches]
        if spec.transposed:
            segments = [launch.segments[0]._replace(x=launch.x) for launch in launches]
        if spec.transposed or spec.activation:
            segments = [segment._replace(out=segments[0].out) for segment in segments]
        return (Launch(launches[0].x, tuple(segments), None, spec.activation),)
    n, k = spec.format.out_features, spec.format.in_features
    experts = 1 if spec.groups is None else spec.groups.size
    weight = samples.weight(spec.format._replace(out_features=experts * n))
    adapter = samples.adapter(spec, n, k) if spec.rank else None
    groups, bias = samples.groups(spec.groups, spec.rows), None
    if spec.bias_dtype:
        stack = () if groups is None else (experts,)
        bias = samples.floats(*stack, spec.out_width, dtype=spec.bias_dtype)
    if adapter and groups and not spec.transposed:  # as peft keeps it, the expert fastest
        adapter = adapter._replace(B=adapter.B.permute(1, 2, 0).contiguous().permute(2, 0, 1))
    out = samples.floats(spec.rows, spec.out_width, dtype=spec.out_dtype)
    x = samples.inputs(spec.rows, spec.x_width, spec.dtypes.input, groups)
    xa = samples.floats(spec.rows, spec.rank) if spec.given_xa else None
    return (Launch(x, (Segment(out, weight, bias, adapter, xa),), groups),)


def _exact_dequantize(spec: WeightSpec, weight: QuantizedWeight) -> Tensor:
    """W, computed in float32 as bitsandbytes does and rounded once."""
    return oracle.dequantize(weight).to(spec.dtypes.dequantized)


def _exact_fold(spec: WeightSpec, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
    """W + scaling B A, rounded once."""
    return (
        oracle.dequantize(weight).double()
        + adapter.scaling * adapter.B.double() @ adapter.A.double()
    )


def _in_int8(rows: Tensor, spec: WeightSpec) -> Tensor:
    integers, scales = rotation.rounded(rows.to(spec.dtypes.matmul), torch.float64)
    return integers * scales[:, None]


def _combined(spec: WeightSpec, results: Sequence[Tensor]) -> Tensor:
    """The one output of segments that are transposed or have an activation."""
    if spec.activation:
        return ACTIVATIONS[spec.activation](results[0]) * results[1]
    return sum(results[1:], results[0])


def _exact_matmuls(spec: WeightSpec, launch: Launch) -> Tensor | tuple[Tensor, ...]:
    """See `Launch`."""
    results = tuple(map(_exact_matmul, spec.each(), launch.each()))
    apart = spec.segments and not (spec.transposed or spec.activation)
    return results if apart else _combined(spec, results)


def _exact_matmul(spec: WeightSpec, launch: Launch) -> Tensor:
    """See `Segment`. "matmul_int8" rounds x and W as `rotation` does, and must be given xa."""
    x, [(_, weight, bias, adapter, xa, _)], groups, _ = launch
    inputs, dense = oracle.rows(x, groups), oracle.dequantize(weight)
    dense = dense if groups is None else dense.unflatten(0, (groups.size, -1))
    dense = dense if spec.transposed else dense.mT
    if spec.kernel == "matmul_int8":
        inputs, dense = _in_int8(inputs, spec), _in_int8(dense.T, spec).T
    result = oracle.times(inputs, dense, groups)
    if adapter is not None:
        xa = oracle.reference(spec.projection(), x, adapter, groups) if xa is None else xa.double()
        result += oracle.times(xa, adapter.A if spec.transposed else adapter.B.mT, groups)
    if bias is not None:
        result += oracle.times(inputs.new_ones(len(inputs), 1), bias.unsqueeze(-2), groups)
    return result


# In plain torch


def _dequantizer(spec: WeightSpec) -> Dequantizer:
    return partial(dequantize_in_torch, chunk=spec.profile.chunk)


def _dequantize(spec: WeightSpec, weight: QuantizedWeight) -> Tensor:
    return _dequantizer(spec)(weight, spec.dtypes.dequantized)


def _fold(spec: WeightSpec, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
    dense = _dequantizer(spec)(weight, torch.float32)
    return dense.addmm_(adapter.B.float(), adapter.A.float(), alpha=adapter.scaling).to(
        spec.dtypes.dequantized
    )


def dequantized_matmul(
    dequantize: Dequantizer,
    spec: WeightSpec,
    x: Tensor,
    weight: QuantizedWeight,
    out: Tensor | None,
) -> Tensor:
    """A `BaseMatmul` by way of dense slices of the weight."""
    values = _CPU_SLICE if spec.profile.is_cpu else _GPU_SLICE
    if spec.transposed or weight.shape.numel() <= values:
        dense = dequantize(weight, spec.dtypes.dequantized)
        return torch.mm(x, dense if spec.transposed else dense.T, out=out)
    out, start = x.new_empty(len(x), spec.out_width) if out is None else out, 0
    for part in slices(weight, values):
        stop = start + part.format.out_features
        torch.mm(x, dequantize(part, spec.dtypes.dequantized).T, out=out[:, start:stop])
        start = stop
    return out


def _scale_integers(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """int8 in one pass, which on a GPU needs no temporary. The last bit may differ."""
    dense = weight.data.new_empty(weight.shape, dtype=dtype)
    return torch.mul(weight.data.view(weight.shape), (weight.scales / 127)[:, None], out=dense)


def _base_matmul(
    spec: WeightSpec, x: Tensor, weight: QuantizedWeight, out: Tensor | None
) -> Tensor:
    rows_of_integers = spec.format.bits == 8 and spec.format.layout == "row"
    if rows_of_integers and not spec.profile.is_cpu:
        return dequantized_matmul(_scale_integers, spec, x, weight, out)
    if not (rows_of_integers and x.dtype == torch.bfloat16):
        return dequantized_matmul(_dequantizer(spec), spec, x, weight, out)
    # The integers are exact in bfloat16, so the scales can go to the smaller tensor.
    integers, scales = weight.data.view(weight.shape), weight.scales / 127
    if spec.transposed:
        return torch.mm((x * scales).to(x.dtype), integers.to(x.dtype), out=out)
    if len(x) <= 16 and spec.x_width % 32 == 0:
        return private.int8_product(x, integers, scales.to(x.dtype))
    return torch.mm(x, integers.to(x.dtype).T, out=out).mul_(scales.to(x.dtype))


def rotated_matmul(
    spec: WeightSpec, x: Tensor, weight: QuantizedWeight, out: Tensor | None
) -> Tensor:
    """A `BaseMatmul`. Only some CPUs have a fast int8 matmul, so this sums floats, exactly."""
    dense, (inputs, input_scales) = _dequantize(spec, weight), rotation.rounded(x)
    out = x.new_empty(len(x), spec.out_width, dtype=spec.out_dtype) if out is None else out
    start = 0
    for part in (dense.T if spec.transposed else dense).split(max(CPU_CHUNK // spec.x_width, 256)):
        weights, scales = rotation.rounded(part)
        pairs = zip(inputs.split(_EXACT_SUM, 1), weights.split(_EXACT_SUM, 1), strict=True)
        sums = torch.stack([a @ b.T for a, b in pairs]).sum(0, dtype=torch.float64).float()
        out[:, start : start + len(part)] = sums.mul_(scales).mul_(input_scales[:, None])
        start += len(part)
    return out


def matmul_in_torch(
    spec: WeightSpec, launch: Launch, base_matmul: BaseMatmul = _base_matmul
) -> None:
    if spec.segments:
        return _segment_by_segment(spec, launch, base_matmul)
    if spec.groups is not None:
        one = spec._replace(groups=None, rows=spec.groups.rows_each(spec.rows))
        return expert_by_expert(partial(matmul_in_torch, one), launch)
    x, [(out, weight, bias, adapter, xa, _)], _, _ = launch
    x, target = x.view(-1, spec.x_width).to(spec.dtypes.matmul), out.data.view(-1, spec.out_width)
    result = base_matmul(spec, x, weight, target if x.dtype == out.dtype else None)
    if result is not target:
        target.copy_(result)
    del result
    if adapter is not None:
        # For a few rows, casting the factors and starting a 16-bit matmul outlast the matmul.
        few = spec.rows <= 32 and spec.factor_dtype == torch.float32
        dtype = torch.float32 if few else spec.dtypes.adapter
        if xa is None:
            xa, scaling = linear(x.to(dtype), adapter.A.to(dtype)), adapter.scaling
        else:
            xa, scaling = narrowed_xa(xa, dtype, adapter, spec.transposed)
        up = (adapter.A if spec.transposed else adapter.B.T).to(dtype)
        if dtype == out.dtype:
            target.addmm_(xa, up, alpha=scaling)
        else:
            target.add_(xa @ up, alpha=scaling)
    if bias is not None:
        target.add_(bias)


def _segment_by_segment(spec: WeightSpec, launch: Launch, base_matmul: BaseMatmul) -> None:
    out, launches = launch.segments[0].out, launch.each()
    combines = spec.transposed or spec.activation
    if combines:
        dtype = torch.float32 if spec.transposed else out.dtype
        launches = [own.with_segment(out=torch.empty_like(out, dtype=dtype)) for own in launches]
    for own_spec, own in zip(spec.each(), launches, strict=True):
        matmul_in_torch(own_spec, own, base_matmul)
    if combines:
        out.data.copy_(_combined(spec, [own.segments[0].out for own in launches]))


def expert_by_expert(matmul_one: Callable[[Launch], None], launch: Launch) -> None:
    """A grouped matmul from an ordinary one. It waits for the device to learn the routing."""
    x, [(out, weight, bias, adapter, xa, _)], groups, _ = launch
    assert groups is not None
    height, target, x = weight.format.out_features // groups.size, out.data.zero_(), x.detach()
    for expert, rows in groups.members():
        own = Segment(
            target.new_empty(len(rows), target.shape[1]),
            ready_weight(row_range(weight, expert * height, (expert + 1) * height)),
            None if bias is None else ready(bias[expert]),
            adapter and adapter._replace(A=ready(adapter.A[expert]), B=ready(adapter.B[expert])),
            None if xa is None else groups.take(xa, rows),
        )
        matmul_one(Launch(groups.take(x, rows), (own,)))
        target.index_copy_(0, rows, own.out)
        del own  # before the next expert's are made


DEFINITIONS["dequantize"] = Definition(sample_weight, _exact_dequantize, _dequantize)
DEFINITIONS["fold"] = Definition(sample_weight, _exact_fold, _fold)
DEFINITIONS["matmul"] = Definition(_sample_launch, _exact_matmuls, matmul_in_torch)
DEFINITIONS["matmul_int8"] = Definition(
    _sample_launch, _exact_matmuls, partial(matmul_in_torch, base_matmul=rotated_matmul)
)
