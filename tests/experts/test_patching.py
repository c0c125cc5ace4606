"""`patch`, `unpatch` and Liger on models with experts."""

import copy
import importlib

import pytest
import torch
import transformers

import safeq
from tests.builders import quantization_config, relative_error, token_batch
from tests.experts.models import (
    assert_same_step,
    decoded,
    first_experts,
    load,
    logits,
    parametrized,
    rounded,
    with_adapter,
)

STACK = "model.layers.1.mlp.experts.down_proj"
FULL_NAMES = [
    f"model.layers.{i}.mlp.experts.{name}" for i in (0, 1) for name in ("gate_up_proj", "down_proj")
]


@pytest.mark.parametrize("options", [dict(quant_type="nf4"), dict(quant_type="fp4", blocksize=128)])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_patch_adopts_what_replace_parameter_4bit_made(kind, options, checkpoints, tmp_path):
    stock = parametrized(checkpoints(kind)[0], **options)
    model = copy.deepcopy(stock)
    report = safeq.patch(model)
    assert [name for name, _ in safeq.experts.stacks(model)] == FULL_NAMES
    assert {name for names in report.routes.values() for name in names} == {*FULL_NAMES}
    assert relative_error(logits(model), logits(stock)) < 1e-5
    ours, theirs = model.state_dict(), stock.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)

    model.save_pretrained(tmp_path)
    again = safeq.load(tmp_path, device_map="cpu", dtype=torch.float32)
    assert torch.equal(logits(again), logits(model))


def test_patch_adopts_experts_that_peft_has_wrapped_and_run(dense):
    targets = dict(target_modules=[], target_parameters=FULL_NAMES)
    model = with_adapter(parametrized(dense, quant_type="nf4"), **targets)
    logits(model)  # peft leaves its adapter behind as a parametrization
    safeq.patch(model)
    oracle = copy.deepcopy(dense)
    for name, stack in safeq.experts.stacks(model):
        name = name.removeprefix("base_model.model.").replace(".base_layer", "")
        oracle.get_parameter(name).data = rounded(oracle.get_parameter(name))
        (wrapper,) = (m for m in model.modules() if hasattr(m, "stack") and m.stack() is stack)
        oracle.get_parameter(name).data += wrapper.get_delta_weight("default").detach()
    assert relative_error(logits(model), logits(oracle)) < 1e-5


def test_adopted_experts_take_the_adapters_of_dense_ones(dense):
    model = parametrized(dense, quant_type="nf4")
    safeq.patch(model)
    oracle = with_adapter(decoded(dense, model))
    assert_same_step(with_adapter(model), oracle)


def test_damaged_experts_are_not_adopted(dense):
    model = parametrized(dense)
    state = model.model.layers[1].mlp.experts.parametrizations.down_proj[0].quant_state
    state.absmax = state.absmax[1:]
    with pytest.raises(safeq.QuantStateError, match=STACK):
        safeq.patch(model)
    assert not list(safeq.experts.stacks(model))
    assert STACK in {finding.where for finding in safeq.check(model).findings}


def test_patch_quantizes_nothing_and_names_load(folder):
    config = quantization_config("nf4", torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    with pytest.warns(UserWarning, match="safeq.load"):
        safeq.patch(model)
    assert model.get_parameter(STACK).dtype == torch.float32


def test_check_accuses_nothing_and_changes_nothing(folder):
    model = with_adapter(load(folder)).train()
    before = logits(model)
    assert not safeq.check(model, token_batch()).findings
    assert torch.equal(logits(model), before)


def test_unpatch_leaves_bitsandbytes_own_form_and_refuses_adapters(folder, tmp_path):
    model = load(folder)
    expected, adapted = logits(model), with_adapter(model)
    with pytest.raises(RuntimeError, match=r"Cannot unpatch .*experts"):
        safeq.unpatch(adapted)
    model = adapted.unload()
    safeq.unpatch(model)
    assert not any(type(module).__module__.startswith("safeq") for module in model.modules())
    assert model.model.layers[1].mlp.experts.down_proj.shape == (12, 64, 96)
    assert relative_error(logits(model.train()), expected) < 1e-5
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(safeq.load(tmp_path, device_map="cpu")), expected)
    safeq.patch(model)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("when", ["before loading", "before peft", "after peft"])
def test_liger_composes_at_any_point(when, dense, folder):
    liger = pytest.importorskip("liger_kernel.transformers")
    modeling = importlib.import_module(type(dense).__module__)
    oracle = with_adapter(decoded(dense, load(folder)))
    others = dict(rope=False, rms_norm=False, fused_linear_cross_entropy=False)

    def apply(point, model=None):
        if when == point:
            liger.apply_liger_kernel_to_qwen3_moe(model=model, swiglu=True, **others)

    before = dict(vars(modeling))
    try:
        apply("before loading")
        model = load(folder)
        apply("before peft", model)
        model = with_adapter(model)
        apply("after peft", model.get_base_model())
    finally:
        vars(modeling).update(before)
    touched = [m for m in model.modules() if m._get_name() == "LigerExperts"]
    assert len(touched) == 2
    assert first_experts(model).down_proj.dtype == torch.uint8
    assert_same_step(model, oracle)
