"""`adapter_names` batches on a patched layer, against peft's own arithmetic in float64."""

import gc
import pickle
import weakref
from collections import OrderedDict
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import safeq
from safeq import backends, ops
from safeq.backends.specs import multi_lora
from safeq.graphs.validation import refusing_host_access
from tests.builders import relative_error, tiny_llama, token_batch, with_lora
from tests.layers.paths import assert_as_accurate, projection, randomize, run
from tests.layers.twins import DORA, Twins, floats

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CONFIGS = [{}, dict(r=3, lora_alpha=40), dict(r=17, lora_bias=True), dict(lora_dropout=0.5)]
NAMES = ["c", "__base__", "a", "a", "d", "b", "a"]
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")


def mixed(kind, device, configs=CONFIGS, dtype=BF16, **options):
    twins = Twins(kind, device, configs, dtype, **options)
    for model in twins.all:
        model.eval()
    return twins


@torch.no_grad()
def assert_accurate(twins, x, names=NAMES):
    """Returns the backend that added the terms."""
    with backends.record() as launched:
        ours = run(twins.ours, x, ["base"], adapter_names=names)
    stock, exact = twins.stock(x, adapter_names=names), twins.exact(x.double(), adapter_names=names)
    assert ours.dtype == stock.dtype
    assert_as_accurate(ours, stock, exact, twins.dtype)
    return dict(launched)["multi_lora"]


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_each_sequence_gets_its_adapter(device, kind, dtype, backend, monkeypatch):
    twins = mixed(kind, device, dtype=dtype, shape=(70, 192))
    with safeq.use_backend(backend) if backend else torch.no_grad():
        for shape in (7,), (7, 1), (7, 45):
            assert backend in (assert_accurate(twins, twins.input(*shape)), None)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_gradients(device, dtype):
    twins = mixed("nf4", device, dtype=dtype)
    # Stock writes into a view there, which autograd refuses.
    projection(twins.stock).base_layer.register_forward_hook(lambda _, __, y: y.clone())
    with torch.inference_mode(), safeq.use_backend("torch"):
        twins.ours(twins.input(7, 5), adapter_names=NAMES)  # what this keeps must serve autograd
    with mock.patch.object(ops, "add_multi_lora", wraps=ops.add_multi_lora) as mix:
        twins.assert_accurate(twins.input(7, 5), lambda model, x: model(x, adapter_names=NAMES))
    assert mix.call_count == 1


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("factor", ["A", "B"])
def test_a_broken_adapter_spoils_only_its_own_sequences(device, backend, factor):
    twins = mixed("nf4", device)
    model, x = twins.ours, twins.input(7, 3)
    with torch.no_grad(), safeq.use_backend(backend) if backend else torch.no_grad():
        before = model(x, adapter_names=NAMES)
        floats(model)[f"lora_{factor}.b.weight"][1, 1] = torch.nan
        after = model(x, adapter_names=NAMES)
        with model.disable_adapter():
            assert torch.equal(after[1], run(model, x, ["base"], adapter_names=NAMES)[1])
    assert after[5].isnan().any()
    assert torch.equal(after[:5], before[:5]) and torch.equal(after[6], before[6])


def test_changes_take_effect(device):
    twins = mixed("nf4", device)
    with safeq.use_backend("torch"):
        for scaling in (2.0, 5.0, torch.tensor(-3.0, device=device)):
            for model in twins.all:
                projection(model).scaling["b"] = scaling
                floats(model)["lora_B.a.weight"].data *= 2
            assert_accurate(twins, twins.input(7, 2))
            assert_accurate(twins, twins.input(7, 2), NAMES[::-1])


@pytest.mark.gpu
def test_a_gpu_neither_waits_nor_copies_from_the_host(device):
    twins = mixed("nf4_nested", device, dtype=FP16)
    x = twins.input(7, 1)
    with torch.no_grad():
        assert assert_accurate(twins, x) == "torch"
        misses = multi_lora._kept_shares.cache_info().misses
        twins.ours(x, adapter_names=NAMES)
        assert multi_lora._kept_shares.cache_info().misses == misses
        y = twins.ours(x, adapter_names=["__base__"] * 7)
        with refusing_host_access(device):
            ops.add_multi_lora(
                y, x, projection(twins.ours).fused_adapters(), [0, -1, 2, 2, 3, 1, 0], None
            )


@torch.no_grad()
def test_the_base_product_may_be_in_int8():
    twins = mixed("nf4", torch.device("cpu"))
    x = twins.input(7, 20)
    safeq.patch(twins.ours, matmul="int8")
    with backends.record() as launched:
        y = twins.ours(x, adapter_names=NAMES)
    assert ("matmul_int8", "torch") in launched
    assert relative_error(y, twins.exact(x.double(), adapter_names=NAMES)) < 0.02


def doubled(module):
    return nn.Parameter(2 * module.weight.detach())


def hook_a_new_table(layer):
    layer.lora_A["a"]._forward_hooks = OrderedDict()
    layer.lora_A["a"].register_forward_hook(lambda _, __, xa: -xa)


class Negated(nn.Identity):
    def forward(self, x):
        return -x


CHANGES = {
    "values": lambda layer: layer.lora_B["b"].weight.data.mul_(2),
    "memory": lambda layer: setattr(layer.lora_B["b"].weight, "data", doubled(layer.lora_B["b"])),
    "a parameter": lambda layer: setattr(layer.lora_A["a"], "weight", doubled(layer.lora_A["a"])),
    "a bias": lambda layer: setattr(layer.lora_B["c"], "bias", None),
    "a module": lambda layer: layer.lora_dropout.update({"a": Negated()}),
    "a class": lambda layer: setattr(layer.lora_dropout["a"], "__class__", Negated),
    "a forward": lambda layer: setattr(layer.lora_dropout["b"], "forward", torch.neg),
    "a hook": hook_a_new_table,
    "the scaling": lambda layer: layer.set_scale("a", 3),
    "dropout": lambda layer: layer.lora_dropout["d"].train(),
    "deleting": lambda layer: layer.delete_adapter("b"),
    "disabling": lambda layer: layer.enable_adapters(False),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_the_next_token_sees_a_change(device, change):
    twins, found = mixed("nf4", device, dtype=FP32), []
    x, layer = twins.input(7, 1), projection(twins.ours)
    for model in twins.ours, twins.stock:
        with model._enable_peft_forward_hooks(adapter_names=NAMES):  # as `generate` does
            with mock.patch.object(layer, "fused_adapters", wraps=layer.fused_adapters) as walk:
                before = [projection(model)(x) for _ in range(4)][-1]
            assert walk.call_count == (2 if model is twins.ours else 0)
            CHANGES[change](projection(model))
            torch.manual_seed(0)
            found.append(projection(model)(x))
    assert relative_error(*found) < 1e-6
    assert relative_error(found[0], before) > 1e-3


@torch.no_grad()
def test_a_copy_from_between_two_tokens_follows_its_own_adapters(device):
    twins = mixed("nf4", device)
    x, layer = twins.input(7, 1), projection(twins.ours)
    with twins.ours._enable_peft_forward_hooks(adapter_names=NAMES):
        layer(x), layer(x)
        twin = pickle.loads(pickle.dumps(layer))
    twin.enable_adapters(False)
    assert torch.equal(twin(x), layer.base_layer(x))


def test_a_finished_call_holds_on_to_no_adapter(device):
    model = with_lora(tiny_llama("nf4", device)).eval()
    model.add_adapter("other", peft.LoraConfig())
    safeq.patch(model)
    ids = token_batch(device)["input_ids"]
    model.generate(
        input_ids=ids, adapter_names=["other", "default"], min_new_tokens=4, max_new_tokens=4
    )
    weights = [weakref.ref(p) for name, p in model.named_parameters() if "other" in name]
    model.delete_adapter("other")
    gc.collect()
    assert weights and not any(weight() is not None for weight in weights)


def test_pefts_refusals_stand(device):
    twins = mixed("nf4", device, [{}, DORA])
    model, x = twins.ours, twins.input(2, 3)
    assert_accurate(twins, x, ["a", "__base__"])
    for names, refusal in [
        (["a"], "Length of `adapter_names`"),
        (["a", "b"], "when DoRA is enabled"),
        (["a", "typo"], "non-existing adapter"),
    ]:
        with pytest.raises(ValueError, match=refusal):
            (model if "typo" in names else projection(model))(x, adapter_names=names)
    model.merge_adapter(["a"])
    with pytest.raises(ValueError, match="merged adapters"):
        projection(model)(x, adapter_names=["a", "a"])
    with pytest.raises(ValueError, match="training mode"):
        model.train()(x, adapter_names=["a", "a"])


def test_dropout_in_effect_and_hooks_are_left_to_peft(device):
    twins, calls = mixed("nf4", device), []
    layer, x = projection(twins.ours), twins.input(2, 3)
    layer.lora_dropout.train()
    assert not torch.equal(*(layer(x, adapter_names=["d", "__base__"]) for _ in range(2)))
    layer.lora_B["a"].register_forward_hook(lambda *_: calls.append(1))
    layer(x, adapter_names=["a", "b"])
    assert calls == [1]


def test_compiles_as_one_graph(device):
    torch.compiler.reset()
    twins = mixed("nf4", device, dtype=FP32)
    x = twins.input(7, 3)
    compiled = torch.compile(projection(twins.ours), fullgraph=True, backend="aot_eager")
    exact = twins.exact(x.double(), adapter_names=NAMES)
    assert relative_error(compiled(x, adapter_names=NAMES), exact) < 1e-6


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_with_adapters_on_different_layers_and_heads(device, beams):
    model = with_lora(tiny_llama("nf4", device, dtype=FP32), modules_to_save=["lm_head"])
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], modules_to_save=["lm_head"])
    model.add_adapter("other", config)
    randomize(model, "other", 0.2)
    options = dict(
        input_ids=token_batch(device, shape=(3, 5))["input_ids"],
        adapter_names=["other", "__base__", "default"],
        num_beams=beams,
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    stock = model.eval().generate(**options)
    safeq.patch(model)
    with backends.record() as launched:
        ours = model.generate(**options)
    assert sum(kernel == "multi_lora" for kernel, _ in launched) == 4 * 2 * 3
    assert torch.equal(ours.sequences, stock.sequences)
    assert relative_error(torch.stack(ours.logits), torch.stack(stock.logits)) < 1e-5
