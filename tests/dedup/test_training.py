"""With checkpointing, safeq's other options, experts and TRL's trainers."""

import copy
import gc

import peft
import pytest
import torch

import safeq
from safeq.blocks.model import wrappers_in
from tests.builders import relative_error, tiny_llama, with_lora
from tests.dedup.models import (
    assert_same,
    batch_of,
    counts,
    deduplicated,
    gradients,
    ragged,
    step,
    tiny,
)
from tests.experts.models import decoded, dense_model, load, with_adapter
from tests.integration.test_training import TARGETS, losses, sentences, tokenizer


@pytest.mark.parametrize("name", ["mistral", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_finds_its_own_batch(name, reentrant):
    stock = tiny(name).train()
    model = deduplicated(stock)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in model, stock:
        first, second = each(**ragged()).loss, each(**batch_of("abcd..", "abcxyz")).loss
        each(**batch_of("abcdef", "uvwxyz"))
        (first + second).backward()
    assert_same([gradients(model)], [gradients(stock)])
    assert counts(model).calls == 2


@pytest.mark.parametrize("options", [dict(memory=0.95), dict(matmul="int8-backward")], ids=str)
def test_with_the_other_options(options):
    model = with_lora(tiny_llama("nf4", dtype=torch.float32), **TARGETS).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    safeq.patch(model, dedup=False)
    exact = step(model, ragged())
    safeq.patch(model, dedup=False, **options)
    limit = max(1.5 * relative_error(step(model, ragged())[1], exact[1]), 2e-5)
    safeq.patch(model, **options)
    for _ in range(3):
        loss, gradient = step(model, ragged())
        assert relative_error(loss, exact[0]) < 2e-5 and relative_error(gradient, exact[1]) < limit
    assert counts(model).calls == 3
    assert bool(wrappers_in(model)[0].features.counters.memory.kept) == ("memory" in options)


def test_quantized_experts_and_their_routers_loss(tmp_path):
    dense = dense_model(output_router_logits=True, router_aux_loss_coef=1.0)
    dense.save_pretrained(tmp_path)
    base = load(tmp_path)
    stock, model = with_adapter(decoded(dense, base)), with_adapter(base)
    assert_same(step(model, ragged()), step(stock, ragged()))
    assert counts(model).calls == 1


def test_an_adapter_that_comes_later_is_checked_too():
    stock = tiny()
    model = deduplicated(stock)
    step(model, ragged())
    twins = []
    for each in model, stock:
        torch.manual_seed(0)
        config = peft.IA3Config(target_modules=["k_proj"], init_ia3_weights=False)
        twins.append(peft.get_peft_model(each, config))
    assert_same(*(step(each, ragged()) for each in twins))
    assert counts(model).calls == 2


def labels_on_padding(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
    ids = torch.cat([torch.full((len(ids), 6), 7), ids], 1)
    return dict(input_ids=ids, attention_mask=(ids != 0).long(), labels=ids)


@pytest.mark.parametrize("name", ["SFT", "SFT with labels on padding", "DPO", "GRPO"])
def test_trls_trainers_take_the_fast_path(name, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    base, kind = tiny_llama("nf4", dtype=torch.float32), name.split()[0]
    prompts, settings, more = sentences(0), {}, {}
    columns = dict(text=[prompts[4] + text for text in sentences(1)])
    if kind == "DPO":
        columns = dict(prompt=prompts, chosen=sentences(1), rejected=sentences(2))
    elif kind == "GRPO":
        columns = dict(prompt=prompts)
        settings = dict(num_generations=2, max_completion_length=4, beta=0.1)
        more = dict(reward_funcs=lambda completion_ids, **_: [sum(c) for c in completion_ids])
    elif "padding" in name:
        more = dict(data_collator=labels_on_padding)

    def train(dedup):
        model = copy.deepcopy(base)
        safeq.patch(model, dedup=dedup)
        arguments = getattr(trl, f"{kind}Config")(
            str(tmp_path), max_steps=2, logging_steps=1, per_device_train_batch_size=4,
            learning_rate=0.1, optim="sgd", use_cpu=True, bf16=False, disable_tqdm=True,
            save_strategy="no", **settings,
        )  # fmt: skip
        torch.manual_seed(0)
        trainer = getattr(trl, f"{kind}Trainer")(
            model, args=arguments, train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer(), peft_config=peft.LoraConfig(**TARGETS), **more,
        )  # fmt: skip
        for parameter in model.parameters():  # TRL turns the adapters into bfloat16
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
        trainer.train()
        return model, losses(trainer), [p for n, p in model.named_parameters() if "lora_B" in n]

    (model, ours, learned), (_, theirs, expected) = train(True), train(False)
    torch.testing.assert_close(ours, theirs)
    assert all(relative_error(*pair) < 1e-4 for pair in zip(learned, expected, strict=True))
    assert counts(model).calls == (2 if kind == "SFT" else 4) and not counts(model).ordinary


def test_a_step_leaves_no_tensor_to_the_garbage_collector():
    """It runs rarely, and knows nothing of a tensor's size."""
    model = with_lora(tiny_llama("nf4", "cpu"), target_modules="all-linear", task_type="CAUSAL_LM")
    safeq.patch(model.train())
    model(**ragged()).loss.backward()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        model(**ragged()).loss.backward()
        gc.collect()
        left = [each.shape for each in gc.garbage if issubclass(type(each), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert left == [] and counts(model).calls == 2
