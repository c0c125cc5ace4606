"""The ways to compute a matmul, each a short sequence of kernels that are already chosen.

The base matmul's kernel depends on shape and format alone, so B = 0 changes no bit.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from safeq.backends import cpu
from safeq.backends.adapter import Adapter
from safeq.backends.device import DeviceProfile
from safeq.backends.dispatch import Kernel, Kernels
from safeq.backends.launch import Launch, Segment
from safeq.backends.specs import Launcher
from safeq.backends.specs.adapter import AdapterSpec, in_turn
from safeq.backends.specs.weight import WeightSpec
from safeq.ops.checks import require_magnitude
from safeq.weights import QuantizedWeight

_ADAPTERS = 4  # whose DoRA scales are cached for each weight; the oldest leave first
_first = itemgetter(0)


# By the identity of a weight's scales, for as long as they live.
_cached_scales: dict[int, dict[Hashable, Tensor]] = {}


class Plan(Protocol):
    def run(self, launch: Launch) -> None:
        """As a matmul kernel does, with x in any dtype, and under the adapter's mask."""

    def describe(self) -> str:
        """Whose kernels run, for the report."""


def together(specs: Sequence[AdapterSpec], kernels: Kernels) -> Launcher:
    """Takes operands as a kernel with segments does, and is one if a backend has it."""
    shared = AdapterSpec.shared(specs)
    if shared.segments and shared.each() == tuple(specs):
        kernel = kernels(shared)
        if kernel.backend != "torch":
            return kernel.run
    launchers = [kernels(spec).run for spec in specs]
    return partial(in_turn, launchers) if specs[1:] else partial(_alone, *launchers)


def _alone(run: Launcher, *operands: Any) -> tuple[Any, ...]:
    """`in_turn` for one adapter, in a third of its time."""
    result = run(*map(_first, operands[:-1]), operands[-1])
    return ((result[0],), (result[1],)) if type(result) is tuple else (result,)


@dataclass(frozen=True, slots=True)
class Fused:
    """One kernel multiplies straight from the packed bytes."""

    matmul: Kernel
    input_dtype: torch.dtype
    project: Launcher | None = None  # for every adapter's x A^T, if the kernel must be given that
    # For each segment, or for none: the kernel for an adapter's term that is not fused. Going back,
    # a mask falls on that term after its matmul.
    add_terms: tuple[Kernel | None, ...] = ()

    def run(self, launch: Launch) -> None:
        dtype, (x, given, groups, epilogue) = self.input_dtype, launch
        segments = [s if s.x is None else s._replace(x=s.x.detach().to(dtype)) for s in given]
        if self.project:
            adapters = tuple(s.adapter for s in segments if s.adapter)
            found = iter(self.project((x,) * len(adapters), adapters, groups))
            segments = [s._replace(xa=next(found)) if s.adapter else s for s in segments]
        terms = []
        for i, add_term in enumerate(self.add_terms):
            if add_term:
                terms.append((add_term, segments[i]))
                segments[i] = segments[i]._replace(adapter=None, xa=None)
        if x.dtype != dtype:
            x = x.detach().to(dtype) if segments[0].x is None else segments[0].x
        self.matmul.run(Launch(x, tuple(segments), groups, epilogue))
        for add_term, segment in terms:
            add_term.run(segment.out, segment.xa, segment.adapter, groups)

    def for_input(self, dtype: torch.dtype) -> Plan:
        """The kernel itself, if this has nothing to add to it."""
        plain = dtype == self.input_dtype and not (self.project or self.add_terms)
        return self.matmul if plain else self

    def describe(self) -> str:
        return self.matmul.describe()


class InInt8(Fused):
    """Its kernel is "matmul_int8"."""

    __slots__ = ()

    def describe(self) -> str:
        return f"{self.matmul.describe()} in int8"


@dataclass(frozen=True, slots=True)
class DenseMatmul:
    """torch's matmul with a dense copy of the weight."""

    profile: DeviceProfile
    dtype: torch.dtype
    transposed: bool

    def run(self, out: Tensor, x: Tensor, dense: Tensor, start: Tensor | None) -> None:
        """out = start + x W^T or x W, where `start` is nothing, a bias or `out` itself."""
        dense = dense if self.transposed else dense.T
        x = x.detach().view(-1, dense.shape[0]).to(self.dtype)
        target = out.data.view(-1, dense.shape[1])
        if start is not None:
            start = target if start is out else start.detach().to(out.dtype)
        options: dict[str, Any] = {"out": target}
        if out.dtype != x.dtype:
            if not self.profile.widens_matmuls:
                result = torch.mm(x, dense, out=x.new_empty(target.shape))  # `out` stops autocast
                torch.add(result, 0 if start is None else start, out=target)
                return
            options["out_dtype"] = out.dtype
            start = None if start is None else start.expand_as(target)
        if start is None:
            torch.mm(x, dense, **options)
        else:
            torch.addmm(start, x, dense, **options)


@dataclass(frozen=True, slots=True)
class Folded:
    """The adapter is added to the weight as that is dequantized, and one dense matmul follows."""

    fold: Kernel
    matmul: DenseMatmul

    def run(self, launch: Launch) -> None:
        x, [(out, weight, bias, adapter, _, _)], _, _ = launch
        assert adapter is not None
        self.matmul.run(out, x, self.fold.run(weight, adapter), bias)

    def describe(self) -> str:
        return f"{self.fold.describe()} dequantizes and torch multiplies"


@dataclass(frozen=True, slots=True)
class Dequantized:
    """A dense matmul, and beside it the adapter's own kernels."""

    dequantize: Kernel
    matmul: DenseMatmul
    project: Kernel | None = None
    add_term: Kernel | None = None
    write_term: Kernel | None = None

    def run(self, launch: Launch) -> None:
        x, [(out, weight, bias, adapter, xa, _)], _, _ = launch
        if self.project and adapter:
            xa = self.project.run(x, adapter, None)
        if not (adapter and self.add_term and self.write_term) or xa is None:
            self.matmul.run(out, x, self.dequantize.run(weight), bias)
        # Writing the term first saves a pass over an output too large for the cache. Otherwise it
        # goes last: with a bias or few tiles, cuBLAS rounds differently when it accumulates.
        elif bias is None and 2 * out.nbytes > self.matmul.profile.l2_bytes:
            self.write_term.run(out, xa, adapter, None)
            self.matmul.run(out, x, self.dequantize.run(weight), out)
        else:
            self.matmul.run(out, x, self.dequantize.run(weight), bias)
            self.add_term.run(out, xa, adapter, None)

    def describe(self) -> str:
        return f"{self.dequantize.describe()} dequantizes and torch multiplies"


@dataclass(frozen=True, slots=True)
class Widened:
    """For a 16-bit result of another dtype than the matmul's, which no kernel writes."""

    in_float32: Plan

    def run(self, launch: Launch) -> None:
        out = launch.segments[0].out
        wide = torch.empty_like(out, dtype=torch.float32)
        self.in_float32.run(launch.with_segment(out=wide))
        out.data.copy_(wide)

    def describe(self) -> str:
        return self.in_float32.describe()


@dataclass(frozen=True, slots=True)
class Separate:
    """A launch for each segment."""

    plans: tuple[Plan, ...]
    transposed: bool

    def run(self, launch: Launch) -> None:
        first, *others = launch.each()
        self.plans[0].run(first)
        for plan, own in zip(self.plans[1:], others, strict=True):
            if self.transposed:
                total = first.segments[0].out.data
                term = torch.empty_like(total)
                plan.run(own.with_segment(out=term))
                total.add_(term)
                del term  # before the next one is made
            else:
                plan.run(own)

    def describe(self) -> str:
        return self.plans[0].describe()


# DoRA


@dataclass(frozen=True, slots=True)
class DoraScale:
    """DoRA's scale for each output: its magnitude over the norm of its row of W + scaling B A.

    A CPU caches it, since it would cost as much as the matmuls of several tokens. Version counters
    miss edits through `.data`, and some optimizers' steps. So the key is a hash of the memory that
    the scale was computed from, which each call reads again. A GPU cannot tell the host such a hash
    without waiting, and caches nothing.
    """

    norms: Kernel
    fingerprint: Callable[..., bytes] | None  # on a CPU
    identity: int  # equal for plans that compute the same bits

    @staticmethod
    def build(spec: WeightSpec, kernels: Kernels) -> "DoraScale":
        norms = kernels(spec)
        return DoraScale(norms, cpu.fingerprint() if norms.backend == "cpu" else None, hash(spec))

    def of(self, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        """The scale, or without a magnitude the norms, for operands that are ready for kernels."""
        fingerprint = self.fingerprint
        if fingerprint is None:
            return self._compute(weight, adapter)
        data, scales, tables = weight.data, weight.scales, weight.tables
        A, B, magnitude = adapter.A, adapter.B, adapter.magnitude
        contents = fingerprint(
            A.data_ptr(), A.nbytes, B.data_ptr(), B.nbytes, scales.data_ptr(), scales.nbytes,
            *((0, 0) if tables is None else (tables.data_ptr(), tables.nbytes)),
            *((0, 0) if magnitude is None else (magnitude.data_ptr(), magnitude.nbytes)),
            data.data_ptr(), data.nbytes,  # last, so that the matmul finds them in the cache
        )  # fmt: skip
        dtype = None if magnitude is None else magnitude.dtype
        key = contents, self.identity, adapter.scaling, dtype
        if (cached := _cached_scales.get(id(scales))) is None:
            cached = {}
            weakref.finalize(scales, _cached_scales.pop, id(scales), None)
        if (found := cached.get(key)) is None:
            with torch.inference_mode(False):  # a later call may save it for its backward pass
                found = self._compute(weight, adapter)
            _cached_scales[id(scales)] = dict([*cached.items(), (key, found)][-_ADAPTERS:])
        return found

    def _compute(self, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        norms = self.norms.run(weight, adapter)
        return norms if adapter.magnitude is None else adapter.magnitude.detach() / norms


@dataclass(frozen=True, slots=True)
class Scaled:
    """The "dora_scale" epilogue, which no matmul kernel has, as a kernel of its own."""

    dora_scale: DoraScale
    in_float32: Plan
    scale: Kernel

    def run(self, launch: Launch) -> None:
        x, [(out, weight, bias, adapter, _, _)], _, _ = launch
        assert adapter is not None
        require_magnitude(adapter, weight.format.out_features, out.device)
        dora_scale = self.dora_scale.of(weight, adapter)
        z = torch.empty_like(out, dtype=torch.float32)
        self.in_float32.run(Launch(x, (Segment(z, weight, None, adapter),)))
        self.scale.run(out, z, dora_scale, bias)

    def describe(self) -> str:
        return self.in_float32.describe()
