"""Models on their published bytes, against stock peft on the dequantized weights."""

import copy
import io

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import safeq
from safeq.weights import layers_and_stacks
from tests.builders import quantization_config, relative_error, token_batch
from tests.experts.models import EXPERTS, STACKS, gradients, logits, rounded, with_adapter
from tests.experts.test_files import PEFT_LOADS_ON_MIXTURES
from tests.formats.published import PACKED, stock_dequantized
from tests.layers.paths import assert_as_accurate


def adapted(model, **options):
    experts = any(map(safeq.experts.is_supported, model.modules()))
    targets = dict(target_modules=["q_proj", "o_proj"], target_parameters=STACKS * experts or None)
    return with_adapter(model, **targets | options)


def kinds(model):
    layers = layers_and_stacks(model)
    return {name: safeq.QuantizedWeight.from_layer(layer).format.kind for name, layer in layers}


def assert_same_step(model, oracle):
    assert relative_error(logits(model), logits(oracle)) < 1e-5
    ours, theirs = gradients(model), gradients(oracle)
    assert ours and ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert relative_error(ours[name], gradient) < 1e-4, name


@pytest.mark.parametrize("case", PACKED)
def test_stock_reads_the_test_checkpoints_as_their_writer_meant(case, published):
    if "int4" in case:
        pytest.importorskip("compressed_tensors", minversion="0.21")
    checkpoint = published(case)
    found = stock_dequantized(checkpoint.folder).state_dict()
    for name, expected in checkpoint.oracle().state_dict().items():
        # Stock rounds the product to the dtype of the scales.
        narrow = case == "int4" and name.endswith("proj.weight")
        assert torch.equal(found[name], expected.bfloat16().float() if narrow else expected), name


@pytest.mark.parametrize(
    ("case", "count"), [("mxfp4", 4), ("int4", 14), ("int4 experts", 4), ("int4 mixtral", 12)]
)
def test_nothing_is_rounded_and_nothing_else_is_quantized(case, count, published):
    model, expected = published(case).load(), published(case).oracle().state_dict()
    assert list(kinds(model).values()) == [case.split()[0]] * count
    report = safeq.check(adapted(copy.deepcopy(model), target_parameters=None))
    assert {finding.code for finding in report.findings} <= {"dense-weights"}
    found = model.dequantize().state_dict()
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)
    assert relative_error(logits(model), logits(published(case).oracle())) < 1e-5


@pytest.mark.parametrize("case", PACKED)
def test_outputs_gradients_and_generation_are_stocks(case, published):
    model, oracle = adapted(published(case).load()), adapted(published(case).oracle())
    assert_same_step(model, oracle)
    prompt = dict(input_ids=token_batch()["input_ids"], max_new_tokens=4, do_sample=False)
    assert torch.equal(model.generate(**prompt), oracle.generate(**prompt))


@pytest.mark.parametrize("case", ["mxfp4", "int4", "int4 experts"])
def test_every_backend_is_as_accurate_as_stock(case, published, backend):
    dtype, results = torch.float16, []
    ours = published(case).load(dtype=dtype, device_map={"": backend.device})
    models = ours, published(case).oracle().to(dtype), published(case).oracle().double()
    x, upstream = torch.randn(2, 1, 6, 64).to(dtype)
    index, weights = torch.rand(6, EXPERTS).topk(2).indices, torch.rand(6, 2).to(dtype)
    for model in models:
        model = adapted(model, **{"target_modules": ["down_proj"]} if case == "int4" else {})
        mlp = model.get_base_model().model.layers[0].mlp
        like = model.get_input_embeddings().weight
        inputs = x.to(like, copy=True).requires_grad_()
        if case == "int4":
            y = mlp(inputs)
        else:  # rounding must not change the routing
            y = mlp.experts(inputs[0], index.to(like.device), weights.to(like))[None]
        factors = [p for p in mlp.parameters() if p.requires_grad]
        results.append([y, *torch.autograd.grad(y, [inputs, *factors], upstream.to(y))])
    assert len(results[0]) > 2
    for got, stock, exact in zip(*results, strict=True):
        assert_as_accurate(got, stock, exact, dtype)
    base = {name for kernel, name in backend.launched if kernel in ("matmul", "dequantize")}
    assert base == {backend.name}


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["mxfp4", "int4"])
def test_a_gpu_trains_generates_merges_and_saves(case, published, device, tmp_path):
    dtype, batch = torch.float16, token_batch(device, shape=(1, 8))
    base = published(case).load(dtype=dtype, device_map={"": device})
    models = [adapted(m) for m in (base, *(published(case).oracle().to(d) for d in (dtype, float)))]
    results = []
    for model in models:
        output = model(**{k: t.to(model.device) for k, t in batch.items()}, use_cache=False)
        factors = [p for p in model.parameters() if p.requires_grad]
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(output.loss, factors)])
        results.append((output.logits + 0, gradient))
    for got, stock, exact in zip(*results, strict=True):
        assert_as_accurate(got, stock, exact, dtype)
    assert models[0].generate(batch["input_ids"], min_new_tokens=2, max_new_tokens=2).shape[1] == 10

    merged = safeq.merge(models[0], quantized=True)
    merged.save_pretrained(tmp_path)
    loaded = safeq.load(tmp_path, device_map="cpu").state_dict()
    assert all(torch.equal(t.cpu(), loaded[key]) for key, t in merged.state_dict().items())


@pytest.mark.parametrize("case", ["mxfp4", "int4 experts"])
def test_no_operator_sees_a_dense_stack(case, published):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                sizes.add(0 if result.is_meta else result.untyped_storage().nbytes() // 4)
            return result

    for load, dense in (published(case).load, False), (published(case).oracle, True):
        sizes = set()
        with Sizes():
            gradients(adapted(load()))
        assert bool(sizes & {EXPERTS * 192 * 64, EXPERTS * 96 * 64}) == dense


@pytest.mark.parametrize("case", ["mxfp4", "int4 experts"])
def test_stock_peft_loads_the_adapter_and_safeq_loads_stocks(case, published, tmp_path):
    if case != "mxfp4" and not PEFT_LOADS_ON_MIXTURES:
        pytest.skip("this peft loads no adapter onto a Qwen mixture")
    checkpoint = published(case)
    for source, target in (
        (checkpoint.load, checkpoint.oracle),
        (checkpoint.oracle, checkpoint.load),
    ):
        model = adapted(source())
        model.save_pretrained(tmp_path)
        loaded = peft.PeftModel.from_pretrained(target(), tmp_path)
        assert relative_error(logits(loaded), logits(model)) < 1e-5


def test_dora_starts_from_the_int4_weights(published):
    checkpoint = published("int4 mixtral")
    options = dict(target_modules=["q_proj", "o_proj"], use_dora=True)
    models = [
        with_adapter(base, target_parameters=None, **options)
        for base in (checkpoint.load(), checkpoint.oracle())
    ]
    assert_same_step(*models)
    config = peft.LoraConfig(**options)
    fresh = peft.get_peft_model(checkpoint.load(), config)
    assert relative_error(logits(fresh), logits(checkpoint.oracle())) < 1e-5


@pytest.mark.parametrize("case", ["mxfp4", "int4 experts"])
def test_a_bitsandbytes_config_quantizes_the_other_layers(case, published, tmp_path):
    config = quantization_config("nf4_nested", torch.float32)
    model, oracle = published(case).load(quantization_config=config), published(case).oracle()
    for name, kind in kinds(model).items():
        assert kind == ("nf4" if "self_attn" in name else case.split()[0])
        if kind == "nf4":
            oracle.get_submodule(name).weight.data = rounded(oracle.get_submodule(name).weight)
    assert len(kinds(model)) == 12
    model.save_pretrained(tmp_path)
    again = safeq.load(tmp_path, device_map="cpu")
    assert kinds(again) == kinds(model) and torch.equal(logits(again), logits(model))
    assert_same_step(adapted(model), adapted(oracle))


@pytest.mark.parametrize("case", ["mxfp4", "int4 mixtral"])
def test_copies_pickles_casts_and_state_dicts_keep_the_weights(case, published):
    model, file = adapted(published(case).load()), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = adapted(published(case).load(), seed=2)
    loaded.load_state_dict(model.state_dict())
    for other in torch.load(file, weights_only=False), copy.deepcopy(model).float(), loaded:
        assert kinds(other) == kinds(model) and torch.equal(logits(other), logits(model))


@pytest.mark.parametrize(("case", "name"), [("mxfp4", "MXFP4"), ("int4", "int4")])
def test_unpatch_is_refused_with_the_cause(case, name, published):
    model = published(case).load()
    before = logits(model)
    with pytest.raises(RuntimeError, match=f"in {name}, which bitsandbytes cannot run"):
        safeq.unpatch(model)
    assert torch.equal(logits(model), before)
