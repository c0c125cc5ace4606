"""The CPU kernels, on every instruction set that this machine has."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from safeq import backends
from safeq.backends import cpu, dispatcher, oracle, self_test
from safeq.backends.native import Variant
from safeq.backends.oracle import Samples
from safeq.backends.specs import ComputeDtypes, Grouping
from safeq.backends.specs.dora import ScaleSpec
from safeq.backends.specs.multi_lora import MultiLoraSpec
from safeq.backends.specs.weight import WeightSpec
from safeq.weights import Format
from tests.builders import relative_error
from tests.kernels import test_tiles
from tests.kernels.oracle import Case
from tests.kernels.test_groups import ROUTINGS, Stack
from tests.kernels.test_tiles import BF16, FP16, FP32, matmul_spec

CPU = torch.device("cpu")
FORMATS = ["nested", "single", "int8"]
# Blocks of 32, of which the kernels read two at a time. The second-level ones end within rows.
SHORT_BLOCKS = Format("custom", 0, 0, FP32, 32), Format("custom", 0, 0, FP32, 32, 32)


@pytest.fixture(params=["AVX512-BF16", "AVX2"])
def instruction_set(request, cpu_kernels, fresh_dispatcher, monkeypatch):
    """Makes safeq behave as on a processor with no more than that."""
    name, own, extension = request.param, cpu.instruction_set(), cpu._extension()
    if name not in extension.instruction_sets():
        pytest.skip(f"the processor has no {name}")
    profile = dispatcher.profile(CPU)._replace(fast_16_bit_matmul=name != "AVX2")
    monkeypatch.setattr(dispatcher, "profile", lambda device: profile)
    monkeypatch.setattr(cpu, "instruction_set", lambda: name)
    extension.select(name)
    yield name
    extension.select(own)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def launcher(spec):
    return cpu.bind(spec, Variant(xa_splits=0))


def result(spec):
    parts = self_test.results(launcher(spec), Samples(CPU).operands(spec))
    return torch.cat([part.flatten() for part in parts])


def spec_on_rows(kernel, *fields):
    profile = dispatcher.profile(CPU)
    if kernel == "multi_lora":
        return MultiLoraSpec(profile, *fields)
    return ScaleSpec(kernel, profile, *fields)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("form", FORMATS)
def test_every_tile(instruction_set, form, dtype, transposed):
    """Rows longer than a chunk, with blocks that straddle them, and a last panel of one row."""
    for rows, rank in zip([*range(1, 14), 18, 19], itertools.cycle([0, 5, 33, 70]), strict=False):
        spec = matmul_spec(CPU, form, (65, 2112), dtype, rows, rank, dtype, transposed)
        spec = spec._replace(given_xa=transposed or rank == 33)
        assert self_test.disagreement(spec, launcher(spec)) is None, rows


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("groups", [None, Grouping(5, True), Grouping(5, False)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_several_batches_are_right_on_any_number_of_threads(
    instruction_set, threads, dtype, groups, transposed
):
    """With groups: an empty expert, a busy one that is cut in parts, and rows of no expert."""
    spec = matmul_spec(CPU, "nested", (37, 192), dtype, 1203, 5, FP32, transposed)
    spec = spec._replace(groups=groups, bias_dtype=FP16)
    threads(1)
    assert self_test.disagreement(spec, launcher(spec)) is None
    alone = result(spec)
    threads(3)
    assert torch.equal(result(spec), alone)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("form", SHORT_BLOCKS, ids=["single", "nested"])
def test_blocks_of_32(instruction_set, form, dtype, transposed):
    form = form._replace(out_features=33, in_features=2880)
    spec = matmul_spec(CPU, "single", (33, 2880), dtype, 1, 5, dtype, transposed)
    spec = spec._replace(format=form)
    assert cpu.choose(spec._replace(transposed=False)) == Variant(xa_splits=0)
    assert self_test.disagreement(spec, launcher(spec), (1, 6, 19)) is None
    grouped = spec._replace(groups=Grouping(3, True), rows=21)
    assert self_test.disagreement(grouped, launcher(grouped)) is None
    norms = spec._replace(kernel="norms", transposed=False, rows=0)
    assert self_test.disagreement(norms, launcher(norms)) is None


@pytest.mark.parametrize(
    ("transposed", "activation"),
    [(False, None), (True, None), (False, "silu"), (False, "gelu_tanh")],
)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("form", ["nested", "int8"])
def test_segments_are_right_on_any_number_of_threads(
    instruction_set, threads, form, dtype, transposed, activation
):
    """Ragged widths, ranks that differ, and a segment with neither an adapter nor a bias."""
    widths, ranks = ((75, 75), (5, 0)) if activation else ((75, 9, 130), (5, 0, 33))
    each = [
        matmul_spec(CPU, form, (width, 192), dtype, 601, rank or 1, dtype, transposed)
        for width, rank in zip(widths, ranks, strict=True)
    ]
    each[1] = each[1].without_adapter()._replace(bias_dtype=None)
    spec = WeightSpec.shared(each, activation)
    assert spec.each() == tuple(each)
    threads(1)
    assert self_test.disagreement(spec, launcher(spec), (1, 7)) is None
    alone = result(spec)
    threads(3)
    assert self_test.disagreement(spec, launcher(spec)) is None
    assert torch.equal(result(spec), alone)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("form", FORMATS)
def test_dequantize_is_exact(instruction_set, form, dtype):
    weight = test_tiles.FORMATS[form]._replace(out_features=33, in_features=160)
    spec = WeightSpec("dequantize", dispatcher.profile(CPU), weight, ComputeDtypes.uniform(dtype))
    assert self_test.disagreement(spec, launcher(spec)) is None


def test_bfloat16_results_round_as_torch_does(instruction_set):
    spec = matmul_spec(CPU, "int8", (8, 64), BF16, 1, 0, BF16)
    [launch] = Samples(CPU).operands(spec)
    ties, edges = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8], [3.4e38, -torch.inf, 0]
    odd_nans = torch.tensor([0x7F800001, -1], dtype=torch.int32).view(FP32)
    launch.x.zero_()
    bias = torch.cat([torch.tensor(ties + edges), odd_nans])
    launcher(spec)(launch.with_segment(bias=bias))
    out, want = launch.segments[0].out, bias.to(BF16)
    torch.testing.assert_close(out[0], want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [3, 1100])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_a_layer_is_as_accurate_as_stock(instruction_set, kind, dtype, rows):
    case = Case(kind, CPU, shape=(64, 128), dtype=dtype, bias=True)
    with backends.record() as launched:
        case.assert_accurate(case.input(rows))
    products = [entry for entry in launched if entry[0] in ("matmul", "dequantize")]
    assert {backend for _, backend in products} == {"cpu"}
    if instruction_set == "AVX2":  # both passes, at any length
        assert products == [("matmul", "cpu")] * 2


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_every_routing(instruction_set, routing, transposed):
    with backends.record() as launched:
        Stack(CPU, dtype=BF16, transposed=transposed).assert_right(ROUTINGS[routing]())
    assert [entry for entry in launched if entry[0] == "matmul"] == [("matmul", "cpu")] * 2


@pytest.mark.parametrize("instruction_set", ["AVX2"], indirect=True)
def test_torch_takes_long_inputs_where_it_has_wider_instructions(instruction_set):
    spec = matmul_spec(CPU, "nested", (64, 64), FP32, 32, 0, FP32)
    spec = spec._replace(profile=spec.profile._replace(fast_16_bit_matmul=True))
    assert cpu.choose(spec) == Variant(xa_splits=0)
    assert "torch's matmul is faster" in cpu.choose(spec._replace(rows=40))


@pytest.mark.slow
def test_torchs_variable_caps_the_instruction_set(cpu_kernels):
    program = "from safeq.backends import cpu; print(cpu.instruction_set())"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split()[-1] == "AVX2"


def test_no_kernels_run_where_torch_uses_no_avx2(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert cpu.instruction_set.__wrapped__() is None


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("form", FORMATS)
def test_norms(instruction_set, form, dtype):
    for rank, factor_dtype in (1, FP32), (16, dtype), (35, FP32):
        spec = matmul_spec(CPU, form, (65, 2112), dtype, 0, rank, None)
        spec = spec._replace(kernel="norms", factor_dtype=factor_dtype)
        operands = Samples(CPU).operands(spec)
        error = relative_error(launcher(spec)(*operands), oracle.reference(spec, *operands))
        assert error < (3e-4 if dtype == BF16 else 2e-7)


@pytest.mark.parametrize("kernel", ["scale", "scale_back", "multi_lora"])
def test_kernels_on_rows(instruction_set, kernel):
    for dtypes, width in zip(
        itertools.product([BF16, FP16, FP32], repeat=2), range(1, 99, 11), strict=True
    ):
        spec = spec_on_rows(kernel, width, *dtypes)
        assert self_test.disagreement(spec, launcher(spec), (1, 2, 7, 70)) is None, spec


@pytest.mark.parametrize("kernel", ["norms", "scale", "scale_back", "multi_lora"])
def test_threads_change_no_bit_of_dora_or_multi_lora(instruction_set, threads, kernel):
    spec = spec_on_rows(kernel, 1001, FP32, FP32)._replace(rows=100)
    if kernel == "norms":
        spec = matmul_spec(CPU, "nested", (301, 1024), BF16, 0, 9, None)._replace(kernel=kernel)
    found = []
    for count in (1, 3):
        threads(count)
        found.append(result(spec))
    assert torch.equal(*found)


def test_a_fingerprint_sees_each_bit_and_its_place(instruction_set, threads):
    def fingerprint(*parts):
        return cpu.fingerprint()(*(n for t in parts for n in (t.data_ptr(), t.nbytes)))

    for data in torch.zeros(131, dtype=torch.uint8), Samples(CPU).integers(131, torch.uint8):
        flips = torch.eye(131, dtype=torch.uint8).repeat(8, 1)
        flips <<= torch.arange(8, dtype=torch.uint8).repeat_interleave(131)[:, None]
        assert len({fingerprint(row) for row in (data, *(data ^ flips))}) == 8 * 131 + 1
    large = torch.randn(2**17 + 1)
    others = -large, large.roll(16), torch.cat([large[:-1].roll(2**12), large[-1:]])
    assert len({fingerprint(t) for t in (large, *others)}) == 4
    assert fingerprint(large, others[0]) != fingerprint(others[0], large)
    alone = fingerprint(large)
    threads(3)
    assert fingerprint(large.clone()) == alone
