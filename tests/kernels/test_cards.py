"""The dispatch that each kind of card takes, run on this machine against a float64 oracle."""

import copy
import warnings
from typing import NamedTuple
from unittest import mock

import peft
import pytest
import torch

import safeq
from safeq import backends, dropout, ops
from safeq.adapter import Adapter
from safeq.backends import bitsandbytes_ops, cuda, decoding, dispatch, dispatcher, oracle
from safeq.backends.profile import profile_of
from safeq.merging.placement import free_bytes
from safeq.ops.precision import dtypes_of
from tests.builders import relative_error, tiny_llama, token_batch, with_lora
from tests.kernels import simulation
from tests.kernels.cards import CARDS, profile, properties
from tests.kernels.oracle import Case
from tests.kernels.test_groups import ROUTINGS, Stack

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real card is tested as it is")
CPU, BF16, FP16 = torch.device("cpu"), torch.bfloat16, torch.float16


class Job(NamedTuple):
    kind: str
    dtype: torch.dtype
    rank: int
    dropout: float
    prepared: bool  # by prepare_model_for_kbit_training, and so float32 under autocast
    kernels: set[tuple[str, str]]


ADAPTER = {("project", "triton"), ("outer", "triton")}
FOLDED = ADAPTER | {("multiply", "cuda"), ("fold", "cuda"), ("dequantize", "cuda")}  # bare layers
UNFOLDED = ADAPTER | {("multiply", "cuda"), ("dequantize", "cuda"), ("expand", "triton")}
OPERATORS = {("multiply", "bitsandbytes"), ("dequantize", "bitsandbytes")}
OPERATORS |= {(kernel, "torch") for kernel in ("project", "outer", "expand")}
JOBS = {
    "T4": Job("nf4_nested", FP16, 8, 0.1, True, OPERATORS),
    "A100": Job("nf4_nested", BF16, 16, 0.0, False, FOLDED),
    "RTX 3090": Job("nf4", BF16, 32, 0.1, True, UNFOLDED),
    "RTX 4090": Job("fp4", FP16, 8, 0.0, False, FOLDED - {("fold", "cuda")} | {("fold", "triton")}),
    "H100": Job("nf4_nested", BF16, 16, 0.0, True, UNFOLDED),
    "RTX 5090": Job("int8", BF16, 16, 0.0, False, FOLDED),
    "ROCm": Job("fp4_nested", BF16, 16, 0.0, False, OPERATORS),
}


def exact_linear(x, weight, bias, adapter, compute_dtype, matmul):
    """`ops.linear` in float64, drawing the same mask."""
    wide = x.double()
    y = wide @ oracle.decode(weight).double().T
    if adapter is not None and adapter.dropout:
        drawn = dropout.draw(x, adapter.dropout, dispatcher.mask_kind(x.device))
        keep = dropout.Mask(drawn, adapter.dropout).factors(wide.flatten(0, -2))
        wide = wide * keep.view(x.shape) / (1 - adapter.dropout)
    if adapter is not None:
        y = y + adapter.scaling * wide @ adapter.A.double().T @ adapter.B.double().T
    return y.to(dtypes_of(x.dtype, compute_dtype, adapter and adapter.A.dtype, "cpu")[1])


def fine_tune_and_generate(model, job, tokens=None):
    """Each step's logits and gradients, and the logits of tokens generated, or else given."""
    torch.manual_seed(1)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, results = torch.optim.SGD(trained, lr=1e-4), []
    for shape in [(1, 7), (2, 40), (2, 264)]:  # for each kind of kernel
        with simulation.autocast(job.dtype if job.prepared else None):
            output = model.train()(**token_batch(shape=shape))
        (1024 * output.loss).backward()  # as a scaler would, or float16 gradients underflow
        results += output.logits.detach(), torch.cat([p.grad.flatten() for p in trained])
        optimizer.step()
        optimizer.zero_grad()
    forced = None if tokens is None else lambda row, so_far: [int(tokens[row, len(so_far)])]
    with simulation.autocast(job.dtype if job.prepared else None):
        generated = model.eval().generate(
            token_batch(shape=(1, 5))["input_ids"],
            max_new_tokens=3,
            eos_token_id=None,
            prefix_allowed_tokens_fn=forced,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return [*results, torch.cat(generated.logits)], generated.sequences


@pytest.mark.parametrize("card", CARDS)
def test_a_fine_tune_and_a_generation_match_the_oracle(card):
    job = JOBS[card]
    model = tiny_llama(job.kind, dtype=job.dtype, num_hidden_layers=1, num_key_value_heads=4)
    if job.prepared:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    targets = ["q_proj", "up_proj", "down_proj"]
    model = with_lora(model, r=job.rank, lora_dropout=job.dropout, target_modules=targets)
    with simulation.simulated(card), backends.record() as launched:
        safeq.patch(model)
        twin = copy.deepcopy(model)
        found, tokens = fine_tune_and_generate(model, job)
        with mock.patch.object(ops, "linear", exact_linear):
            exact, _ = fine_tune_and_generate(twin, job, tokens)
        assert backends.set_aside() == []
    assert set(launched) == job.kernels
    # A block's rounding errors add up over its seven products and what lies between them.
    errors = [relative_error(*pair) for pair in zip(found, exact, strict=True)]
    assert max(errors) <= 2 * torch.finfo(job.dtype).eps, errors


@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
def test_experts_match_the_oracle(card, monkeypatch):
    monkeypatch.setattr(cuda.tuning, "MOST_ROWS", 64)  # so that fewer rows are many
    stack = Stack(CPU, dtype=BF16)
    many = torch.rand(210, 6).topk(2).indices
    with simulation.simulated(card), backends.record() as launched:
        for choices in (ROUTINGS["one token"](), ROUTINGS["ragged"](), many):
            stack.assert_right(choices)
        assert backends.set_aside() == []
    used = {backend for _, backend in launched}
    assert used == ({"bitsandbytes", "torch"} if card == "T4" else {"cuda", "triton"})
    assert card == "T4" or ("scatter", "triton") in launched


@pytest.mark.parametrize("rows", [1, 40, 2100])
@pytest.mark.parametrize("kind", ["nf4", "fp4_nested"])
@pytest.mark.parametrize("card", ["T4", "ROCm"])
def test_older_cards_launch_bitsandbytes_operators_and_never_the_gather(card, kind, rows):
    case, operators = Case(kind, CPU, bias=True), mock.Mock(wraps=torch.ops.bitsandbytes)
    with (
        simulation.simulated(card),
        mock.patch.object(bitsandbytes_ops, "_OPERATORS", operators),
        mock.patch.object(decoding, "gather", side_effect=AssertionError("the gather ran")),
    ):
        case.results(case.ours, case.input(rows))  # with the self-tests
        operators.reset_mock()
        case.assert_accurate(case.input(rows))
    assert operators.gemm_4bit.default.call_count == (rows < 2100)
    assert operators.dequantize_4bit.default.call_count == (1 if rows < 2100 else 2)


@pytest.mark.parametrize("dtype", [FP16, BF16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 50, 100])
def test_int8_on_a_t4_does_not_round_its_inputs(dtype, rows):
    case = Case("int8", CPU, dtype=dtype, bias=True)
    x = case.input(rows)
    x.data[:, 3] = 1000  # an outlier that the weight ignores must not drown the rest
    case.weight.data.view(128, 192)[:, 3] = case.dense[:, 3] = case.A.data[:, 3] = 0
    with simulation.simulated("T4"), backends.record() as launched:
        *ours, dy = case.results(case.ours, x)
    assert launched[0] == ("multiply", "bitsandbytes" if rows <= 64 else "torch")
    for got, exact in zip(ours, case.exact(x, dy), strict=True):
        assert relative_error(got, exact) <= max(torch.finfo(dtype).eps, 1e-6)


def test_int8_on_a_t4_keeps_zeros_and_nan():
    case = Case("int8", CPU)
    x = case.input(4).detach()
    x[0], x[1, 5], x[2, 7] = 0, torch.nan, torch.inf
    with simulation.simulated("T4"):
        y = ops.linear(x, case.weight, None, None, None)
    assert not y[0].any() and not y[1:3].isfinite().any() and y[3].isfinite().all()


def test_a_t4_draws_its_dropout_mask_whole_also_when_compiled():
    case = Case("nf4", CPU, dtype=torch.float32)
    x = case.input(2, 10)
    compiled = torch.compile(case.ours, fullgraph=True, backend="eager")
    with simulation.simulated("T4"):
        for layer in (case.ours, compiled):
            torch.manual_seed(5)
            *ours, dy = case.results(lambda x, layer=layer: layer(x, 0.3), x)
            torch.manual_seed(5)
            keep = torch.empty(x.shape, dtype=torch.bool).bernoulli_(0.7).double() / 0.7
            x2, dy2 = x.flatten(0, 1), dy.flatten(0, 1)
            for got, exact in zip(ours, case.exact(x2, dy2, keep.flatten(0, 1)), strict=True):
                assert relative_error(got.view(exact.shape), exact) <= 1e-6


def test_a_custom_codebook_is_not_given_to_bitsandbytes():
    weight = Case("nf4", CPU).weight
    form = weight.format._replace(kind="custom")
    custom = safeq.QuantizedWeight(form, weight.data, weight.scales, weight.tables.flip(0))
    with simulation.simulated("T4"):
        assert torch.equal(ops.decode(custom, torch.float32), oracle.decode(custom))


def test_each_of_several_cards_is_selected_for_its_launches():
    case, selected = Case("nf4", CPU), mock.MagicMock()
    with (
        simulation.simulated("T4"),
        mock.patch.multiple(dispatch, needs_selecting=lambda device: True, selected=selected),
        warnings.catch_warnings(action="error"),
    ):
        ops.linear(case.input(3), case.weight, None, Adapter(case.A, case.B, 1.0), None)
    selected.assert_called_with(CPU)


@pytest.mark.parametrize(
    ("card", "routes"),
    [
        ("A100", "cuda fused up to 512 rows, then cuda dequantize + cuBLAS"),
        (
            "T4",
            "bitsandbytes fused up to 1536 rows, then bitsandbytes dequantize + cuBLAS "
            "(cuda and triton: compute capability 7.5 is below 8.0; cpu: not a CPU)",
        ),
    ],
)
def test_the_report_describes_the_plans(card, routes):
    with simulation.simulated(card):
        assert ops.routes(Case("nf4", CPU).weight, BF16) == routes


@pytest.mark.parametrize("card", ["RTX 3090", "ROCm"])
def test_a_cuda_device_gets_its_cards_profile(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties("RTX 3090"))
    monkeypatch.setattr(torch.version, "hip", "7.0" if card == "ROCm" else None)
    found = profile_of.__wrapped__(torch.device("cuda:1"))
    assert found == profile(card, "cuda:1")
    assert card == "ROCm" or found.memory_bytes_per_second == pytest.approx(936e9, rel=0.01)


def test_a_merge_counts_torchs_cache_as_free_memory():
    amounts = dict(mem_get_info=(100, 900), memory_reserved=50, memory_allocated=30)
    answers = {name: mock.Mock(return_value=value) for name, value in amounts.items()}
    with mock.patch.multiple(torch.cuda, **answers):
        assert free_bytes(torch.device("cuda:0")) == 120
