"""The first minute on this machine: each backend passes its self-tests, learns and recites."""

import importlib.util

import pytest
import torch

import safeq
from safeq import backends
from safeq.cli import info
from tests import builders, virtual_gpu

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
NATIVE = DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
DTYPE = torch.bfloat16 if NATIVE else torch.float32
STEPS, PROMPT = 25, 4


def require(backend):
    if reason := backends.availability(DEVICE)[backend]:
        pytest.skip(reason)
    if backend == "triton" and (DEVICE.type == "cpu" or virtual_gpu.MODE):
        pytest.skip("Triton's interpreter is too slow for whole models")


def learn_and_recite(kind, checkpointing=True, **options):
    """Fine-tune on one batch until the model continues its beginning. Returns the report."""
    model = builders.tiny_llama(kind, DEVICE, dtype=DTYPE, initializer_range=0.1)
    model = builders.with_lora(model, target_modules="all-linear", task_type="CAUSAL_LM")
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    report, batch = safeq.patch(model, **options), builders.token_batch(DEVICE)
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], 5e-3)
    for _ in range(STEPS):
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    text = batch["input_ids"]
    recited = model.eval().generate(
        input_ids=text[:, :PROMPT], max_new_tokens=text.shape[1] - PROMPT, do_sample=False
    )
    assert recited.tolist() == text.tolist()
    return report


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_card_with_kernels_gets_them(backend):
    """Otherwise kernels that do not load would pass every other check, on the next backend."""
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the kernels need compute capability 8.0")
    if backend == "cuda" and importlib.util.find_spec("safeq._C") is None:
        pytest.skip("the CUDA kernels were not built")
    assert backends.availability(DEVICE)[backend] is None


@pytest.mark.parametrize("backend", backends.availability(DEVICE))
def test_a_backend_passes_its_self_tests_and_learns(backend):
    require(backend)
    before = backends.disabled()
    with safeq.use_backend(backend), backends.record() as launched:
        if DEVICE.type == "cuda" and not virtual_gpu.MODE:
            print(*info.describe(), sep="\n")  # tries the kernels at real sizes
        for kind in ["nf4_nested", "int8"]:
            learn_and_recite(kind)
    assert backend in {name for _, name in launched}
    assert backends.disabled() == before


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"checkpointing": False}, {"memory": 1.0}], ids=str)
def test_it_learns_and_recites_under_graphs(options):
    notes = learn_and_recite("nf4_nested", graphs=True, **options).notes
    assert ("memory" in options) == any("2 of 2 blocks kept" in note for note in notes), notes
    for activity in ["block calls in training", "decoding steps in generation"]:
        assert any(activity in note and "replayed" in note for note in notes), notes
