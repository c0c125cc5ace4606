import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import safeq
from safeq import backends
from safeq.backends.dispatch import TITLES
from safeq.cli import main
from tests import builders


@pytest.fixture
def sound(tmp_path, device):
    builders.tiny_llama("nf4_nested", device).save_pretrained(tmp_path / "sound")
    return tmp_path / "sound"


@pytest.fixture
def damaged(sound):
    tensors = load_file(sound / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight.absmax"]
    save_file(tensors, sound / "damaged", {"format": "pt"})
    (sound / "damaged").replace(sound / "model.safetensors")
    return sound


def test_help_and_version_need_no_torch():
    blocked = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('safeq')"
    command = [sys.executable, "-c", blocked, "--version"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stdout) == (0, f"safeq {safeq.__version__}\n")


def test_info_gives_each_backend_or_its_reason(device, capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert f"safeq {safeq.__version__}" in out and "bitsandbytes" in out
    reasons = backends.availability(torch.empty(0, device=device).device)
    for backend, reason in reasons.items():
        assert f"{backend} {f'no: {reason}' if reason else 'yes'}" in " ".join(out.split())
    best = next(backend for backend, reason in reasons.items() if reason is None)
    for name in "4-bit", "int8":
        (line,) = (line for line in out.splitlines() if line.startswith(f"    {name} "))
        assert TITLES[best] in line.partition(" (")[0]


def test_info_says_why_a_forced_backend_cannot_run(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with safeq.use_backend("cuda"):
        assert main(["info"]) == 2
    assert "forced, but cannot run on cpu" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["info", "demo"])
def test_an_unknown_backend_is_refused(command, capsys, monkeypatch):
    monkeypatch.setenv("SAFEQ_BACKEND", "gpu")
    assert main([command]) == 2
    assert "SAFEQ_BACKEND is 'gpu'" in capsys.readouterr().err


def test_check_passes_a_sound_checkpoint(sound, capsys):
    assert main(["check", str(sound)]) == 0
    assert "no problems found" in capsys.readouterr().out


def test_check_names_the_damaged_layer_in_json(damaged, capsys):
    assert main(["check", str(damaged), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"]
    assert [finding["where"] for finding in report["findings"]] == ["model.layers.1.mlp.up_proj"]


def test_check_refuses_a_truncated_file(sound, capsys):
    file = sound / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert main(["check", str(sound)]) == 2
    out, err = capsys.readouterr()
    assert "model.safetensors" in err and not out


def test_convert_writes_a_copy_once(sound, tmp_path, capsys):
    copy = tmp_path / "copy"
    assert main(["convert", str(sound), str(copy)]) == 0
    assert main(["check", str(copy)]) == 0
    capsys.readouterr()
    assert main(["convert", str(sound), str(copy)]) == 2
    assert "exists" in capsys.readouterr().err


def test_convert_writes_nothing_for_damage_beyond_repair(damaged, tmp_path, capsys):
    assert main(["convert", str(damaged), str(tmp_path / "copy")]) == 1
    assert "model.layers.1.mlp.up_proj" in capsys.readouterr().err
    assert not (tmp_path / "copy").exists()
