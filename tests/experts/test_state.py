"""Copies, casts, moves and loads keep a stack's bytes and scales together."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
from torch import nn

import safeq
from safeq.weights import current_weight
from tests.builders import relative_error
from tests.experts.models import (
    dense_model,
    first_experts,
    load,
    logits,
    packed_names,
    with_adapter,
)

STACK = "model.layers.0.mlp.experts.down_proj"


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_runs_alike_and_shares_nothing(duplicate, folder):
    model = with_adapter(load(folder))
    expected = logits(model)
    twin = duplicate(model)
    assert packed_names(twin) == packed_names(model)
    assert torch.equal(logits(twin), expected)
    first_experts(twin).down_proj.quant_state.state2.absmax.mul_(2)
    assert not torch.equal(logits(twin), expected)
    assert torch.equal(logits(model), expected)


@pytest.mark.slow
def test_a_pickled_model_takes_an_adapter_in_a_fresh_process(folder, tmp_path):
    torch.save(load(folder), tmp_path / "model.pt")
    code = f"""
import peft, torch
model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
layer = peft.get_peft_model(model, config).base_model.model.model.layers[0].mlp.experts
assert layer.lora_A.default.weight.shape == (12 * 2, 96)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pickle_names_only_public_classes(folder):
    data = pickle.dumps(with_adapter(load(folder)), protocol=2)
    names = {argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert {name for name in names if name.startswith(("safeq.ex", "safeq.lo", "safeq.we"))} == {
        "safeq.experts Experts",
        "safeq.experts ParamWrapper",
        "safeq.experts Stack",
        "safeq.loading Quantizer",
    }


@pytest.mark.parametrize("kind", ["nf4_nested", "nf4_bf16store"])
def test_casts_change_the_biases_and_not_the_stacks(kind, checkpoints):
    experts = first_experts(load(checkpoints("gpt_oss")[1], kind))
    before = [safeq.dequantize(current_weight(stack)) for stack in experts.stacks()]
    for dtype in (torch.float16, torch.float32, torch.bfloat16):
        experts.to("cpu", dtype)
        assert experts.down_proj_bias.dtype == dtype
        after = [safeq.dequantize(current_weight(stack)) for stack in experts.stacks()]
        assert all(map(torch.equal, before, after))


def test_a_move_takes_the_scales_along_and_a_load_brings_a_model_back(folder):
    model = load(folder)
    experts, expected = first_experts(model), logits(model)
    saved = copy.deepcopy(experts.state_dict())
    experts.to("meta")
    assert experts.down_proj.is_meta and experts.down_proj.quant_state.absmax.is_meta
    with pytest.raises(safeq.QuantStateError, match="meta"):
        logits(model)
    experts.load_state_dict(saved, assign=True)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_load_state_dict_takes_packed_and_dense_stacks(kind, packed, checkpoints, tmp_path):
    other = dense_model(kind)
    other.save_pretrained(tmp_path)
    model, expected = load(checkpoints(kind)[1]), load(tmp_path)
    assert relative_error(logits(model), logits(expected)) > 0.1
    model.load_state_dict((expected if packed else other).state_dict())
    assert torch.equal(logits(model), logits(expected))
    assert model.get_parameter(STACK).data_ptr() != expected.get_parameter(STACK).data_ptr()


def test_load_state_dict_reports_a_stack_by_its_own_key(folder):
    model = load(folder)
    tensors = {key: value for key, value in model.state_dict().items() if STACK not in key}
    result = model.load_state_dict(tensors | {f"{STACK}x": torch.ones(1)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == ([STACK], [f"{STACK}x"])


def test_load_state_dict_refuses_bytes_without_scales_and_transposed_stacks(dense, folder):
    model = load(folder)
    expected, other = logits(model), model.get_parameter(STACK.replace(".0.", ".1.")).data
    for value in (other, dense.get_parameter(STACK).data.mT):
        with pytest.raises(safeq.QuantStateError, match=STACK):
            model.load_state_dict({STACK: value}, strict=False)
    assert torch.equal(logits(model), expected)


def foreign_scales(model):
    other = model.model.layers[1].mlp.experts.down_proj
    first_experts(model).down_proj.quant_state = other.quant_state


DAMAGE = {
    "bad-scales": lambda m: first_experts(m).down_proj.quant_state.offset.fill_(torch.nan),
    "foreign-state": foreign_scales,
    "wrong-size": lambda m: setattr(
        first_experts(m), "down_proj", nn.Parameter(torch.ones(8, 1).byte(), False)
    ),
}


@pytest.mark.parametrize("code", DAMAGE)
def test_later_damage_is_named_by_the_next_call_and_by_check(code, folder):
    model = load(folder)
    logits(model)
    DAMAGE[code](model)
    with pytest.raises(safeq.QuantStateError) as error:
        logits(model)
    assert (error.value.layer, error.value.code) == (STACK, code)
    assert (STACK, code) in {(f.where, f.code) for f in safeq.check(model).findings}


def test_a_rebuilt_parameter_gets_its_state_back(folder):
    model = load(folder)
    expected, experts = logits(model), first_experts(model)
    experts.down_proj = nn.Parameter(experts.down_proj.data.clone(), requires_grad=False)
    assert torch.equal(logits(model), expected)
    assert STACK in packed_names(model)


def test_a_data_parallel_replica_runs_on_its_own_tensors(folder):
    experts = first_experts(load(folder))
    replica = experts._replicate_for_data_parallel()
    for name, parameter in experts.named_parameters():
        setattr(replica, name, parameter.data.clone())  # as torch's `replicate` does
    inputs = torch.randn(3, 64), torch.tensor([[0, 1], [2, 11], [1, 0]]), torch.rand(3, 2)
    assert torch.equal(replica(*inputs), experts(*inputs))
    assert current_weight(replica.stacks()[1]).data.data_ptr() == replica.down_proj.data_ptr()


def test_the_replay_key_follows_stacks_and_adapters(folder):
    model = with_adapter(load(folder))
    wrapper, experts = model.base_model.model.model.layers[0].mlp.experts, first_experts(model)

    def keys():
        return safeq.graphs.key.experts_key(wrapper), safeq.graphs.key.experts_key(experts)

    before = keys()
    logits(model)
    assert keys() == before
    with model.disable_adapter():
        assert keys()[0] != before[0]
    experts.load_state_dict(experts.state_dict())
    assert keys()[1] != before[1]
