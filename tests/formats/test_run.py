"""What `from_pretrained` does with a published checkpoint under `safeq run`, and training on it."""

import functools
import types

import datasets
import pytest
import torch
import transformers

from safeq.cli.run import hooks
from safeq.cli.run.startup.sitecustomize import HOOKS
from tests.builders import quantization_config, relative_error, token_batch
from tests.experts.models import logits
from tests.formats.published import stock
from tests.formats.test_training import adapted, kinds


@pytest.fixture
def under_run(monkeypatch):
    owner = transformers.PreTrainedModel
    monkeypatch.setattr(owner, "from_pretrained", vars(owner)["from_pretrained"])
    hooks.load_transformers_models(transformers.modeling_utils)
    return functools.partial(transformers.AutoModelForCausalLM.from_pretrained, device_map="cpu")


@pytest.mark.parametrize("case", ["mxfp4", "int4"])
def test_a_published_model_loads_as_by_load(case, published, under_run):
    model = under_run(published(case).folder)
    assert {*kinds(model).values()} == {case}
    assert torch.equal(logits(model), logits(published(case).load()))


def test_an_adapters_folder_loads_its_published_base(published, under_run, tmp_path):
    model = adapted(published("mxfp4").load(), target_parameters=None)
    model.save_pretrained(tmp_path / "adapter")
    loaded = under_run(tmp_path / "adapter")
    assert {*kinds(loaded).values()} == {"mxfp4"} and torch.equal(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again" / "adapter_model.safetensors").exists()


def test_a_program_that_asks_for_dense_weights_gets_them(published, under_run):
    config = transformers.Mxfp4Config(dequantize=True)
    assert not kinds(under_run(published("mxfp4").folder, quantization_config=config))


@pytest.mark.parametrize("case", ["mxfp4", "int4"])
def test_trl_keeps_a_model_that_it_loads_by_name_as_published(case, published, under_run):
    utils = pytest.importorskip("trl.trainer.utils")
    hooked = types.SimpleNamespace(create_model_from_path=utils.create_model_from_path)
    getattr(hooks, HOOKS[utils.__name__])(hooked)
    load = functools.partial(hooked.create_model_from_path, str(published(case).folder))
    assert {*kinds(load()).values()} == {case}
    if case == "mxfp4":
        assert not kinds(load(quantization_config=transformers.Mxfp4Config(dequantize=True)))


def test_fp8_is_quantized_only_on_request(published, under_run):
    folder = published("fp8").folder
    assert not kinds(under_run(folder))
    model = under_run(folder, quantization_config=quantization_config("nf4"))
    assert {*kinds(model).values()} == {"nf4"}


@pytest.mark.parametrize("case", ["mxfp4", "int4"])
def test_trainer_takes_the_steps_of_the_dequantized_model(case, published, tmp_path):
    data = datasets.Dataset.from_dict(token_batch(shape=(4, 12)))
    settings = dict(max_steps=2, per_device_train_batch_size=2, learning_rate=0.1, optim="sgd")
    settings |= dict(use_cpu=True, gradient_checkpointing=True, disable_tqdm=True, save_steps=2)
    models = adapted(published(case).load()), adapted(stock(published(case).dense))
    before = logits(models[0])
    for model in models:
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], **settings)
        transformers.Trainer(model, arguments, train_dataset=data).train()
    ours, theirs = (logits(model.eval()) for model in models)
    assert relative_error(ours - before, theirs - before) < 1e-2
