"""A change to any Python object that a forward pass can reach gives a new graph, or none."""

import collections
import dataclasses
import functools
import math
import random
import sys
import threading
import types

import numpy
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers.models.llama import modeling_llama

from safeq.graphs.capture import NotReplayable
from safeq.graphs.key import StateReader
from tests.builders import relative_error
from tests.graphs.models import (
    assert_eager,
    assert_replayed,
    assert_same_step,
    assert_same_text,
    blocks,
    generation_of,
    padded_batch,
    pair,
    prompt,
    step,
    training_of,
)

pytestmark = pytest.mark.gpu
GAIN = 1.0
settings = types.ModuleType("settings")
GAINS = [1.0]
dtype = torch.float32  # a notebook's leftover, with the name of an attribute


@dataclasses.dataclass
class Options:
    gain: float = 1.0


class Slotted:
    __slots__ = ("gain",)


class Gained(torch.nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.options = Options()

    def forward(self, x):
        return x * self.gain * self.options.gain * GAIN


@pytest.mark.parametrize("place", ["dataclass field", "class attribute", "global"])
def test_training_and_generation_follow(place, device, monkeypatch):
    models, batch, inputs = pair(device), padded_batch(device, (20, 9)), prompt(device)
    for model in models:
        blocks(model)[1].mlp.act_fn = Gained()
    assert_same_text(*(model.eval() for model in models), inputs, max_new_tokens=2)
    before, _ = step(models[1].train(), batch)
    assert_same_text(*(model.eval() for model in models), inputs, max_new_tokens=2)
    for model in models:
        options = blocks(model)[1].mlp.act_fn.options
        owner = {"dataclass field": options, "class attribute": Gained}.get(place)
        monkeypatch.setattr(*((owner, "gain") if owner else (f"{__name__}.GAIN",)), 5.0)
    assert_same_text(*models, inputs, max_new_tokens=2)
    assert_same_step(*(model.train() for model in models), batch)
    assert relative_error(step(models[0], batch)[0], before) > 0.01
    assert_replayed(training_of(model), replayed=4, captured=3)
    assert_replayed(generation_of(model), replayed=3)


def test_an_array_runs_eagerly(device):
    models, batch = pair(device), padded_batch(device, (20, 9))
    for model in models:
        for block in blocks(model):
            gains = block.mlp.gains = numpy.ones(1)
            block.mlp.act_fn.forward = lambda x, gains=gains: x * float(gains[0])
    assert_same_step(*models, batch)
    for model in models:
        blocks(model)[1].mlp.gains[0] = 5
    assert_same_step(*models, batch)
    assert_eager(training_of(model), "mlp.gains refers to a ndarray")


def from_a_global(x):
    return x * GAINS[0]


@pytest.mark.parametrize("place", ["global variable GAINS", "gains of an enclosing function"])
def test_code_that_reaches_further_runs_eagerly(place, device, monkeypatch):
    models, batch, gains = pair(device), padded_batch(device, (20, 9)), [1.0]
    monkeypatch.setattr(f"{__name__}.GAINS", gains)
    for model in models:
        activation = blocks(model)[1].mlp.act_fn
        activation.forward = from_a_global if "global" in place else lambda x: x * gains[0]
    before, _ = step(model, batch)
    gains[0] = 5.0
    assert_same_step(*models, batch)
    assert relative_error(step(models[0], batch)[0], before) > 0.01
    assert_same_text(*(model.eval() for model in models), prompt(device), max_new_tokens=2)
    assert training_of(model).replayed == 2 and not generation_of(model).replayed
    assert_eager(training_of(model), place)
    assert_eager(generation_of(model), place)


def holding(value):
    module = torch.nn.Identity()
    module.value = value
    return module


def attribute_of(owner, wrap=lambda owner: owner):
    owner.gain = 1
    return wrap(owner), lambda: setattr(owner, "gain", 2)


def closure(gain):
    return lambda: gain


def renamed_key():
    table = {"a": 1}
    return table, lambda: table.update(b=table.pop("a"))


def aliased():
    first, second = [1], [2]
    lists = [first, second, first]
    return lists, lambda: lists.__setitem__(2, second)


def default_argument():
    function = lambda gain=1: gain  # noqa: E731
    return function, lambda: setattr(function, "__defaults__", (2,))


def method():
    cls = type("Helper", (), {"gain": lambda self: 1})
    return cls(), lambda: setattr(cls, "gain", lambda self: 2)


REACHABLE = {
    "namespace": lambda: attribute_of(types.SimpleNamespace()),
    "nested": lambda: attribute_of(Options(), lambda o: {"a": [(o,)]}),
    "class": lambda: attribute_of(type("Settings", (), {})),
    "base class": lambda: attribute_of(type("Base", (), {}), lambda c: type("Child", (c,), {})()),
    "bound method": lambda: attribute_of(Options(), lambda o: types.MethodType(print, o)),
    "partial": lambda: attribute_of(Options(), lambda o: functools.partial(print, o)),
    "decorated": lambda: attribute_of(Options(), lambda o: torch.no_grad()(lambda o=o: o)),
    "module outside": lambda: attribute_of(torch.nn.Identity(), lambda module: [module]),
    "renamed key": renamed_key,
    "aliased": aliased,
    "default argument": default_argument,
    "method": method,
}


@pytest.mark.parametrize("name", REACHABLE)
def test_a_change_is_seen(name):
    value, change = REACHABLE[name]()
    reader = StateReader(holding(value), lambda: None)
    before = reader.state()
    assert reader.state() == before == StateReader(reader.root, lambda: None).state()
    change()
    assert reader.state() != before


def test_a_monkeypatched_library_is_seen(device, monkeypatch):
    reader = StateReader(blocks(pair(device)[0])[0], lambda: None)
    states = {reader.state()}
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: args[:2])
    states.add(reader.state())
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", lambda: None)
    states.add(reader.state())
    monkeypatch.setattr(modeling_llama.LlamaMLP, "gain", 2, raising=False)
    assert len(states | {reader.state()}) == 4
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", from_a_global)
    with pytest.raises(NotReplayable, match="global variable GAINS"):
        reader.state()


def test_a_kernel_from_the_hub_is_library_code(monkeypatch):
    kernel = types.ModuleType("activation_0123")
    kernel.__file__ = "/hub/kernels--community--activation/snapshots/0/build/torch-cuda/__init__.py"
    monkeypatch.setitem(sys.modules, kernel.__name__, kernel)
    exec("ops = object(); forward = lambda x: ops.silu(x)", vars(kernel))
    assert StateReader(holding(kernel.forward), lambda: None).state()


def importing():
    import settings

    return settings.gain


OPAQUE = {
    "array": numpy.ones(2),
    "bytes": bytearray(2),
    "local": threading.local(),
    "iterator": iter([1]),
    "large": list(range(30_000)),
    "random": lambda: random.random(),
    "numpy random": lambda: numpy.random.rand(),
    "slots": Slotted(),
    "deque": collections.deque([1], 1),
    "closure": closure(1),
    "decorated closure": torch.no_grad()(closure(1)),
    "another file": lambda: settings.gain,
    "import": importing,
    "globals": lambda: globals()["GAIN"],
    "called function": lambda x: from_a_global(x),
}


@pytest.mark.parametrize("value", OPAQUE.values(), ids=OPAQUE)
def test_what_the_key_cannot_see_into_is_refused(value):
    with pytest.raises(NotReplayable, match="could change unseen"):
        StateReader(holding(value), lambda: None).state()


def test_ordinary_code_is_not_refused():
    def forward(x):
        scale = torch.finfo(x.dtype).eps * math.sqrt(len(x)) * math.pi
        with torch.autocast("cpu", enabled=torch.is_grad_enabled()):
            y = torch.nn.functional.silu(torch.nn.functional.linear(x, x)).to(torch.float32)
        return torch.ops.aten.mul(torch.cat([y, y], -1), scale)

    assert StateReader(holding(forward), lambda: None).state()


def test_accelerates_placement_hooks_are_replayed(device):
    models = pair(device)
    for block in blocks(models[1]):
        add_hook_to_module(
            block.mlp, AlignDevicesHook(block.mlp.up_proj.weight.device, False, True)
        )
    for _ in range(3):
        assert_same_step(*models, padded_batch(device, (20, 9)))
    counts = training_of(models[1])
    assert not counts.eager and counts.replayed == 6 and counts.captured <= 4


def test_a_tensor_on_another_device_is_refused():
    reader = StateReader(holding(torch.ones(2)), lambda: None)
    reader.state()
    with pytest.raises(NotReplayable, match="several devices"):
        reader.require_device(torch.device("meta"))
