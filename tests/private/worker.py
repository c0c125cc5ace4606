"""Tries each of safeq's features with one private name gone, and prints the outcomes as JSON.

safeq looks for the names as it is imported, so each case is a fork from before that import. The
name then comes back, since its library needs it too.
"""

import copy
import importlib
import json
import multiprocessing
import pkgutil
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import transformers
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from tests import builders

READ_TEXT, NEW_MODULE = Path.read_text, torch.nn.Module.__init__
FOLDER, NAMES = Path(sys.argv[1]), sys.argv[2:]


class Gone:
    """Hides an attribute that a class inherits."""

    def __get__(self, instance, owner):
        raise AttributeError


@contextmanager
def hidden(path):
    place, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(place)

    def incomplete(module):
        NEW_MODULE(module)
        del vars(module)[name]

    def renamed(*args):
        return READ_TEXT(*args).replace(name, "renamed")

    if name in vars(owner):
        value = vars(owner)[name]
        delattr(owner, name)
        yield
        setattr(owner, name, value)
    elif hasattr(owner, name):
        setattr(owner, name, Gone())  # for good: a layer's call reads it in place
        yield
    elif owner is torch.nn.Module:
        with mock.patch.object(owner, "__init__", incomplete):
            yield
    else:
        with mock.patch.object(Path, "read_text", renamed):
            yield


def agree(ours, theirs):
    assert builders.relative_error(ours, theirs) < 1e-4


def patch(safeq):
    model = copy.deepcopy(LAYER)
    safeq.patch(model)
    layer, x = model.base_model.model.proj, torch.randn(3, 128)
    agree(layer(x), builders.exact_output(layer, x))
    layer.base_layer.weight.quant_state.code.mul_(2)  # of which safeq holds a copy
    agree(layer(x), builders.exact_output(layer, x))


def fusion(safeq):
    [route] = safeq.patch(copy.deepcopy(LAYER)).routes
    if not route.startswith("adapter fused"):
        raise RuntimeError(route)


def merge(safeq):
    agree(safeq.merge(copy.deepcopy(LLAMA))(**BATCH).logits, LOGITS)


def load(safeq):
    model = safeq.load(FOLDER / "dense", device_map="cpu", **OPTIONS)
    agree(model(**BATCH).logits, BASE_LOGITS)


def experts(safeq):
    model = copy.deepcopy(EXPERTS)
    report = safeq.patch(model)
    agree(model(*ROUTED), EXPERTS(*ROUTED))
    if not isinstance(model, safeq.experts.Experts):
        raise RuntimeError(next(f.message for f in report.findings if f.code == "not-patched"))


def graphs(safeq):
    from tests.graphs import models

    eager, model = (copy.deepcopy(LLAMA).cuda() for _ in range(2))
    for each in eager, model:
        safeq.patch(each, graphs=each is model)
        each.train().gradient_checkpointing_enable({"use_reentrant": False})
    models.assert_same_step(eager, model, builders.token_batch("cuda"))
    models.assert_same_text(eager.eval(), model.eval(), models.prompt("cuda"), max_new_tokens=3)
    ledgers = models.training_of(model), models.generation_of(model)
    if reasons := [reason for ledger in ledgers for reason in ledger.eager]:
        assert not any(ledger.replayed for ledger in ledgers)
        raise RuntimeError(reasons)
    assert all(ledger.replayed for ledger in ledgers)


def checkpoints(safeq):
    from safeq.checkpoints.files import Files
    from safeq.checkpoints.tensors import Tensors

    assert torch.equal(Tensors(Files.at(FOLDER / "pickled.bin"))["logits"], LOGITS)


def distributed(safeq):
    with mock.patch("torch.distributed.is_initialized", lambda: True):
        safeq.patch(copy.deepcopy(LAYER))


def outcomes(name):
    with hidden(name):
        importlib.import_module("safeq.patching")
    safeq, refused = sys.modules["safeq"], {}
    for feature in patch, fusion, merge, load, experts, graphs, checkpoints, distributed:
        try:
            feature(safeq)
        except RuntimeError as error:
            refused[feature.__name__] = str(error)
    findings = safeq.check(LAYER).findings
    return refused, [f.where for f in findings if f.code == "missing-private-name"]


warnings.simplefilter("ignore")
torch.set_num_threads(1)  # a fork has no other threads
torch.manual_seed(0)
LAYER = builders.lora_model("nf4", dtype=torch.float32)

sizes = builders.TINY_SIZES | dict(num_hidden_layers=1)
transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(FOLDER / "dense")
OPTIONS = dict(
    dtype=torch.float32, quantization_config=builders.quantization_config("nf4", torch.float32)
)
BATCH = builders.token_batch()
base = builders.load_llama(FOLDER / "dense", **OPTIONS).train()  # in eval, stock repacks weights
BASE_LOGITS = base(**BATCH).logits.detach()
LLAMA = builders.with_lora(base, target_modules="all-linear", task_type="CAUSAL_LM")
LOGITS = LLAMA(**BATCH).logits.detach()
torch.save({"batch": BATCH["input_ids"], "logits": LOGITS}, FOLDER / "pickled.bin")

config = transformers.Qwen3MoeConfig(hidden_size=64, moe_intermediate_size=64, num_experts=2)
EXPERTS = Qwen3MoeExperts(config)
for stack in "gate_up_proj", "down_proj":
    torch.nn.init.normal_(EXPERTS.get_parameter(stack), std=0.1)
    replace_parameter_4bit(EXPERTS, stack)
ROUTED = torch.randn(2, 64), torch.tensor([[0], [1]]), torch.ones(2, 1)

torch.cuda.init()
torch.cuda._is_in_bad_fork = lambda: False  # a virtual device survives a fork
assert "safeq" not in sys.modules
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps(dict(zip(NAMES, pool.map(outcomes, NAMES, chunksize=1), strict=True))))
