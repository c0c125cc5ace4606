"""Choosing a plan for a matmul, once for each kind of call, and running it."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.device import DeviceProfile
from safeq.backends.dispatch import LIBRARIES, NAMES, TITLES, Kernel, Kernels, dispatcher
from safeq.backends.dropout import MaskKind
from safeq.backends.launch import (
    ALIGNMENT,
    Epilogue,
    Groups,
    Launch,
    Segment,
    ready,
    ready_adapter,
    ready_weight,
)
from safeq.backends.specs import ComputeDtypes, Grouping, row_bucket
from safeq.backends.specs.adapter import AdapterSpec
from safeq.backends.specs.dora import ScaleSpec, norms_spec
from safeq.backends.specs.weight import WeightSpec
from safeq.backends.triton.tuning import INT8_TILES
from safeq.ops.autotune import Autotuned, AutotuneKey, AutotuneResult
from safeq.ops.expert_plans import reads_b_in_place, ready_factors, unfused_experts
from safeq.ops.plans import (
    DenseMatmul,
    Dequantized,
    DoraScale,
    Folded,
    Fused,
    InInt8,
    Plan,
    Scaled,
    Widened,
    together,
)
from safeq.weights import Format, QuantizedWeight
from safeq.weights.rotation import LONGEST_SUM

# Kernels change at powers of two, and a few of them serve only a little way past one.
_LENGTHS = sorted({2**power + past for power in range(18) for past in (0, 8)})

_DESCRIBED_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 8192)


class Request(Protocol):
    """All that decides a plan's kernels. It is the plan's key in `dispatcher.plans`."""

    @property
    def device(self) -> torch.device: ...

    def _replace(self, *, rows: int = ...) -> "Request": ...

    def __hash__(self) -> int: ...

    def build(self, kernels: Kernels) -> object: ...


def plan_for(request: Request) -> Any:
    """On a GPU, the first call readies the kernels of all lengths, so that no later one stalls."""

    def build_every_length() -> list[object]:
        return [request._replace(rows=rows).build(dispatcher.kernel) for rows in _LENGTHS]

    if request not in dispatcher.plans and not dispatcher.profile(request.device).is_cpu:
        dispatcher.remember(request._replace(rows=0), request.device, build_every_length)
    return dispatcher.remember(request, request.device, partial(request.build, dispatcher.kernel))


class MatmulRequest(NamedTuple):
    """x W^T, or if transposed x W, with a bias and an adapter's term."""

    device: torch.device
    rows: int
    format: Format  # with groups, of the whole stack
    dtypes: ComputeDtypes
    x_dtype: torch.dtype
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    transposed: bool = False
    rank: int = 0
    factor_dtype: torch.dtype | None = None
    mask: MaskKind | None = None
    given_xa: bool = False
    groups: Grouping | None = None
    in_int8: bool = False  # asked for
    epilogue: Epilogue | None = None

    def fused_spec(self) -> WeightSpec:
        profile, form = dispatcher.profile(self.device), self.format
        if self.groups:
            form = form._replace(out_features=form.out_features // self.groups.size)
        spec = WeightSpec(
            "matmul", profile, form, self.dtypes.on(profile), rows=self.rows,
            out_dtype=self.out_dtype, bias_dtype=self.bias_dtype, transposed=self.transposed,
            groups=self.groups,
        )  # fmt: skip
        if not self.rank or (self.transposed and self.mask):
            return spec
        given = self.given_xa or self.mask is not None
        return spec._replace(rank=self.rank, factor_dtype=self.factor_dtype, given_xa=given)

    def build(self, kernels: Kernels) -> Plan:
        if self.epilogue:  # no matmul kernel has one
            return self._scaled(kernels)
        if self.out_dtype not in (self.dtypes.input, torch.float32):
            return Widened(self._replace(out_dtype=torch.float32).build(kernels))
        spec = self.fused_spec()
        if self.in_int8:
            return self._int8_or_usual(spec, kernels)
        if self.groups:
            fused = kernels(spec)
            if fused.backend == "torch":
                return self._unfused_experts(spec, kernels)
            return Fused(fused, spec.dtypes.input).for_input(self.x_dtype)
        # A library's matmul serves only where no better backend can dequantize.
        fused_by = dispatcher.preview(spec).backend
        if fused_by not in LIBRARIES:
            fused_by = kernels(spec).backend
        if fused_by in LIBRARIES:
            dtype = spec.dtypes.dequantized
            dequantize = kernels(_dequantize_spec(spec.profile, spec.format, dtype))
            if NAMES.index(dequantize.backend) < NAMES.index(fused_by):
                return self._dense(spec, dequantize, kernels)
        return fused_plan([self], spec, kernels).for_input(self.x_dtype)

    def _scaled(self, kernels: Kernels) -> Plan:
        assert self.factor_dtype is not None
        profile, form = dispatcher.profile(self.device), self.format
        norms = norms_spec(profile, form, self.dtypes, self.rank, self.factor_dtype)
        matmul = self._replace(epilogue=None, out_dtype=torch.float32, bias_dtype=None)
        scale = ScaleSpec(
            "scale", profile, form.out_features, torch.float32, self.out_dtype, self.bias_dtype
        )
        return Scaled(DoraScale.build(norms, kernels), matmul.build(kernels), kernels(scale))

    def _dense(self, spec: WeightSpec, dequantize: Kernel, kernels: Kernels) -> Plan:
        matmul = DenseMatmul(spec.profile, spec.dtypes.matmul, self.transposed)
        # A float32 result keeps more of a small adapter than a 16-bit weight would.
        if self.rank and not self.mask and self.out_dtype != torch.float32:
            sizes = spec.profile, spec.format, spec.dtypes, self.rank, self.factor_dtype, self.rows
            fold = kernels(WeightSpec("fold", *sizes))
            if fold.backend not in LIBRARIES:
                return Folded(fold, matmul)
        terms = (self._term(spec, kernels, accumulates) for accumulates in (True, False))
        return Dequantized(dequantize, matmul, self._project(spec, kernels), *terms)

    def _int8_or_usual(self, spec: WeightSpec, kernels: Kernels) -> Plan:
        usual = partial(self._replace(in_int8=False).build, kernels)
        key = AutotuneKey(self.device, self.format, self.dtypes.input, self.transposed, 0)
        if spec.x_width > LONGEST_SUM:
            dispatcher.autotuned[key] = AutotuneResult(None, "so long a sum could overflow int32")
            return usual()
        if spec.profile.is_cpu:
            return self._int8(spec, kernels, 0)
        plan = usual()
        fused = plan.matmul if isinstance(plan, Fused) else plan
        if isinstance(fused, Kernel) and fused.backend not in LIBRARIES:
            return plan
        tiles = tuple(self._int8(spec, kernels, tile) for tile in range(len(INT8_TILES)))
        if any(tile.matmul.backend == "torch" for tile in tiles):
            reason = "Triton's int8 kernels do not run there"
            dispatcher.autotuned[key] = AutotuneResult(None, reason)
            return plan
        return Autotuned(key._replace(most_rows=1 << (self.rows - 1).bit_length()), plan, tiles)

    def int8_spec(self, tile: int) -> WeightSpec:
        # The rotation runs on 16-bit tensor cores, and reads x in the dtype that it has.
        spec = self.fused_spec()
        narrow = torch.float16 if spec.dtypes.input == torch.float16 else torch.bfloat16
        dtypes = ComputeDtypes(self.x_dtype, narrow, narrow, spec.dtypes.adapter)
        spec = spec._replace(kernel="matmul_int8", dtypes=dtypes, tile=tile, given_xa=spec.rank > 0)
        # A float32 term would not fit the registers beside the sums.
        return spec.without_adapter() if dtypes.adapter == torch.float32 else spec

    def _int8(self, spec: WeightSpec, kernels: Kernels, tile: int) -> Fused:
        return fused_plan([self], self.int8_spec(tile), kernels)

    def _unfused_experts(self, spec: WeightSpec, kernels: Kernels) -> Plan:
        return unfused_experts(
            spec,
            self.x_dtype,
            kernels,
            dequantize=dequantize,
            matmul_one=partial(run_matmul, dtypes=self.dtypes, transposed=self.transposed),
            project=partial(self._project, spec, kernels),
            term=partial(self._term, spec, kernels),
        )

    def _adapter_spec(
        self, spec: WeightSpec, width: int, dtype: torch.dtype, is_a: bool
    ) -> AdapterSpec:
        assert self.factor_dtype is not None
        return AdapterSpec(
            "project", spec.profile, spec.dtypes, self.rows, width, dtype, self.rank,
            self.factor_dtype, is_a, self.mask if is_a else None, groups=self.groups,
        )  # fmt: skip

    def projection(self) -> AdapterSpec:
        spec = self.fused_spec()
        return self._adapter_spec(spec, spec.x_width, self.x_dtype, is_a=True)

    def _project(self, spec: WeightSpec, kernels: Kernels) -> Kernel | None:
        return kernels(self.projection()) if self.rank and not self.given_xa else None

    def _term(self, spec: WeightSpec, kernels: Kernels, accumulates: bool) -> Kernel | None:
        if not self.rank:
            return None
        term = self._adapter_spec(spec, spec.out_width, self.out_dtype, is_a=self.transposed)
        return kernels(term._replace(kernel="expand", accumulates=accumulates))


def fused_plan(requests: Sequence[MatmulRequest], matmul: WeightSpec, kernels: Kernels) -> Fused:
    """That kernel, for a request or for several, and the adapters' kernels for what it leaves."""
    projections = [r.projection() for r in requests if r.rank and not r.given_xa]
    terms = tuple(
        None if own.rank else request._term(request.fused_spec(), kernels, accumulates=True)
        for request, own in zip(requests, matmul.each(), strict=True)
    )
    return (InInt8 if matmul.kernel == "matmul_int8" else Fused)(
        kernels(matmul),
        matmul.dtypes.input,
        together(projections, kernels) if projections and not matmul.projects else None,
        terms if any(terms) else (),
    )


def _dequantize_spec(profile: DeviceProfile, form: Format, dtype: torch.dtype) -> WeightSpec:
    return WeightSpec("dequantize", profile, form, ComputeDtypes.uniform(dtype))


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """The dense [out_features, in_features] weight, rounded once from float32."""
    spec = _dequantize_spec(dispatcher.profile(weight.data.device), weight.format, dtype)
    return dispatcher.kernel(spec).run(ready_weight(weight))


def ready_segment(
    segment: Segment, groups: Groups | None = None, transposed: bool = False
) -> Segment:
    """As kernels take it, but for an input of its own."""
    _, weight, bias, adapter, _, _ = segment
    if (weight.data.data_ptr() | weight.scales.data_ptr()) % ALIGNMENT:
        segment = segment._replace(weight=ready_weight(weight))
    if bias is not None and (not bias.is_contiguous() or bias.data_ptr() % ALIGNMENT):
        segment = segment._replace(bias=ready(bias))
    if adapter is not None:
        A, B = adapter.A, adapter.B
        in_order = A.is_contiguous() and (B.is_contiguous() or reads_b_in_place(groups, transposed))
        if not in_order or (A.data_ptr() | B.data_ptr()) % ALIGNMENT:
            adapter = (ready_factors if groups else ready_adapter)(adapter)
            segment = segment._replace(adapter=adapter)
    return segment


def request_fields(
    weight: QuantizedWeight, bias: Tensor | None, adapter: Adapter | None, given_xa: bool,
    dtypes: ComputeDtypes, x_dtype: torch.dtype, out_dtype: torch.dtype, transposed: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    """Those of a `MatmulRequest`, from `format` to `given_xa`."""
    fields = weight.format, dtypes, x_dtype, out_dtype, None if bias is None else bias.dtype
    if adapter is None:
        return *fields, transposed, 0, None, None, False
    B, mask = adapter.B, adapter.mask
    return *fields, transposed, B.shape[-1], B.dtype, mask and mask.kind, given_xa


def run_matmul(
    launch: Launch, dtypes: ComputeDtypes, transposed: bool = False, in_int8: bool = False
) -> None:
    """Fills the one segment's `out`, which is not empty, and leaves its version counter alone.

    A transposed matmul with an adapter must be given `xa`.
    """
    x, [given], groups, epilogue = launch
    out, weight, bias, adapter, xa, _ = segment = ready_segment(given, groups, transposed)
    if segment is not given or not x.is_contiguous() or x.data_ptr() % ALIGNMENT:
        launch = Launch(ready(x), (segment,), groups, epilogue)
    fields = request_fields(
        weight, bias, adapter, xa is not None, dtypes, x.dtype, out.dtype, transposed
    )
    # A plain tuple finds the plan of an equal `MatmulRequest`, and is quicker to make.
    rows, grouping = row_bucket(out.numel() // out.shape[-1]), groups and Grouping.of(groups)
    request: Any = x.device, rows, *fields, grouping, in_int8, epilogue
    plan: Plan = dispatcher.plans.get(request) or plan_for(MatmulRequest(*request))
    plan.run(launch)


def describe_plans(
    weight: QuantizedWeight,
    compute_dtype: torch.dtype | None,
    experts: int = 0,
    in_int8: bool = False,
) -> str:
    """Whose kernels serve this weight, or this stack of experts, and why. Nothing is launched."""
    dtype, groups = compute_dtype or torch.bfloat16, Grouping(experts, True) if experts else None
    first = MatmulRequest(
        weight.data.device, 1, weight.format, ComputeDtypes.uniform(dtype), dtype, dtype,
        groups=groups, in_int8=in_int8,
    )  # fmt: skip

    def plan(rows: int) -> str:
        return first._replace(rows=rows * max(experts, 1)).build(dispatcher.preview).describe()

    *limited, (last, _) = ((name, [*rows][-1]) for name, rows in groupby(_DESCRIBED_ROWS, plan))
    each = " an expert" if experts else ""
    ranges = [*(f"{name} for up to {rows:,} tokens{each}" for name, rows in limited), last]

    spec = first.fused_spec()
    reasons: dict[str, list[str]] = {}
    for name, why in dispatcher.candidates(spec):
        if not isinstance(why, str):
            break
        if name != "cpu" or spec.profile.is_cpu:
            reasons.setdefault(why, []).append(TITLES[name])
    skipped = "; ".join(f"no {' or '.join(names)} kernel: {why}" for why, names in reasons.items())
    return "; above that, ".join(ranges) + (f" ({skipped})" if skipped else "")
