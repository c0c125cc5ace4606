"""Layers of real sizes, and the kernels' variants that a card's dispatch chooses for them."""

from unittest import mock

import torch

from safeq.backends import cuda, dispatcher, self_test, triton
from safeq.backends.dispatch import Dispatcher
from safeq.backends.specs import ComputeDtypes, Grouping
from safeq.backends.specs.adapter import AdapterSpec
from safeq.backends.specs.dora import ScaleSpec, norms_spec
from safeq.backends.specs.moe import CombineSpec, TransposeSpec
from safeq.backends.specs.weight import WeightSpec
from safeq.ops.backward import GradientRequest, Side
from safeq.ops.planning import MatmulRequest, plan_for
from safeq.weights import Format

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NESTED = Format("nf4", 14336, 4096, BF16, 64, 256)
EXPERTS = NESTED._replace(out_features=128 * 1536, in_features=2048)


def plan_layer(device, form, dtypes, dtype, rank, mask=None, groups=None, transposed=False, **more):
    """Plans a training step with float32 adapters; on a card, that readies every length."""
    n, bias = form.out_features // (groups.size if groups else 1), dtype if transposed else None
    request = MatmulRequest(
        device, 8, form, dtypes, dtype, dtype, None, False, rank, FP32, mask, **more
    )
    plan_for(
        request._replace(groups=groups, bias_dtype=bias, transposed=transposed, given_xa=transposed)
    )
    groups = groups and groups._replace(sorted=True)
    plan_for(request._replace(groups=groups, transposed=not transposed, given_xa=True))
    sides = sorted([Side(n, dtype, False), Side(form.in_features, dtype, True)])
    plan_for(GradientRequest(device, 8, dtypes, rank, FP32, mask, groups, *sides))


def plan_common_layers(device):
    bf16 = ComputeDtypes.uniform(BF16)
    plan_layer(device, NESTED, bf16, BF16, 16)
    plan_layer(device, NESTED, bf16, FP32, 64, "hashed")  # after prepare_model_for_kbit_training
    plan_layer(
        device, Format("int8", 4096, 14336, FP32), ComputeDtypes.uniform(FP16), FP16, 128, "hashed"
    )
    plan_layer(
        device, Format("fp4", 4096, 4096, FP16, 64), ComputeDtypes.uniform(FP16, FP32), FP16, 256
    )
    plan_layer(device, NESTED._replace(in_features=101), ComputeDtypes.uniform(FP32), FP32, 7)
    for is_sorted in (False, True):
        plan_layer(device, EXPERTS, bf16, BF16, 32, groups=Grouping(128, is_sorted))
    plan_layer(device, EXPERTS, bf16, BF16, 32, groups=Grouping(128, False), transposed=True)
    plan_layer(device, EXPERTS, ComputeDtypes.uniform(FP32), FP32, 8, groups=Grouping(128, False))
    profile = dispatcher.profile(device)
    dispatcher.kernel(norms_spec(profile, NESTED, bf16, 64, FP32))
    dispatcher.kernel(
        norms_spec(
            profile, Format("int8", 1024, 4096, FP32), ComputeDtypes.uniform(FP16, FP32), 16, FP32
        )
    )
    dispatcher.kernel(
        norms_spec(profile, NESTED._replace(in_features=101), ComputeDtypes.uniform(FP32), 7, FP32)
    )
    dispatcher.kernel(CombineSpec(profile, 2048, BF16, FP32))
    dispatcher.kernel(ScaleSpec("scale", profile, 4096, FP32, BF16, BF16))
    dispatcher.kernel(ScaleSpec("scale_back", profile, 4096, BF16, BF16))
    dispatcher.kernel(TransposeSpec(profile, (128, 1536, 16), FP32, (1, 2, 0), (0, 1, 2)))


def plan_layers_without_nvcc(device):
    plan_layer(device, NESTED._replace(nested_blocksize=0), ComputeDtypes.uniform(BF16), BF16, 16)
    tiled = Format("int8", 4096, 4096, FP32, layout="col_ampere")
    plan_layer(device, tiled, ComputeDtypes.uniform(FP16), FP16, 128)
    plan_layer(device, EXPERTS, ComputeDtypes.uniform(BF16), BF16, 32, groups=Grouping(128, False))


def plan_layers_in_int8(device):
    plan_layer(device, NESTED, ComputeDtypes.uniform(BF16), BF16, 16, in_int8=True)
    tiled = Format("int8", 28672, 101, FP32, layout="col_ampere")
    plan_layer(device, tiled, ComputeDtypes.uniform(FP16), FP32, 128, "hashed", in_int8=True)


def plan_shared_launches(device):
    """Of q, k and v, where k has a bias and no adapter, and of gate and up in MXFP4."""
    profile, bf16 = dispatcher.profile(device), ComputeDtypes.uniform(BF16)
    gate = WeightSpec("matmul", profile, NESTED, bf16, 16, FP32, 64, BF16)
    q, v = (gate._replace(format=NESTED._replace(out_features=n)) for n in (4096, 1024))
    k = v.without_adapter()
    dispatcher.kernel(WeightSpec.shared([q, k._replace(bias_dtype=BF16), v]))
    dispatcher.kernel(WeightSpec.shared([q, k, v])._replace(transposed=True, given_xa=True))
    gate = gate._replace(format=NESTED._replace(kind="mxfp4", in_features=2880, blocksize=32))
    for rows, activation in (1, "silu"), (64, "gelu_tanh"):
        dispatcher.kernel(WeightSpec.shared([gate._replace(rows=rows)] * 2, activation))
    dy = AdapterSpec("outer", profile, bf16, 8192, 4096, BF16, 16, FP32, False, projects=True)
    dispatcher.kernel(AdapterSpec.shared([dy._replace(width=n) for n in (4096, 1024, 1024)]))
    x = dy._replace(rank=128, is_a=True, mask="hashed", projects=False)
    dispatcher.kernel(AdapterSpec.shared([x] * 3))


COMMON = (plan_common_layers, None), (plan_layers_without_nvcc, "no nvcc")


def chosen_variants(card, name, workloads=COMMON):
    """(the self-test's spec, variant) for all that the card would ask of that backend."""
    chosen = []

    def note(spec, bound, library):
        if bound[0] == name:
            chosen.append((spec, bound[1]))

    for plan, reason in workloads:
        state = vars(Dispatcher(lambda device: card))
        state["_bind"] = lambda name, spec, variant: (name, variant)
        with (
            mock.patch.dict(vars(dispatcher), state),
            mock.patch.object(self_test, "run", note),
            mock.patch.object(cuda, "unavailable", return_value=reason),
            mock.patch.object(triton, "unavailable", return_value=None),
        ):
            plan(card.device)
    return chosen
