"""Patched and stock models, trained side by side."""

import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import safeq
from safeq.nn.hooks import detached
from tests.builders import VOCABULARY, relative_error, tiny_llama, token_batch, with_lora
from tests.layers.paths import operations

TARGETS = dict(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "down_proj"])


def loss_curve(model, device, steps=30):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    losses = []
    for step in range(steps):
        loss = model(**token_batch(device, shape=(2, 24), seed=step % 2)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize(
    ("kind", "reentrant"), [("nf4", None), ("nf4_nested", False), ("fp4", True), ("int8", None)]
)
def test_thirty_steps_follow_the_stock_loss_curve(device, kind, reentrant):
    def build():
        model = tiny_llama(kind, device)
        if reentrant is not None:
            model.enable_input_require_grads()
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        # Through a frozen head of small random weights, the loss could barely fall.
        targets = TARGETS | dict(target_modules=[*TARGETS["target_modules"], "lm_head"])
        return with_lora(model, trained=False, **targets).train()

    stock, model = loss_curve(build(), device), build()
    safeq.patch(model)
    with operations() as seen:
        losses = loss_curve(model, device)
    assert seen.count("fused") >= 30 * 6
    assert losses[-1] < 0.7 * losses[1]
    torch.testing.assert_close(losses, stock, rtol=torch.finfo(torch.bfloat16).eps, atol=0)


def tokenizer():
    words = {"<pad>": 0, "<s>": 1, "</s>": 2} | {f"w{i}": i for i in range(3, VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def sentences(seed):
    rows = token_batch(shape=(8, 10), seed=seed)["input_ids"].tolist()
    return ["".join(f" w{token}" for token in row[: 5 + i % 5]) for i, row in enumerate(rows)]


def make_trainer(name, kind, device, folder, *, prepare, patch):
    """Trainer gets a peft model; TRL gets a quantized one, and calls `get_peft_model` itself."""
    # TRL defaults to bfloat16, which a T4 lacks.
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    model = tiny_llama(kind, device, dtype=torch.bfloat16 if has_bf16 else torch.float32)
    if prepare:
        model = peft.prepare_model_for_kbit_training(model)
    if patch:
        safeq.patch(model)
    options = dict(
        output_dir=str(folder),
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=3e-3,
        per_device_train_batch_size=2,
        use_cpu=device.type == "cpu",
        disable_tqdm=True,
        **({} if has_bf16 else {"bf16": False}),
    )
    torch.manual_seed(0)
    if name == "Trainer":
        rows = token_batch(shape=(8, 10))["input_ids"]
        data = [dict(input_ids=row, labels=row) for row in rows]
        model = with_lora(model, trained=False, **TARGETS)
        arguments = transformers.TrainingArguments(**options)
        return transformers.Trainer(model, arguments, train_dataset=data)
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    columns = dict(prompt=sentences(0), chosen=sentences(1), rejected=sentences(2))
    data = datasets.Dataset.from_dict(columns if name == "DPO" else dict(text=sentences(0)))
    return getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")(**options),
        train_dataset=data,
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(**TARGETS),
    )


def learned(trainer):
    return torch.cat([p.flatten() for n, p in trainer.model.named_parameters() if "lora_B" in n])


def losses(trainer):
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


@pytest.mark.parametrize("name", ["Trainer", "SFT", "DPO"])
@pytest.mark.parametrize(
    ("kind", "prepare"), [("nf4_nested", False), ("fp4", True), ("int8", True)]
)
def test_trainers_match_stock_and_resume(device, tmp_path, name, kind, prepare):
    def train(folder, patch, checkpoint=None):
        trainer = make_trainer(name, kind, device, tmp_path / folder, prepare=prepare, patch=patch)
        # Resuming must be exact, and the backward of a GPU's fused attention does not repeat.
        with operations() as seen, sdpa_kernel(SDPBackend.MATH):
            trainer.train(resume_from_checkpoint=checkpoint)
        assert ("fused" in seen) == patch
        return trainer

    stock, patched = train("stock", False), train("patched", True)
    # DPO's loss is a difference of log-probabilities, each rounded to bf16 along the way.
    assert relative_error(losses(patched), losses(stock)) < (0.05 if name == "DPO" else 2**-7)
    if name == "DPO":
        assert losses(patched)[0] == pytest.approx(0.6931, abs=1e-4)  # policy == reference
    resumed = train("resumed", True, str(tmp_path / "patched" / "checkpoint-2"))
    # TRL trains bf16 adapters, which peft resumes in float32.
    assert relative_error(learned(resumed), learned(patched)) <= (0 if name == "Trainer" else 0.05)


@pytest.mark.parametrize("liger_first", [False, True])
def test_liger_composes_in_either_order(device, liger_first):
    liger = pytest.importorskip("liger_kernel.transformers")
    modeling = transformers.models.llama.modeling_llama
    model = with_lora(tiny_llama("nf4", device, dtype=torch.float32), **TARGETS).train()

    def step():
        loss = model(**token_batch(device)).loss
        return loss, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    stock = step()
    # Triton's interpreter runs only Liger's RoPE and fused loss.
    options = dict.fromkeys(["rms_norm", "swiglu"], device.type == "cuda")
    steps = [
        lambda: safeq.patch(model),
        lambda: liger.apply_liger_kernel_to_llama(model=model.get_base_model(), **options),
    ]
    before = dict(vars(modeling))
    try:
        for apply in reversed(steps) if liger_first else steps:
            apply()
        with operations() as seen:
            ours = step()
    finally:
        vars(modeling).update(before)  # Liger also replaces the module's classes and functions
    assert "liger" in detached(model.get_base_model().forward).__module__
    assert (seen.count("fused"), seen.count("base")) == (6, 8)
    torch.testing.assert_close(ours, stock)


@pytest.mark.slow
def test_the_accelerate_example_trains_an_adapter(tmp_path):
    safeq.merge(tiny_llama()).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("\n".join(sentences(0)))
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    paths = [tmp_path / "text", tmp_path / "adapter", "--model", tmp_path / "model"]
    command = [*launch, "examples/accelerate_qlora.py", *paths, "--steps", "2"]
    root = Path(__file__).parents[2]
    search = os.pathsep.join([str(root), os.environ.get("PYTHONPATH", "")])
    output = subprocess.check_output(command, cwd=root, env=os.environ | {"PYTHONPATH": search})
    assert b"14 layers: safeq runs the weight with its adapter fused" in output
    weights = peft.load_peft_weights(str(tmp_path / "adapter"))
    assert len(weights) == 28 and all(tensor.any() for tensor in weights.values())
