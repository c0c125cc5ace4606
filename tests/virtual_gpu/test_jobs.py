"""A fine-tune and a generation on each kind of card, and on two at once, against the oracle."""

import copy
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import peft
import pytest
import torch

import safeq
from safeq import backends, ops
from safeq.backends import dispatcher, dropout, oracle
from safeq.ops.checks import dtypes_of
from tests.builders import (
    exact_weight,
    quantization_config,
    relative_error,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.dedup.models import batch_of, gradients
from tests.dedup.models import counts as dedup_counts
from tests.experts.models import STACKS, dense_model, packed_names, with_adapter
from tests.graphs.models import generation_of, training_of
from tests.kernels.cards import CARDS
from tests.kernels.oracle import on_the_cpu
from tests.memory.jobs import budget_counts_of

pytestmark = [pytest.mark.virtual_gpu, pytest.mark.usefixtures("fresh_dispatcher")]
BF16, FP16 = torch.bfloat16, torch.float16
ONE_BLOCK = dict(num_hidden_layers=1, num_key_value_heads=4)


class Job(NamedTuple):
    kind: str
    dtype: torch.dtype
    rank: int
    dropout: float
    prepared: bool  # by prepare_model_for_kbit_training, and so float32 under autocast
    kernels: set[tuple[str, str]]


ADAPTER = {("project", "triton"), ("outer", "triton")}
FUSED = {(f"{k}{back}", "triton") for k in ("rms_norm", "rope", "gate") for back in ("", "_back")}
FOLDED = ADAPTER | FUSED | {("matmul", "cuda"), ("fold", "cuda"), ("dequantize", "cuda")}
UNFOLDED = ADAPTER | FUSED | {("matmul", "cuda"), ("dequantize", "cuda"), ("expand", "triton")}
OPERATORS = {("matmul", "bitsandbytes"), ("dequantize", "bitsandbytes")}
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


@pytest.fixture
def device(on_card, card):
    """It is the current one too, since torch chooses attention's kernel by that."""
    with torch.cuda.device(device := on_card(card)):
        yield device


def exact_linear(x, weight, bias, adapter, compute_dtype, matmul):
    """`ops.linear` in float64, drawing the same mask."""
    wide = x.double()
    y = wide @ oracle.dequantize(on_the_cpu(weight)).to(wide).T
    if adapter is not None and adapter.dropout:
        drawn = dropout.draw(x, adapter.dropout, dispatcher.mask_kind(x.device))
        keep = dropout.Mask(drawn, adapter.dropout).factors(wide.flatten(0, -2))
        wide = wide * keep.view(x.shape) / (1 - adapter.dropout)
    if adapter is not None:
        y = y + adapter.scaling * wide @ adapter.A.double().T @ adapter.B.double().T
    return y.to(dtypes_of(x.dtype, compute_dtype, adapter and adapter.A.dtype, "cuda")[1])


def fine_tune_and_generate(model, job, shapes, tokens=None):
    """Each step's logits and gradients, and the logits of tokens generated, or else given."""
    torch.manual_seed(1)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, results = torch.optim.SGD(trained, lr=1e-4), []
    for shape in shapes:
        with torch.autocast("cuda", job.dtype, job.prepared):
            output = model.train()(**token_batch(model.device, shape=shape))
        (1024 * output.loss).backward()  # as a scaler would, or float16 gradients underflow
        results += output.logits.detach(), torch.cat([p.grad.flatten().cpu() for p in trained])
        optimizer.step()
        optimizer.zero_grad()
    forced = None if tokens is None else lambda row, so_far: [int(tokens[row, len(so_far)])]
    with torch.autocast("cuda", job.dtype, job.prepared):
        generated = model.eval().generate(
            token_batch(model.device, shape=(1, 5))["input_ids"],
            max_new_tokens=3,
            eos_token_id=None,
            prefix_allowed_tokens_fn=forced,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return [*results, torch.cat(generated.logits)], generated.sequences


@pytest.mark.parametrize("card", CARDS)
def test_a_fine_tune_and_a_generation_match_the_oracle(device, card):
    job, shapes = JOBS[card], [(1, 7), (2, 40), (2, 264)]  # for each kind of kernel
    model = tiny_llama(job.kind, device, dtype=job.dtype, **ONE_BLOCK)
    if job.prepared:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    targets = ["q_proj", "up_proj", "down_proj"]
    model = with_lora(model, r=job.rank, lora_dropout=job.dropout, target_modules=targets)
    with backends.record() as launched:
        safeq.patch(model)
        twin = copy.deepcopy(model)
        safeq.patch(twin, dedup=False, fuse=False, graphs=False)  # each layer calls the oracle
        found, tokens = fine_tune_and_generate(model, job, shapes)
        with mock.patch.object(ops, "linear", exact_linear):
            exact, _ = fine_tune_and_generate(twin, job, shapes, tokens)
        assert backends.disabled() == []
    assert set(launched) == job.kernels
    # A block's rounding errors add up over its seven products and what lies between them.
    errors = [relative_error(*pair) for pair in zip(found, exact, strict=True)]
    assert max(errors) <= 2 * torch.finfo(job.dtype).eps, errors


def twins(folder, family, device_map, blocks=1):
    """A 4-bit model in float16, and stock peft on its dequantized weights in float64 on the CPU."""
    sizes = dict(num_hidden_layers=blocks, intermediate_size=64, eos_token_id=None)
    if family != "llama":  # every expert takes every token, so rounding cannot change a route
        sizes |= dict(moe_intermediate_size=64, num_local_experts=2)
    dense = dense_model(family, **sizes).half()
    dense.save_pretrained(folder)
    config = quantization_config("nf4_nested", FP16)
    base = safeq.load(folder, dtype=FP16, device_map=device_map, quantization_config=config)
    exact = dense.double()
    for name in packed_names(base):
        packed, weight = base.get_parameter(name), exact.get_parameter(name)
        weight.data = exact_weight(SimpleNamespace(weight=packed)).cpu().view_as(weight)
    targets = dict(target_modules=["q_proj", "down_proj"], target_parameters=None)
    if family != "llama":
        targets = dict(target_modules=["q_proj"], target_parameters=STACKS)
    model, exact = (with_adapter(m, r=8, task_type="CAUSAL_LM", **targets) for m in (base, exact))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model, exact.double()


def assert_same_job(model, exact):
    """Three steps, so that a budget measures and keeps, and then three tokens."""
    job, shapes = Job("nf4_nested", FP16, 8, 0.0, False, set()), 3 * [(1, 20)]
    found, tokens = fine_tune_and_generate(model, job, shapes)
    expected, _ = fine_tune_and_generate(exact, job, shapes, tokens)
    assert backends.disabled() == []
    errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    assert max(errors) <= 2 * torch.finfo(FP16).eps, errors


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
def test_so_they_do_under_graphs_and_a_memory_budget(device, card, family, tmp_path):
    model, exact = twins(tmp_path, family, {"": device})
    report = safeq.patch(model, graphs=True, memory=0.9)
    with backends.record() as launched:
        assert_same_job(model, exact)
    used = {backend for _, backend in launched}
    assert used == ({"bitsandbytes", "torch"} if card == "T4" else {"cuda", "triton"})
    replays = card != "T4" or family == "llama"  # bitsandbytes' experts are routed on the host
    counts = (
        training_of(model).replayed,
        generation_of(model).replayed,
        budget_counts_of(model).kept,
    )
    assert counts == (3 * replays, 2 * replays, 2), str(report)


@pytest.mark.parametrize("card", ["A100"])
def test_distinct_tokens_are_replayed_with_variable_length_attention(device, card, tmp_path):
    model, exact = twins(tmp_path, "llama", {"": device})
    report = safeq.patch(model.train(), graphs=True)
    for rows in ("systemAbcdefgh", "systemXY......"), ("promptAb..", "promptZ123"):
        results = []
        for each in model, exact:
            each.zero_grad()
            (1024 * each(**batch_of(*rows, device=each.device)).loss).backward()
            results.append(gradients(each).cpu())
        assert relative_error(*results) <= 2 * torch.finfo(FP16).eps
    counts = training_of(model)
    assert (dedup_counts(model).calls, counts.replayed, counts.captured) == (2, 2, 1), str(report)


def test_a_model_on_two_cards(on_card, tmp_path):
    first, second = on_card("H100").index, on_card("A100").index
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
    device_map |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], second)
    model, exact = twins(tmp_path, "llama", device_map, blocks=2)
    safeq.patch(model, graphs=True, memory=0.9)
    with backends.record() as launched:
        assert_same_job(model, exact)
    assert {backend for _, backend in launched} == {"cuda", "triton"}
    assert (training_of(model).replayed, budget_counts_of(model).last_kept) == (6, 2)
