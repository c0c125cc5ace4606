"""peft's features and whole training jobs, against stock peft on the decoded weights."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl
from tokenizers import Tokenizer, models
from torch.utils._python_dispatch import TorchDispatchMode

import safeq
from tests.builders import VOCABULARY, relative_error, token_batch
from tests.experts.models import (
    EXPERTS,
    STACKS,
    assert_same_step,
    decoded,
    first_experts,
    gradients,
    load,
    logits,
    with_adapter,
)


@pytest.fixture
def pair(dense, folder):
    """The 4-bit model and its oracle, without adapters."""
    model = load(folder)
    return model, decoded(dense, model)


TARGETS = {
    "one stack": dict(target_parameters=["experts.down_proj"]),
    "all-linear": dict(target_modules="all-linear", target_parameters=None),
    "names": dict(target_modules=["gate_proj", "up_proj", "down_proj"], target_parameters=None),
    "router": dict(target_parameters=[*STACKS, "mlp.gate.weight"]),
    "patterns": dict(
        rank_pattern={"down_proj": 7}, alpha_pattern={"down_proj": 3}, use_rslora=True
    ),
}


@pytest.mark.parametrize("name", TARGETS)
def test_each_way_to_target_experts(name, pair):
    model, oracle = (with_adapter(base, **TARGETS[name]) for base in pair)
    assert any(isinstance(module, safeq.experts.ParamWrapper) for module in model.modules())
    assert_same_step(model, oracle)


def test_an_adapter_on_the_experts_biases_stays_with_peft(checkpoints):
    dense, folder = checkpoints("gpt_oss")
    model = load(folder)
    bases, targets = (model, decoded(dense, model)), [*STACKS, "experts.gate_up_proj_bias"]
    assert_same_step(*(with_adapter(base, target_parameters=targets) for base in bases))


def test_adapters_are_switched_combined_and_disabled(pair):
    bare = logits(pair[0])
    both = [with_adapter(with_adapter(base), "other", seed=2, r=3) for base in pair]
    for active in (["other"], ["default", "other"]):
        for model in both:
            model.base_model.set_adapter(active)
        assert_same_step(*both)
    with both[0].disable_adapter():
        assert torch.equal(logits(both[0]), bare)
    with pytest.raises(ValueError, match="mixed"):
        both[0].eval()(token_batch()["input_ids"], adapter_names=["default", "other"])
    assert torch.equal(logits(both[0].unload()), bare)


def test_a_step_builds_no_dense_stack(pair):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                sizes.add(result.numel())
            return result

    for model, dense in zip(map(with_adapter, pair), (False, True), strict=True):
        sizes = set()
        with Shapes():
            gradients(model)
        assert (EXPERTS * 192 * 64 in sizes) == dense


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant, pair):
    model, oracle = (with_adapter(base).train() for base in pair)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_same_step(model, oracle)


def test_the_routers_auxiliary_loss_trains_the_router(pair):
    model, oracle = (with_adapter(b, target_parameters=[*STACKS, "gate.weight"]) for b in pair)
    for each in (model, oracle):
        each.get_base_model().router_aux_loss_coef = 1.0
    router = "base_model.model.model.layers.0.mlp.gate.lora_B.default.weight"
    without = gradients(model)[router]
    assert relative_error(gradients(model, output_router_logits=True)[router], without) > 0.1
    assert_same_step(model, oracle, output_router_logits=True)


@pytest.mark.parametrize("kind", ["nf4_nested", "nf4_bf16store"])
def test_prepare_model_for_kbit_training_leaves_the_stacks_packed(kind, folder):
    model = load(folder, kind, dtype=torch.bfloat16)
    size = first_experts(model).gate_up_proj.nbytes
    model = with_adapter(peft.prepare_model_for_kbit_training(model)).train()
    assert first_experts(model).gate_up_proj.nbytes == size == EXPERTS * 192 * 64 // 2
    assert all(gradient.any() for gradient in gradients(model).values())


def test_bfloat16_is_as_close_as_stock(dense, folder):
    model = safeq.load(folder, device_map="cpu")
    exact = decoded(copy.deepcopy(dense).bfloat16(), model).float()
    stock = copy.deepcopy(exact).bfloat16()
    x, weights = torch.randn(9, 64).bfloat16(), torch.rand(9, 2).bfloat16()
    index = torch.randint(EXPERTS, (9, 2))
    ours, theirs, exact = (
        with_adapter(base).base_model.model.model.layers[0].mlp.experts
        for base in (model, stock, exact)
    )
    expected, y = exact(x.float(), index, weights.float()), ours(x, index, weights)
    assert y.dtype == torch.bfloat16
    assert relative_error(y, expected) <= 1.5 * relative_error(theirs(x, index, weights), expected)


def test_generation_follows_the_oracle(pair):
    prompt = token_batch()["input_ids"]
    ours, theirs = (with_adapter(base).generate(prompt, max_new_tokens=6) for base in pair)
    assert torch.equal(ours, theirs)


def test_a_layer_compiles_whole(pair):
    layer = with_adapter(pair[0]).base_model.model.model.layers[0].mlp.experts
    inputs = torch.randn(5, 64), torch.randint(EXPERTS, (5, 2)), torch.rand(5, 2)
    compiled = torch.compile(lambda *args: layer(*args), backend="aot_eager", fullgraph=True)
    assert relative_error(compiled(*inputs), layer(*inputs)) < 1e-6


def arguments(kind, folder, **more):
    quiet = dict(report_to="none", disable_tqdm=True, use_cpu=True, bf16=False)
    steps = dict(max_steps=3, save_steps=2, per_device_train_batch_size=2)
    return kind(folder, optim="sgd", learning_rate=0.5, **quiet | steps | more)


def rows():
    batch = token_batch(shape=(6, 12))
    return datasets.Dataset.from_dict({key: value.tolist() for key, value in batch.items()})


def test_trainer_follows_the_oracle_and_resumes(pair, folder, tmp_path):
    def train(base, name, **options):
        model, args = with_adapter(base), arguments(transformers.TrainingArguments, tmp_path / name)
        transformers.Trainer(model, args, train_dataset=rows()).train(**options)
        return logits(model)

    start = logits(with_adapter(load(folder)))
    ours, theirs = train(pair[0], "ours"), train(pair[1], "theirs")
    assert relative_error(ours, start) > 1e-2
    assert relative_error(ours, theirs) < 1e-4
    halfway = str(tmp_path / "ours" / "checkpoint-2")
    assert torch.equal(train(load(folder), "again", resume_from_checkpoint=halfway), ours)


def test_trl_follows_the_oracle(pair, tmp_path):
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, "1"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )
    results = []
    for base in pair:
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            base,
            arguments(trl.SFTConfig, tmp_path, save_strategy="no"),
            train_dataset=rows(),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=4, target_modules="all-linear"),
        )
        trainer.train()
        factors = [p for name, p in trainer.model.named_parameters() if "experts.lora_B" in name]
        results.append(torch.cat(factors))
    assert relative_error(*results) < 1e-3
