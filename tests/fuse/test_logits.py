"""`outputs.logits` works for whoever reads it, and costs nothing until then."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
import transformers
from accelerate.utils import convert_to_fp32, send_to_device

import safeq
from tests.builders import relative_error
from tests.fuse.heads import (
    HEADS,
    assert_same,
    batch_for,
    counts_of,
    gradients,
    pair,
    small_chunks,  # noqa: F401
    trained,
)


@pytest.mark.parametrize("head", HEADS)
def test_a_second_loss_on_the_logits(device, head):
    def job(each):
        outputs = each(**batch_for(device))
        (outputs.loss + outputs.logits[:, 1:].logsumexp(-1).square().mean()).backward()
        return [outputs.logits * 1, *gradients(each)]

    assert_same(job, *pair(device, head), read=1)


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class Doubled(torch.autograd.Function):
    """As a fused loss does, it takes the tensor past `__torch_function__`."""

    @staticmethod
    def forward(ctx, x):
        assert x.data_ptr() and x.is_contiguous()
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


def edited_through_a_view(logits):
    rows = logits.view(-1, logits.shape[-1])
    copied = logits.clone()
    logits[:, :, 3] = 0
    rows.div_(2)
    return logits + copied


READS = {
    "argmax": lambda logits: logits.argmax(-1),
    "a list": lambda logits: torch.tensor(logits.tolist()),
    "numpy": lambda logits: torch.from_numpy(np.asarray(logits.detach().cpu())),
    "data": lambda logits: torch.from_numpy(logits.data.cpu().numpy()),
    "a pickle": lambda logits: pickle.loads(pickle.dumps(logits)).detach(),
    "a file": lambda logits: saved_and_loaded(logits).detach(),
    "a deep copy": lambda logits: copy.deepcopy(logits.data),
    "text": lambda logits: torch.tensor(f"{logits[0, 0, 0]:.4f}" in f"{logits}"),
    "cat": lambda logits: torch.cat([logits, logits.double()]),
    "a function": Doubled.apply,
    "in place": edited_through_a_view,
    "a new shape": lambda logits: logits.unsqueeze_(0).transpose_(1, 3) * 1,
    "compiled": torch.compile(lambda logits: logits.softmax(-1), backend="eager"),
}


@pytest.mark.parametrize("read", READS)
def test_every_kind_of_read(device, read):
    def job(each):
        outputs = each(**batch_for(device))
        value = READS[read](outputs.logits)
        (outputs.loss + value.double().square().mean().to(device)).backward()
        return [value, *gradients(each)]

    assert_same(job, *pair(device), read=1)


@pytest.mark.parametrize("how", ["retain_grad", "a hook", "grad", "inputs"])
def test_the_gradient_of_the_logits_themselves(device, how):
    def job(each):
        outputs, seen = each(**batch_for(device)), []
        if how == "grad":
            return torch.autograd.grad(outputs.loss, outputs.logits)
        if how == "a hook":
            outputs.logits.register_hook(seen.append)
        elif how == "retain_grad":
            outputs.logits.retain_grad()
        outputs.loss.backward(inputs=[outputs.logits, *trained(each)] if how == "inputs" else None)
        return [*(seen or [outputs.logits.grad]), *gradients(each)]

    assert_same(job, *pair(device, "scaled"))


def test_a_hook_in_every_step_ends_the_chunks(device):
    def job(each):
        seen = []
        for _ in range(3):
            outputs = each(**batch_for(device))
            outputs.logits.register_hook(seen.append)
            outputs.loss.backward()
        return [*seen, *gradients(each)]

    assert_same(job, *pair(device), losses=2)


def test_what_accelerate_does_is_no_read(device):
    models, results = pair(device, "capped"), []
    for each in models:
        with torch.autocast(device.type, torch.float16):
            outputs = each(**batch_for(device))
        assert outputs.logits.dtype == torch.float16
        outputs = send_to_device(convert_to_fp32(outputs), device)
        outputs.loss.backward()
        results.append(outputs.logits)
    assert (counts_of(models[1]).losses, counts_of(models[1]).read_later) == (1, 0)
    assert results[1].dtype == torch.float32
    assert relative_error(*results) <= 2 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("head", ["tied", "biased", "saved", "adapted"])
def test_a_read_after_the_optimizers_step_gives_the_forward_passs_logits(device, head):
    def job(each):
        outputs = each(**batch_for(device))
        outputs.loss.backward()
        for parameter in trained(each):
            parameter.data.add_(1)
        return [outputs.logits * 1]

    assert_same(job, *pair(device, head), read=1)


def test_a_read_keeps_the_adapter_and_the_dropout_of_its_pass(device):
    def job(each):
        each.get_output_embeddings().lora_dropout["default"] = torch.nn.Dropout(0.5)
        outputs = each(**batch_for(device))
        with torch.no_grad(), each.disable_adapter():
            reference = each(**batch_for(device))
        each.eval().to("cpu", torch.float16)
        return [outputs.loss, outputs.logits * 1, reference.logits * 1]

    assert_same(job, *pair(device, "adapted"), losses=2, read=2)


def test_a_read_after_an_edit_of_a_frozen_head_raises(device):
    model = pair(device)[1]
    early, late = model(**batch_for(device)).logits, model(**batch_for(device)).logits
    total = early.sum()
    model.get_output_embeddings().weight.mul_(2)
    assert early.sum() == total
    with pytest.raises(RuntimeError, match="changed in place since the forward pass"):
        late.sum()


def test_del_frees_them_at_once_and_they_outlive_the_model(device):
    stock, model = pair(device, "capped")
    outputs = model(**batch_for(device))
    inputs, loss = weakref.ref(outputs.logits.contents.products[0].inputs), outputs.loss
    gc.disable()
    try:
        loss.backward()
        del outputs
        assert inputs() is None
    finally:
        gc.enable()
    logits = model(**batch_for(device)).logits
    safeq.unpatch(model)
    del model
    torch.testing.assert_close(logits * 1, stock(**batch_for(device)).logits)


def test_trainer_trains_and_evaluates(device, tmp_path):
    def job(each):
        batch = batch_for("cpu")
        data = [{name: tensor[row] for name, tensor in batch.items()} for row in (0, 1, 1, 0)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=2,
            learning_rate=0.1,
            optim="sgd",
            label_names=["labels"],
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=device.type == "cpu",
        )
        trainer = transformers.Trainer(each, arguments, train_dataset=data)
        trainer.train()
        loss = trainer.evaluate(data)["eval_loss"]
        assert each is stock or not counts_of(each).read_later
        predictions = torch.from_numpy(trainer.predict(data).predictions)
        return [torch.tensor(loss), predictions, *trained(each)]

    stock, model = pair(device, "saved")
    assert_same(job, stock, model, losses=8, read=2)
