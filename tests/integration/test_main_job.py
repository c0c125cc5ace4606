"""The whole job once, with safeq's own dependencies alone. `.ci/versions` runs it on others."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import safeq
from safeq import backends
from safeq.cli import main
from tests.builders import quantization_config, relative_error, token_batch
from tests.experts.models import STACKS, decoded, dense_model, load, logits, with_adapter
from tests.experts.test_files import PEFT_LOADS_ON_MIXTURES
from tests.running.processes import SAFEQ_RUN, finish


def fine_tune(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for seed in range(2):
        model.train()(**token_batch(seed=seed), use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def generate(model):
    return model.generate(input_ids=token_batch()["input_ids"], max_new_tokens=4, do_sample=False)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_from_the_checkpoint_to_the_merged_model(kind, tmp_path, capsys):
    dense = dense_model(kind, intermediate_size=128)
    dense.save_pretrained(tmp_path / "dense")
    lora = dict(target_modules=["q_proj", "o_proj"], target_parameters=STACKS)
    if kind == "llama":
        config, lora["target_parameters"] = quantization_config("nf4_nested", torch.float32), None
        base = AutoModelForCausalLM.from_pretrained(
            tmp_path / "dense", quantization_config=config, device_map="cpu"
        )
        assert not safeq.patch(base).findings
    else:
        load(tmp_path / "dense").save_pretrained(tmp_path / "first")
        base = load(tmp_path / "first")
        assert len(list(safeq.experts.stacks(base))) == 4
    base.save_pretrained(tmp_path / "packed")
    oracle = fine_tune(with_adapter(decoded(dense, base), **lora))
    model = with_adapter(base, **lora)
    assert safeq.check(model, token_batch()).ok

    with backends.record() as launched:
        fine_tune(model)
        assert torch.equal(generate(model), generate(oracle))
    expected = logits(oracle)
    assert launched and relative_error(logits(model), expected) < 1e-4
    assert relative_error(logits(safeq.merge(copy.deepcopy(model))), expected) < 1e-4

    model.save_pretrained(tmp_path / "adapter")
    packed, adapter, copied, merged = (
        str(tmp_path / name) for name in ("packed", "adapter", "copied", "merged")
    )
    assert main(["convert", packed, copied]) == 0
    assert main(["check", copied]) == (0 if kind == "llama" else 3)  # a warning: needs safeq.load
    code = main(["merge", copied, adapter, merged, "--dtype", "float32"])
    if kind == "qwen3_moe" and not PEFT_LOADS_ON_MIXTURES:
        assert code == 1 and "peft 0.20" in "".join(capsys.readouterr())
        return
    assert code == 0
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(merged)), expected) < 1e-4
    assert torch.equal(logits(peft.PeftModel.from_pretrained(load(copied), adapter)), logits(model))


PROGRAM = """
import peft, torch, transformers as hf
config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
base = hf.AutoModelForCausalLM.from_pretrained("moe", quantization_config=config, device_map="cpu")
model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
rows = [dict(input_ids=torch.arange(3, 9), labels=torch.arange(3, 9))] * 2
settings = hf.TrainingArguments("out", max_steps=1, use_cpu=True, report_to="none")
hf.Trainer(model, settings, train_dataset=rows).train()
"""


@pytest.mark.slow
def test_an_unchanged_trainer_under_safeq_run(tmp_path):
    dense_model().save_pretrained(tmp_path / "moe")
    (tmp_path / "train.py").write_text(PROGRAM)
    done = finish([*SAFEQ_RUN, "train.py"], tmp_path)
    assert done.returncode == 0, done.stderr
    assert (
        "2 layers: safeq runs the weight with its adapter fused" in done.stderr
        and "dense-experts" not in done.stderr
    )
