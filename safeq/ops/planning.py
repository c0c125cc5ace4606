"""Choosing a plan for a product, once for each kind of call, and running it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends import cpu
from safeq.backends.alignment import ALIGNMENT, ready, ready_weight
from safeq.backends.dispatch import LIBRARIES, NAMES, Kernel, dispatcher
from safeq.backends.interface import Dequantize
from safeq.backends.profile import DeviceProfile
from safeq.backends.rotation import LONGEST_SUM
from safeq.backends.sizes import ceil_div, row_bucket
from safeq.backends.specs import AdapterSpec, Grouping, Math, RowsSpec, Spec, WeightSpec
from safeq.backends.triton.rotated_tuning import PRODUCT_TILES
from safeq.dropout import MaskKind
from safeq.groups import Groups
from safeq.ops.dora_plans import Gains, Scaled
from safeq.ops.expert_plans import DequantizedExperts, ExpertByExpert
from safeq.ops.plans import DenseProduct, Dequantized, Folded, Fused, InInt8, Plan, Widened
from safeq.ops.racing import Race, Raced, Verdict
from safeq.weights import Format, QuantizedWeight

# Kernels change at powers of two, and a few of them serve only a little way past one.
_LENGTHS = sorted({2**power + past for power in range(18) for past in (0, 8)})
_DENSE_EXPERT_VALUES = 2**26  # that may be dequantized at once

Kernels = Callable[[Spec], Kernel[Any]]  # `dispatcher.kernel`, or its `preview`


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


class Product(NamedTuple):
    """x W^T, or if transposed x W, with a bias and an adapter's term."""

    device: torch.device
    rows: int
    format: Format  # with groups, of the whole stack
    math: Math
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
    dora: bool = False

    def fused_spec(self) -> WeightSpec:
        profile, form = dispatcher.profile(self.device), self.format
        if self.groups:
            form = form._replace(out_features=form.out_features // self.groups.size)
        spec = WeightSpec(
            "multiply", profile, form, self.math.on(profile), rows=self.rows,
            out_dtype=self.out_dtype, bias_dtype=self.bias_dtype, transposed=self.transposed,
            groups=self.groups,
        )  # fmt: skip
        if not self.rank or (self.transposed and self.mask):
            return spec
        given = self.given_xa or self.mask is not None
        return spec._replace(rank=self.rank, factor_dtype=self.factor_dtype, given_xa=given)

    def build(self, kernels: Kernels) -> Plan:
        if self.dora:
            return self._scaled(kernels)
        if self.out_dtype not in (self.math.input, torch.float32):
            return Widened(self._replace(out_dtype=torch.float32).build(kernels))
        spec = self.fused_spec()
        if self.in_int8:
            return self._int8_or_usual(spec, kernels)
        if self.groups:
            fused = kernels(spec)
            in_torch = fused.backend == "torch"
            return (
                self._unfused_experts(spec, kernels) if in_torch else Fused(fused, spec.math.input)
            )
        # A library's product serves only where no better backend can dequantize.
        fused_by = dispatcher.preview(spec).backend
        if fused_by not in LIBRARIES:
            fused_by = kernels(spec).backend
        if fused_by in LIBRARIES:
            dequantize = kernels(_dequantize_spec(spec.profile, spec.format, spec.math.decoded))
            if NAMES.index(dequantize.backend) < NAMES.index(fused_by):
                return self._dense(spec, dequantize, kernels)
        project = self._project(spec, kernels) if self.mask else None
        add_term = self._term(spec, kernels, accumulates=True) if not spec.rank else None
        return Fused(kernels(spec), spec.math.input, project, add_term)

    def _scaled(self, kernels: Kernels) -> Plan:
        assert self.factor_dtype is not None
        norms = RowNorms(self.device, self.format, self.math, self.rank, self.factor_dtype)
        product = self._replace(dora=False, out_dtype=torch.float32, bias_dtype=None)
        scale = Rows("scale", self.device, self.format.out_features, torch.float32, self.out_dtype)
        return Scaled(norms.build(kernels), product.build(kernels), scale.build(kernels))

    def _dense(self, spec: WeightSpec, dequantize: Kernel[Dequantize], kernels: Kernels) -> Plan:
        product = DenseProduct(spec.profile, spec.math.product, self.transposed)
        # A float32 result keeps more of a small adapter than a 16-bit weight would.
        if self.rank and not self.mask and self.out_dtype != torch.float32:
            sizes = spec.profile, spec.format, spec.math, self.rank, self.factor_dtype, self.rows
            fold = kernels(WeightSpec("fold", *sizes))
            if fold.backend not in LIBRARIES:
                return Folded(fold, product)
        terms = (self._term(spec, kernels, accumulates) for accumulates in (True, False))
        return Dequantized(dequantize, product, self._project(spec, kernels), *terms)

    def _int8_or_usual(self, spec: WeightSpec, kernels: Kernels) -> Plan:
        usual = partial(self._replace(in_int8=False).build, kernels)
        race = Race(self.device, self.format, self.math.input, self.transposed, 0)
        if spec.x_width > LONGEST_SUM:
            dispatcher.races[race] = Verdict(None, "so long a sum could overflow int32")
            return usual()
        if spec.profile.is_cpu:
            return self._int8(spec, kernels, 0)
        plan = usual()
        if isinstance(plan, Fused) and plan.multiply.backend not in LIBRARIES:
            return plan
        tiles = tuple(self._int8(spec, kernels, tile) for tile in range(len(PRODUCT_TILES)))
        if any(tile.multiply.backend == "torch" for tile in tiles):
            dispatcher.races[race] = Verdict(None, "Triton's int8 kernels do not run there")
            return plan
        return Raced(race._replace(most_rows=1 << (self.rows - 1).bit_length()), plan, tiles)

    def _int8(self, spec: WeightSpec, kernels: Kernels, tile: int) -> InInt8:
        # The rotation runs on 16-bit tensor cores, and reads x in the dtype that it has.
        narrow = torch.float16 if spec.math.input == torch.float16 else torch.bfloat16
        math = Math(self.x_dtype, narrow, narrow, spec.math.adapter)
        product = spec._replace(
            kernel="multiply_int8", math=math, tile=tile, given_xa=spec.rank > 0
        )
        if math.adapter == torch.float32:  # its term would not fit the registers beside the sums
            product = product._replace(rank=0, factor_dtype=None, given_xa=False)
        add_term = None if product.rank else self._term(spec, kernels, accumulates=True)
        return InInt8(kernels(product), self.x_dtype, self._project(spec, kernels), add_term)

    def _unfused_experts(self, spec: WeightSpec, kernels: Kernels) -> Plan:
        profile, dtype, groups = spec.profile, spec.math.product, self.groups
        # torch's grouped product takes rows of whole multiples of 16 bytes.
        if groups and groups.sorted and not (spec.x_width % 8 or spec.out_width % 8):
            gather = kernels(RowsSpec("gather", profile, spec.x_width, self.x_dtype, dtype))
            if gather.backend != "torch":
                fitting = _DENSE_EXPERT_VALUES // (spec.x_width * spec.out_width)
                return DequantizedExperts(
                    decode,
                    experts_at_once=max(min(fitting, ceil_div(groups.size, 2)), 1),
                    dtype=dtype,
                    transposed=self.transposed,
                    waits=not (profile.groups_products_on_device and dtype == torch.bfloat16),
                    gather=gather,
                    scatter=kernels(
                        RowsSpec("scatter", profile, spec.out_width, dtype, self.out_dtype)
                    ),
                    project=self._project(spec, kernels),
                    term=self._term(spec, kernels, accumulates=self.bias_dtype is not None),
                )
        return ExpertByExpert(partial(multiply, math=self.math, transposed=self.transposed))

    def _adapter_spec(
        self, spec: WeightSpec, width: int, dtype: torch.dtype, is_a: bool
    ) -> AdapterSpec:
        assert self.factor_dtype is not None
        return AdapterSpec(
            "project", spec.profile, spec.math, self.rows, width, dtype, self.rank,
            self.factor_dtype, is_a, self.mask if is_a else None, groups=self.groups,
        )  # fmt: skip

    def _project(self, spec: WeightSpec, kernels: Kernels) -> Kernel[Any] | None:
        if not self.rank or self.given_xa:
            return None
        return kernels(self._adapter_spec(spec, spec.x_width, self.x_dtype, is_a=True))

    def _term(self, spec: WeightSpec, kernels: Kernels, accumulates: bool) -> Kernel[Any] | None:
        if not self.rank:
            return None
        term = self._adapter_spec(spec, spec.out_width, self.out_dtype, is_a=self.transposed)
        return kernels(term._replace(kernel="expand", accumulates=accumulates))


class Rows(NamedTuple):
    """Asks for one kernel of a `RowsSpec`, which is the same for any number of rows."""

    kernel: Literal["scale", "scale_back", "mix"]
    device: torch.device
    width: int
    dtype: torch.dtype
    other_dtype: torch.dtype
    rows: int = 1

    def build(self, kernels: Kernels) -> Kernel[Any]:
        profile = dispatcher.profile(self.device)
        return kernels(RowsSpec(self.kernel, profile, self.width, self.dtype, self.other_dtype))


class RowNorms(NamedTuple):
    """Asks for DoRA's `Gains`, which are the same for any number of rows."""

    device: torch.device
    format: Format
    math: Math
    rank: int
    factor_dtype: torch.dtype
    rows: int = 1

    def build(self, kernels: Kernels) -> Gains:
        profile = dispatcher.profile(self.device)
        math = self.math.on(profile)
        # Rounded as peft's copy would be, or for a float32 one as the product's, which is quicker.
        if not (self.format.dtype == torch.float32 and math.decoded == torch.bfloat16):
            math = math._replace(decoded=self.format.dtype)
        spec = WeightSpec("norms", profile, self.format, math, self.rank, self.factor_dtype)
        norms = kernels(spec)
        return Gains(norms, cpu.fingerprint() if norms.backend == "cpu" else None, hash(spec))


def _dequantize_spec(profile: DeviceProfile, form: Format, dtype: torch.dtype) -> WeightSpec:
    return WeightSpec("dequantize", profile, form, Math.uniform(dtype))


def decode(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """The dense [out_features, in_features] weight, rounded once from float32."""
    spec = _dequantize_spec(dispatcher.profile(weight.data.device), weight.format, dtype)
    kernel: Kernel[Dequantize] = dispatcher.kernel(spec)
    return kernel.launch(ready_weight(weight))


def multiply(
    out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
    adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    math: Math, transposed: bool = False, in_int8: bool = False,
) -> None:  # fmt: skip
    """Fills `out`, which is not empty, and leaves its version counter alone.

    A transposed product with an adapter must be given `xa`.
    """
    # Every layer's call comes through here, so what is usual is tested without further calls.
    if not x.is_contiguous() or x.data_ptr() % ALIGNMENT:
        x = ready(x)
    if (weight.data.data_ptr() | weight.scales.data_ptr()) % ALIGNMENT:
        weight = ready_weight(weight)
    if bias is not None and (not bias.is_contiguous() or bias.data_ptr() % ALIGNMENT):
        bias = ready(bias)
    rank, factor_dtype, mask, dora = 0, None, None, False
    if adapter is not None:
        A, B, dora = adapter.A, adapter.B, adapter.magnitude is not None
        in_order = A.is_contiguous() and (
            B.is_contiguous() or _reads_b_in_place(groups, transposed)
        )
        if not in_order or (A.data_ptr() | B.data_ptr()) % ALIGNMENT:
            adapter = adapter._replace(A=ready(A), B=ready(B))
        rank, factor_dtype, mask = B.shape[-1], B.dtype, adapter.mask.kind if adapter.mask else None
    request = Product(
        x.device, row_bucket(out.numel() // out.shape[-1]), weight.format, math, x.dtype, out.dtype,
        None if bias is None else bias.dtype, transposed, rank, factor_dtype, mask, xa is not None,
        groups and Grouping.of(groups), in_int8, dora,
    )  # fmt: skip
    plan: Plan = dispatcher.plans.get(request) or plan_for(request)
    plan.run(out, x, weight, bias, adapter, xa, groups)


def _reads_b_in_place(groups: Groups | None, transposed: bool) -> bool:
    """peft interleaves the experts' B. Sorting all of it out pays once most experts have rows."""
    return groups is not None and not transposed and len(groups.experts) <= groups.size
