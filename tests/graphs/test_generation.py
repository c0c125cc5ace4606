"""A plain generate() call gives the eager tokens."""

import copy
import threading

import pytest
import torch
import transformers

import safeq
from safeq.graphs.decode_step import StepGraph
from tests.builders import relative_error
from tests.graphs.models import (
    FAMILIES,
    adapted,
    assert_eager,
    assert_replayed,
    assert_same_text,
    base_model,
    blocks,
    generation_of,
    padded_batch,
    pair,
    prompt,
    step,
)

pytestmark = pytest.mark.gpu


def evaluating(device, *args, **options):
    return [model.eval() for model in pair(device, *args, **options)]


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_with_left_padding_across_a_bucket(device, family):
    eager, replayed = evaluating(device, family)
    assert_same_text(eager, replayed, prompt(device, (3, 60)), max_new_tokens=8)
    assert_same_text(eager, replayed, prompt(device, (6, 4), seed=1), max_new_tokens=8)
    assert_replayed(generation_of(replayed), replayed=14, captured=2)


def test_sampling_draws_the_same_tokens_and_leaves_the_same_random_state(device):
    results = []
    for model in evaluating(device):
        torch.manual_seed(5)
        options = dict(do_sample=True, top_p=0.9, repetition_penalty=1.2, num_return_sequences=2)
        text = model.generate(**prompt(device), max_new_tokens=8, **options)
        results.append((text, torch.rand(4, device=device)))
    assert all(map(torch.equal, *results))
    assert_replayed(generation_of(model), replayed=7, captured=1)


@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_logits_are_as_close_to_float32_as_eager(device, autocast):
    inputs, logits = prompt(device, (20, 62)), []
    options = dict(max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    models = evaluating(device, dtype=torch.float32 if autocast else torch.bfloat16)
    for model in (evaluating(device)[0], *models):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast and bool(logits)):
            output = model.generate(**inputs, prefix_allowed_tokens_fn=lambda *_: [7], **options)
        logits.append(torch.stack(output.logits[1:]))
    exact, theirs, ours = logits
    assert relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact)
    assert_replayed(generation_of(model), replayed=7, captured=2)


def test_batch_sizes_share_the_storage_and_it_grows(device, monkeypatch):
    eager, replayed = evaluating(device, "qwen2")
    for lengths in ((9, 4, 7), (5,), (9, 4, 7)):
        assert_same_text(eager, replayed, prompt(device, lengths))
    assert generation_of(replayed).captured == 2
    monkeypatch.setattr("safeq.graphs.decode.capacity_for", lambda n, _: -(-n // 64) * 64)
    assert_same_text(eager, replayed, prompt(device, (61, 20, 33)))
    assert_replayed(generation_of(replayed), replayed=20)


def test_each_step_is_launched_ahead_and_only_once(device, monkeypatch):
    eager, replayed = evaluating(device)
    assert_same_text(eager, replayed, prompt(device))
    loads, load = [], StepGraph.load
    monkeypatch.setattr(StepGraph, "load", lambda *args: (loads.append(1), load(*args)))
    assert_same_text(eager, replayed, prompt(device, seed=1))
    assert len(loads) == 1
    assert_replayed(generation_of(replayed), replayed=10)


def test_a_wrong_guess_is_replayed_again(device):
    eager, replayed = evaluating(device)
    for model in (eager, replayed):
        inner = model.base_model.model

        def skipping(*args, prepare=inner.prepare_inputs_for_generation, **kwargs):
            inputs = prepare(*args, **kwargs)
            return inputs | {"position_ids": inputs["position_ids"] * 2}

        inner.prepare_inputs_for_generation = skipping
    assert_same_text(eager, replayed, prompt(device))
    assert_replayed(generation_of(replayed), replayed=5)


def test_end_of_text_streamers_and_stopping_criteria(device):
    eager, replayed = evaluating(device)
    inputs = prompt(device, (7,))
    end = eager.generate(**inputs, max_new_tokens=4)[0, -1].item()
    streamed = []

    class Streamer:
        def put(self, tokens):
            streamed.append(tokens.flatten().tolist())

        def end(self):
            pass

    options = dict(max_new_tokens=30, eos_token_id=end, streamer=Streamer())
    ours, _ = assert_same_text(eager, replayed, inputs, **options)
    assert ours.sequences.shape[1] <= 11
    assert streamed[: len(streamed) // 2] == streamed[len(streamed) // 2 :]
    short = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(10)])
    assert_same_text(eager, replayed, inputs, stopping_criteria=short)
    assert generation_of(replayed).replayed and not generation_of(replayed).eager


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_returned_cache_is_the_users_to_keep_and_continue(device, family):
    eager, replayed = evaluating(device, family)
    outputs = assert_same_text(eager, replayed, prompt(device, (9, 9)))
    replayed.generate(**prompt(device, (9, 9), seed=1), max_new_tokens=3)
    texts = [
        model.generate(output.sequences, past_key_values=cache_of(output), max_new_tokens=5)
        for model, output in zip((replayed, eager), outputs, strict=True)
    ]
    assert torch.equal(*texts)
    for ours, theirs in zip(*(cache_of(output).layers for output in outputs), strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length()
        torch.testing.assert_close(ours.keys, theirs.keys, rtol=1e-4, atol=1e-4)
    assert_replayed(generation_of(replayed), replayed=11)


def test_embeddings_as_the_prompt_and_inference_mode(device):
    eager, replayed = evaluating(device)
    inputs = prompt(device)
    with torch.inference_mode():
        assert_same_text(eager, replayed, inputs)
    inputs["inputs_embeds"] = eager.get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert_same_text(eager, replayed, inputs)
    assert_replayed(generation_of(replayed), replayed=10)


def test_training_between_calls_is_seen(device):
    models = evaluating(device)
    before, _ = assert_same_text(*models, prompt(device))
    for model in models:
        step(model.train(), padded_batch(device, (20, 9)))
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        model.eval()
    after, _ = assert_same_text(*models, prompt(device))
    assert relative_error(after.logits[1], before.logits[1]) > 0.01
    assert_replayed(generation_of(model), replayed=10)


def test_adapters_switched_between_calls_are_seen_and_their_graphs_kept(device):
    models = evaluating(device)
    for model in models:
        torch.manual_seed(2)
        config = copy.deepcopy(model.peft_config["default"])
        config.init_lora_weights = False
        model.add_adapter("other", config)
        model.eval()
    for name in ("default", "other", "default", "other"):
        for model in models:
            model.set_adapter(name)
        assert_same_text(*models, prompt(device))
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_same_text(*models, prompt(device))
    assert_replayed(generation_of(model), replayed=25, captured=3)


def test_a_callback_that_changes_the_model_between_tokens_is_seen(device):
    texts = []
    for model in evaluating(device):

        def steer(ids, scores, model=model):
            if ids.shape[1] == 11:
                blocks(model)[0].mlp.down_proj.scaling["default"] = 300.0
            return scores

        processors = transformers.LogitsProcessorList([steer])
        texts.append(
            model.generate(**prompt(device), max_new_tokens=6, logits_processor=processors)
        )
    assert torch.equal(*texts)
    assert_replayed(generation_of(model), replayed=5, captured=2)


def test_a_second_thread_runs_eagerly_meanwhile(device):
    eager, replayed = evaluating(device)
    other, texts = prompt(device, seed=1), []

    def interrupt(ids, scores):
        if ids.shape[1] == 11 and not texts:
            thread = threading.Thread(
                target=lambda: texts.append(replayed.generate(**other, max_new_tokens=4))
            )
            thread.start()
            thread.join()
        return scores

    processors = transformers.LogitsProcessorList([interrupt])
    assert_same_text(eager, replayed, prompt(device), logits_processor=processors)
    assert torch.equal(texts[0], eager.generate(**other, max_new_tokens=4))
    assert generation_of(replayed).replayed == 5
    assert_eager(generation_of(replayed), "another generate() call")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(num_beams=2), "beam search"),
        (dict(prompt_lookup_num_tokens=2), "assisted generation"),
        (dict(use_cache=False), "does not use a key-value cache"),
        (dict(cache_implementation="static", disable_compile=True), "StaticCache"),
        (dict(output_hidden_states=True), "output_hidden_states"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly_with_its_reason(device, options, reason):
    eager, replayed = evaluating(device)
    assert_same_text(eager, replayed, prompt(device, (7,)), **options)
    assert_eager(generation_of(replayed), reason)
    assert_same_text(eager, replayed, prompt(device))
    assert generation_of(replayed).replayed == 5


def test_dynamic_rope_runs_eagerly(device):
    eager, replayed = evaluating(device)
    for model in (eager, replayed):
        model.base_model.model.model.rotary_emb.rope_type = "dynamic"
    assert_same_text(eager, replayed, prompt(device))
    assert_eager(generation_of(replayed), "through the host")


@pytest.mark.parametrize("order", [("stack", "whole"), ("whole", "stack")])
def test_a_model_that_was_also_patched_in_part_is_replayed(device, order):
    eager, model = evaluating(device)[0], adapted(base_model(device)).eval()
    for name in order:
        safeq.patch(model if name == "whole" else model.base_model.model.model, graphs=True)
    assert_same_text(eager, model, prompt(device))
    assert_replayed(generation_of(model), replayed=5)


def test_the_report_says_when_the_loop_goes_past_the_hook(device):
    eager, model = evaluating(device)
    report, inner = safeq.patch(model, graphs=True), model.base_model.model
    model.generate(**prompt(device), max_new_tokens=1)  # which takes no step
    assert not generation_of(model).eager
    del inner.__call__  # as if the loop called `self(...)`
    assert_same_text(eager, model, prompt(device))
    assert "CUDA graphs replayed nothing in generation." in str(report)
    assert "1 generate() call ran without a graph: the generation loop did not go" in str(report)
    type(inner).generate(inner, **prompt(device), max_new_tokens=2)
    assert "generate() was called past safeq's hook" in str(report)
