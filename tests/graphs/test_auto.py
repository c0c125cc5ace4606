"""`graphs="auto"` replays what pays, is the libraries' own code, and has room."""

import threading
import warnings

import datasets
import pytest
import torch
import transformers

import safeq
from safeq.backends.memory import idle_in_pools
from safeq.graphs import auto
from safeq.graphs.auto import BLOCK_CALLS, DECODING_STEPS
from tests.builders import VOCABULARY
from tests.graphs.models import (
    SIZES,
    adapted,
    assert_eager,
    assert_replayed,
    assert_same_step,
    assert_same_text,
    blocks,
    generation_of,
    padded_batch,
    pair,
    prompt,
    step,
    training_of,
    wrapper_of,
)
from tests.memory.counting import allocator_limited_to

pytestmark = pytest.mark.gpu
MIB = 2**20


def automatic(device, **options):
    return pair(device, graphs="auto", **{"num_hidden_layers": 1} | options)


def train(model, device, steps, lengths=(20, 9)):
    for _ in range(steps):
        step(model.train(), padded_batch(device, lengths))


@pytest.mark.parametrize("checkpointing", [True, False])
def test_a_shape_is_captured_once_it_has_cost_as_much(device, checkpointing):
    models = automatic(device, checkpointing=checkpointing)
    counts, report = training_of(models[1]), safeq.patch(models[1], dedup=False)
    with warnings.catch_warnings(action="error"):
        train(models[1], device, BLOCK_CALLS)
        assert (counts.waited, counts.captured) == (BLOCK_CALLS, 0)
        assert not wrapper_of(models[1]).features.graphs.workspaces
        assert_same_step(*models, padded_batch(device, (22, 9)))
        train(models[1], device, 1, (70, 9))
    assert_replayed(counts, replayed=1, captured=1)
    assert "5 block calls ran without a graph until a capture would pay" in str(report)


def test_what_replays_have_saved_pays_for_the_next_capture(device):
    _, model = automatic(device)
    train(model, device, 3 * BLOCK_CALLS)
    train(model, device, 2, (70, 9))
    train(model, device, 1, (9, 9, 9))
    counts = training_of(model)
    assert (counts.captured, counts.waited) == (2, BLOCK_CALLS + 1)


@pytest.mark.parametrize("what", ["scaling", "attribute"])
def test_a_model_that_changes_in_every_step_is_not_captured_again_and_again(device, what):
    _, model = automatic(device)
    mlp = blocks(model)[0].mlp
    for index in range(20):
        if what == "scaling":
            mlp.up_proj.scaling["default"] = 1.0 + index
        else:
            mlp.steps = index
        train(model, device, 1, (5,))
    assert training_of(model).captured == 1
    assert wrapper_of(model).features.graphs.blocks[blocks(model)[0]].captured.reader.scans < 12


def test_the_users_own_code_is_not_replayed(device):
    _, model = automatic(device)
    blocks(model)[0].mlp.act_fn.forward = lambda x: x * x
    train(model, device, BLOCK_CALLS + 1)
    model.eval().generate(**prompt(device), max_new_tokens=DECODING_STEPS + 2)
    for counts in training_of(model), generation_of(model):
        assert_eager(counts, "<lambda> is not from the model's libraries")
        assert not counts.captured


@pytest.mark.parametrize(
    ("card", "tokens", "pays"),
    [("H100", 512, True), ("H100", 8192, False), ("A100", 512, True), ("T4", 512, False)],
)
def test_an_8b_model_is_replayed_only_where_the_card_would_wait(monkeypatch, card, tokens, pays):
    from tests.kernels.cards import profile

    monkeypatch.setattr(auto, "profile_of", lambda device: profile(card, device))
    assert auto.waits_for_the_host(torch.device("cpu"), tokens, 4096) == pays


def test_generation_waits_once_and_then_captures_each_bucket(device):
    models = [model.eval() for model in automatic(device)]
    assert_same_text(*models, prompt(device), max_new_tokens=4)
    assert not generation_of(models[1]).captured
    assert_same_text(*models, prompt(device, (40, 9)), max_new_tokens=28)
    assert_replayed(generation_of(models[1]), replayed=30 - DECODING_STEPS, captured=2)


def test_nothing_is_captured_while_another_thread_may_be_sampling(device):
    first, second = (automatic(device)[1].eval() for _ in range(2))
    options = dict(max_new_tokens=DECODING_STEPS + 3)

    def interrupt(ids, scores):
        if not generation_of(second).waited:
            thread = threading.Thread(target=lambda: second.generate(**prompt(device), **options))
            thread.start()
            thread.join()
        return scores

    processors = transformers.LogitsProcessorList([interrupt])
    first.generate(**prompt(device), logits_processor=processors, **options)
    assert generation_of(first).captured == 1
    assert (generation_of(second).captured, generation_of(second).waited) == (0, 10)


@pytest.mark.parametrize("checkpointing", [True, False])
def test_where_memory_is_scarce_it_takes_no_more_than_an_eager_model(device, checkpointing):
    peaks = []
    for model in automatic(device, checkpointing=checkpointing):
        with allocator_limited_to(torch.cuda.memory_reserved() + 256 * MIB):
            torch.cuda.reset_peak_memory_stats()
            start = torch.cuda.memory_allocated()
            train(model, device, BLOCK_CALLS + 1)
            model.eval().generate(**prompt(device), max_new_tokens=DECODING_STEPS + 2)
            peaks.append(torch.cuda.max_memory_allocated() - start)
    assert peaks[1] <= peaks[0]
    assert_eager(training_of(model), "no memory to spare")
    assert_eager(generation_of(model), "no memory to spare")


@pytest.mark.parametrize("trains", [True, False])
def test_a_pass_that_may_need_the_graphs_memory_gets_it(device, trains, monkeypatch):
    monkeypatch.setattr(auto, "_RESERVE", 0)
    _, model = automatic(device)
    with allocator_limited_to(torch.cuda.memory_reserved() + 128 * MIB):
        before = idle_in_pools(device.index or 0)
        train(model, device, BLOCK_CALLS + 1)
        model.eval().generate(**prompt(device), max_new_tokens=DECODING_STEPS + 2)
        assert training_of(model).replayed == generation_of(model).replayed == 1
        held = idle_in_pools(device.index or 0)
        with torch.set_grad_enabled(trains):  # only its first layer: the estimate is what counts
            model.train(trains).get_input_embeddings()(
                padded_batch(device, 200 * [60])["input_ids"]
            )
        torch.cuda.empty_cache()
        assert before <= idle_in_pools(device.index or 0) < held
    assert not wrapper_of(model).features.graphs.workspaces
    assert all(each._graphs is None for each in wrapper_of(model).generations.values())


def test_the_estimate_knows_the_sizes_behind_a_wrapped_embedding(device):
    _, model = automatic(device, lora=dict(modules_to_save=["embed_tokens"]))
    train(model, device, 1)
    current = wrapper_of(model).features.graphs.room.current
    assert (current.tokens, current.width, current.vocabulary) == (40, 64, VOCABULARY)


def test_a_large_storage_does_not_outlive_a_call_unless_the_model_trains(device, monkeypatch):
    monkeypatch.setattr("safeq.graphs.decode._IDLE_SHARE", 0)
    _, model = automatic(device)
    [generation] = wrapper_of(model).generations.values()
    for steps in 0, 1:
        train(model, device, steps)
        model.eval().generate(**prompt(device), max_new_tokens=DECODING_STEPS + 2)
        assert bool(generation._graphs.store.nbytes) == bool(steps)


def test_a_model_without_quantized_layers_is_replayed(device):
    models = []
    for graphs in False, "auto":
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**SIZES | dict(num_hidden_layers=1))
        models.append(adapted(transformers.LlamaForCausalLM(config).to(device)).train())
        safeq.patch(models[-1], dedup=False, graphs=graphs)
    train(models[1], device, BLOCK_CALLS)
    assert_same_step(*models, padded_batch(device, (20, 9)))
    assert_same_text(*(m.eval() for m in models), prompt(device), max_new_tokens=DECODING_STEPS + 3)
    assert_replayed(training_of(models[1]), replayed=1)
    assert_replayed(generation_of(models[1]), replayed=2)


@pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "activation_checkpointing_enable"),
    reason="this version of transformers cannot offload checkpoints",
)
def test_offloaded_checkpointing_runs_eagerly(device):
    models = automatic(device)
    for model in models:
        model.activation_checkpointing_enable(offload=True)
    assert_same_step(*models, padded_batch(device, (20, 9)), tolerance=0)
    assert_eager(training_of(model), "offloaded")


def test_grpo_generates_from_one_capture(device, tmp_path):
    trl = pytest.importorskip("trl")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )
    _, model = automatic(device, dedup=True)
    arguments = trl.GRPOConfig(
        tmp_path,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=DECODING_STEPS + 2,
        max_steps=3,
        bf16=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trl.GRPOTrainer(
        model,
        lambda completions, **_: [float(index) for index in range(len(completions))],
        arguments,
        datasets.Dataset.from_dict({"prompt": ["5 6 7", "8 9 10 11", "12 13"]}),
        processing_class=tokenizer,
    ).train()
    assert_replayed(generation_of(model), 3 * (DECODING_STEPS + 1) - DECODING_STEPS, captured=1)
