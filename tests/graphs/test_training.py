"""Replayed blocks give the eager outputs and gradients."""

import copy

import pytest
import torch
import transformers

from tests.builders import relative_error
from tests.graphs.models import (
    FAMILIES,
    ROUNDING,
    assert_replayed,
    assert_same_step,
    blocks,
    gradients,
    padded_batch,
    pair,
    step,
    training_of,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", FAMILIES)
def test_lengths_share_a_bucket_that_does_not_show(device, family):
    eager, replayed = pair(device, family)
    for lengths, left in (((40, 23), False), ((56, 9), False), ((11, 17), True)):
        assert_same_step(eager, replayed, padded_batch(device, lengths, left=left))
    assert_replayed(training_of(replayed), replayed=6, captured=2)


@pytest.mark.parametrize(
    ("kind", "dtype", "autocast"),
    [
        ("nf4_nested", torch.bfloat16, torch.bfloat16),
        ("nf4", torch.bfloat16, None),
        ("fp4", torch.float32, torch.float16),
        ("int8", torch.float16, torch.float16),
    ],
)
def test_gradients_equal_eager_bit_for_bit_with_dropout(device, repeatable, kind, dtype, autocast):
    eager, replayed = pair(
        device, kind=kind, dtype=dtype, lora=dict(lora_dropout=0.3), attention_dropout=0.1
    )
    for seed in range(2):
        batch = padded_batch(device, (56, 30), seed=seed)
        assert_same_step(eager, replayed, batch, tolerance=0, autocast=autocast)
    assert_replayed(training_of(replayed), replayed=4, captured=2)


def test_a_short_batch_equals_the_eager_one_padded_by_hand(device, repeatable):
    eager, replayed = pair(device, dtype=torch.bfloat16, lora=dict(lora_dropout=0.3))
    batch = padded_batch(device, (40, 23))
    padded = {
        name: torch.nn.functional.pad(tensor, (0, 16), value=-100 if name == "labels" else 0)
        for name, tensor in batch.items()
    }
    states = []
    for model, inputs in ((replayed, batch), (eager, padded)):
        torch.manual_seed(1)
        stack = model.base_model.model.model
        del inputs["labels"]
        states.append(stack(**inputs).last_hidden_state[:, :40])
        states[-1].sum().backward()
    assert torch.equal(*states)
    assert torch.equal(gradients(replayed), gradients(eager))
    assert_replayed(training_of(replayed), replayed=2)


def test_default_attention_in_16_bits_is_as_close_to_float32_as_eager(device):
    exact, _ = pair(device)
    eager, replayed = pair(device, dtype=torch.bfloat16)
    for lengths in ((50, 20), (70, 70), (40, 33)):
        batch = padded_batch(device, lengths)
        truth = step(exact, batch)[1]
        ours, theirs = (step(m, batch, torch.bfloat16)[1] for m in (replayed, eager))
        assert relative_error(ours, truth) <= 1.5 * relative_error(theirs, truth)
    assert_replayed(training_of(replayed), replayed=6, captured=4)


def test_dropout_draws_new_masks_and_leaves_the_eager_random_state(device, repeatable):
    batch, results = padded_batch(device, (56, 56)), []
    for model in pair(device, lora=dict(lora_dropout=0.5)):
        torch.manual_seed(3)
        first, second = model(**batch).loss, model(**batch).loss
        assert first != second
        (first + second).backward()
        results.append((first, second, gradients(model), torch.rand(4, device=device)))
    assert all(map(torch.equal, *results))
    assert_replayed(training_of(model), replayed=4)


def test_passes_of_different_shapes_may_interleave(device):
    batches = [padded_batch(device, lengths) for lengths in ((20, 9), (70, 30), (12, 31))]
    results = []
    for model in pair(device):
        losses = [model(**batch).loss for batch in batches]
        losses[0].backward(retain_graph=True)
        sum(losses).backward()
        results.append(gradients(model))
    assert relative_error(*results) <= ROUNDING
    assert_replayed(training_of(model), replayed=6, captured=4)


def test_loss_scaling_survives_an_overflow(device, repeatable):
    weights, scales = [], []
    for model in pair(device, dtype=torch.float16):
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.SGD(trained, lr=0.1)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40, backoff_factor=2.0**-32)
        for lengths in ((56, 20), (30, 12), (56, 7)):
            with torch.autocast(device.type, torch.float16):
                loss = model(**padded_batch(device, lengths)).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        weights.append(torch.cat([p.flatten() for p in trained]))
        scales.append(scaler.get_scale())
    assert scales == [2.0**8, 2.0**8]
    assert relative_error(*weights) <= torch.finfo(torch.float16).eps
    assert_replayed(training_of(model), replayed=6, captured=2)


def test_an_unmodified_trainer_follows_the_eager_curve(device, tmp_path):
    lengths = [9, 30, 14, 70, 22, 41, 12, 66, 18, 35, 27, 10]
    data = [
        {name: tensor[0].tolist() for name, tensor in padded_batch("cpu", [n], seed=n).items()}
        for n in lengths
    ]

    def collate(rows):
        return {
            name: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row[name]) for row in rows], True, -100 if name == "labels" else 0
            )
            for name in rows[0]
        }

    curves = []
    for model in pair(device):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            num_train_epochs=1,
            learning_rate=1e-2,
            eval_strategy="steps",
            eval_steps=1,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collate, data, data[:2])
        trainer.train()
        history = trainer.state.log_history
        curves.append([entry[k] for entry in history for k in ("loss", "eval_loss") if k in entry])
    assert len(curves[0]) == 6
    assert curves[1] == pytest.approx(curves[0], rel=ROUNDING)
    assert_replayed(training_of(model), replayed=12, captured=4)


def test_packed_sequences_stay_apart(device):
    eager, replayed = pair(device)
    batch = padded_batch(device, [30])
    del batch["attention_mask"]
    batch["position_ids"] = torch.cat([torch.arange(12), torch.arange(18)])[None].to(device)
    assert_same_step(eager, replayed, batch)
    assert_replayed(training_of(replayed), replayed=2)


def test_a_model_that_is_not_causal_gets_graphs_for_exact_lengths(device):
    eager, replayed = pair(device)
    for model in (eager, replayed):
        for block in blocks(model):
            block.self_attn.is_causal = False
    for length in (20, 31, 20):
        assert_same_step(eager, replayed, padded_batch(device, (length, length)))
    assert_replayed(training_of(replayed), replayed=6, captured=6)


def test_a_block_that_reads_the_length_gets_graphs_for_exact_lengths(device):
    models = pair(device)
    for model in models:
        blocks(model)[1].mlp.act_fn.forward = lambda x: x * x.shape[1] / 20
    for length in (20, 31):
        assert_same_step(*models, padded_batch(device, (length, 9)))
    assert_replayed(training_of(model), replayed=4, captured=4)


def test_left_padding_in_16_bits_keeps_its_bucket(device):
    _, model = pair(device, dtype=torch.bfloat16)
    for length in (20, 31, 60):
        logits, found = step(model, padded_batch(device, (length, 9), left=True))
        assert logits.isfinite().all() and found.isfinite().all()
    assert_replayed(training_of(model), replayed=6, captured=4)


def test_other_trainable_parameters_and_unused_adapters(device):
    models = pair(device, lora=dict(target_modules=["q_proj"]))
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("idle", copy.deepcopy(model.peft_config["default"]))
        model.disable_input_require_grads()
        for name, parameter in model.named_parameters():
            if "idle" in name or "layernorm" in name:
                parameter.requires_grad_()
    assert_same_step(*models, padded_batch(device, (20, 9)))
    assert all(p.grad is None for name, p in model.named_parameters() if "idle" in name)
    assert_replayed(training_of(model), replayed=2)


def test_parameter_hooks_fire_once_and_saved_tensors_may_be_offloaded(device):
    eager, replayed = pair(device)
    seen = []
    blocks(replayed)[0].mlp.up_proj.lora_A["default"].weight.register_hook(seen.append)
    with torch.autograd.graph.save_on_cpu():
        assert_same_step(eager, replayed, padded_batch(device, (20, 9)))
    assert len(seen) == 1
    assert_replayed(training_of(replayed), replayed=2)


def test_reentrant_checkpointing(device):
    eager, replayed = pair(device)
    for model in (eager, replayed):
        model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_same_step(eager, replayed, padded_batch(device, (20, 9)))
    assert_replayed(training_of(replayed), replayed=2)


def test_hidden_states_are_not_overwritten_by_later_blocks(device):
    kept = []
    for model in pair(device):
        seen = []
        norm = model.base_model.model.model.norm
        norm.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0]))
        for seed in range(2):
            step(model, padded_batch(device, (56, 20), seed=seed))
        kept.append(torch.stack(seen))
    assert relative_error(*kept) <= ROUNDING
    assert_replayed(training_of(model), replayed=4)
