"""What a report prints, and when `patch`'s report diagnoses the model again."""

from unittest import mock

import pytest
import torch
import transformers

import safeq
from safeq.diagnosis import patch_report, saved_files
from safeq.report import Finding, Report
from tests.builders import tiny_llama, with_lora
from tests.diagnosis.setups import checkpoint, load, said


def test_what_is_wrong_comes_before_what_runs():
    findings = [
        Finding("c", "z", "It was fixed.", "Not shown.", "repaired"),
        Finding("b", "", "It may hurt.", "Look.", "warning"),
        *(Finding("a", where, "It is broken.", "Mend it.") for where in "xy"),
    ]
    routes = {"they run. Weight: NF4. Kernels: torch": ["m.0.up", "m.1.up", "m.1.down"]}
    assert str(Report(findings, routes, [lambda: ["A note."]])).split("\n\n") == [
        "safeq: 2 errors, 1 warning, 1 repair",
        "Error [a] in x, y\n  It is broken.\n  Fix: Mend it.",
        "Warning [b] in the model\n  It may hurt.\n  Fix: Look.",
        "Repaired [c] in z\n  It was fixed.",
        "3 layers: they run\n  Names: up, down\n  Weight: NF4\n  Kernels: torch",
        "A note.",
    ]


def test_the_tip_names_only_an_option_that_applies(device):
    model = with_lora(tiny_llama("nf4", device))
    assert "Tip" not in str(safeq.patch(model, dedup=False, fuse=False, graphs=False))
    assert "Tip" not in str(report := safeq.patch(model))
    model.gradient_checkpointing_enable()
    assert str(report).count("Tip") == 1 and "memory=0.9" in str(report).splitlines()[-1]
    assert "Tip" not in str(safeq.patch(model, memory=0.5))


def lora_weight(model):
    return next(p for name, p in model.named_parameters() if "lora_A" in name)


def load_keys_that_fit_nowhere(model):
    stray = {"base_model.model._orig_mod.proj.lora_A.default.weight": torch.ones(1)}
    model.load_state_dict(stray, strict=False)


CHANGES = {
    "non-finite-adapter": lambda model: lora_weight(model).data[1, 1].fill_(torch.nan),
    "frozen-adapter": lambda model: model.requires_grad_(False),
    "float16-trainable": lambda model: model.half(),
    "unsaved-parameter": lambda model: model.lm_head.weight.requires_grad_(),
    "unmatched-name": lambda model: model.peft_config["default"].target_modules.add("nowhere"),
    "zero-adapter": load_keys_that_fit_nowhere,
    "not-patched": lambda model: setattr(model.model.model.layers[0].mlp.up_proj, "forward", abs),
}


@pytest.mark.parametrize("code", CHANGES)
def test_the_model_is_diagnosed_again_only_once_it_has_changed(code, device):
    model = with_lora(tiny_llama("nf4", device))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    report, diagnose = safeq.patch(model), patch_report.find_structural_faults
    with mock.patch.object(patch_report, "find_structural_faults", wraps=diagnose) as spy, said():
        assert report.ok and not report.findings and "no problems found" in str(report)
        assert spy.call_count == 0
        CHANGES[code](model)
        assert code in [finding.code for finding in report.findings]
        assert spy.call_count == 1


def test_the_checkpoint_is_opened_once_until_it_is_rewritten(tmp_path):
    cls = transformers.AutoModelForTokenClassification
    model = load(checkpoint(tmp_path), cls, stock=True)
    with mock.patch.object(saved_files, "safe_open", wraps=saved_files.safe_open) as spy, said():
        report = safeq.patch(model := with_lora(model))
        opened = spy.call_count
        assert opened and "random-layer" in str(report)
        model.requires_grad_(False)
        assert "frozen-adapter" in str(report) and spy.call_count == opened
        checkpoint(tmp_path, cls=cls)
        assert "random-layer" not in str(safeq.check(model)) and spy.call_count > opened
