import os
import re
import shutil

import pytest
import tokenizers
import transformers

from safeq import backends
from safeq.backends import cpu
from safeq.cli import demo, main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny random Llama with a tokenizer of single characters, and no padding token."""
    path = tmp_path_factory.mktemp("llama")
    vocabulary = {"</s>": 0, "\n": 1} | {chr(code): code - 30 for code in range(32, 127)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="</s>")
    tokenizer.save_pretrained(path)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=0,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


@pytest.mark.parametrize("quant", ["nf4", "fp4", "int8"])
def test_the_demo_learns_and_agrees_with_stock(folder, quant, device, capsys):
    assert main(["demo", "--model", str(folder), "--quant", quant, "--steps", "12"]) == 0
    out, err = capsys.readouterr()
    first, last = re.search(r"Loss +(\S+) at the first step, (\S+) at", out).groups()
    assert float(last) < float(first) - 0.05
    # Stock rounds int8 activations, and on a GPU both sides compute in 16 bits.
    limit = 1e-5 if device.type == "cpu" and quant != "int8" else 0.03
    assert float(re.search(r"Distance +(\S+)", out)[1]) < limit
    assert re.search(rf"7 layers: .*\n.*\n  Weight: .*{quant}", out, re.IGNORECASE)
    for name in ("Step", "Token"):
        assert re.search(rf"{name} time +[\d.]+ ms with safeq, [\d.]+ ms with stock", out)
    assert re.search(r"Kernels +.*matmul.* on \w", out)
    if device.type == "cpu" and not backends.availability(device)["cpu"]:
        assert re.search(rf"matmul[\w, ]* on cpu \({cpu.instruction_set()}\)", out)
    assert "12/12" in err
    assert re.search(r"Step memory [\d.]+ GiB with safeq, [\d.]+ GiB with stock", out)
    tuned, by_stock, by_safeq = map(float, re.findall(r"loss .*is (\d+\.\d+)", out))
    assert by_safeq < float(first) - 0.05 and abs(by_safeq - tuned) <= abs(by_stock - tuned) + 0.01


def test_the_two_sides_take_turns():
    calls = []
    jobs = [lambda batch, side=side: calls.append((side, batch)) for side in ("safeq", "stock")]
    assert len(demo._time_in_turns("Timing", jobs, [1, 2])) == 2
    assert calls == [("safeq", 1), ("stock", 1), ("safeq", 2), ("stock", 2)]


def test_a_folder_without_a_model_is_refused(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert f"cannot load {tmp_path} as a causal language model" in capsys.readouterr().err


def test_a_model_without_a_tokenizer_is_refused(folder, tmp_path, capsys):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(folder / name, tmp_path)
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert "tokenizer" in capsys.readouterr().err


def test_a_truncated_model_is_refused(folder, tmp_path, capsys):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.safetensors", 5000)
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert "cannot load" in capsys.readouterr().err


@pytest.mark.parametrize("steps", ["0", "-3", "many"])
def test_bad_steps_are_refused(steps, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--steps", steps])
    assert "not a whole number above 0" in capsys.readouterr().err
