"""Whole-model pickles, as `torch.save(model)` writes them.

tests/data/pickles holds those of releases 0.2.0 and, under its number, 0.4.0. Each has an input and
the output that it gave.
"""

import copy
import gzip
import importlib
import io
import pickletools
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import safeq
from safeq import blocks, pickles
from safeq.options import Options
from tests.builders import exact_weight, tiny_llama, with_lora
from tests.experts.models import load
from tests.graphs.models import generation_of, training_of
from tests.layers.paths import operations
from tests.memory.jobs import budget_counts_of

STORED = Path(__file__).parents[1] / "data" / "pickles"
LAYERS = ["nf4", "nf4_merged", "nf4_unloaded", "int8", "int8_merged"]
ALL_OFF = Options(dedup=False, fuse=False, graphs=False)
holds_transformers = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="it holds classes of transformers 5.27",
)


def stored(name):
    content = gzip.decompress((STORED / f"{name}.pt.gz").read_bytes())
    saved = torch.load(io.BytesIO(content), weights_only=False)
    return saved["model"], saved["inputs"], saved["outputs"]


@pytest.mark.parametrize("name", LAYERS)
def test_layers_pickled_by_0_2_0_run_unmerge_and_merge(name):
    model, x, y = stored(name)
    with operations() as seen:
        torch.testing.assert_close(model(x), y)
    assert seen.count("fused") == 2
    assert safeq.patch(model).ok
    if name.endswith("_merged"):
        model.unmerge_adapter()
        unmerged = stored(name.removesuffix("_merged"))[0].state_dict()
        torch.testing.assert_close(model.state_dict(), unmerged, rtol=0, atol=0)
        torch.testing.assert_close(model(x), y)
    torch.testing.assert_close(safeq.merge(model)(x), y)


@holds_transformers
def test_a_model_with_graphs_pickled_by_0_2_0_trains_generates_and_unpatches():
    model, ids, logits = stored("graphs")
    model.get_base_model()._use_kernels = False  # or `train()` would fetch them from the Hub
    torch.testing.assert_close(model(input_ids=ids).logits, logits)
    tokens = model.generate(input_ids=ids, max_new_tokens=1, do_sample=False)
    assert torch.equal(tokens[:, -1], logits[:, -1].argmax(-1))
    with operations() as seen:
        model.train()(input_ids=ids, labels=ids).loss.backward()
    assert seen.count("fused") == 4  # each of the two is recomputed
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    assert safeq.patch(model, graphs=True).ok
    safeq.unpatch(model)
    assert b"safeq" not in pickle_of(model)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_merged_layer_pickled_by_0_2_0_shows_its_adapter(kind):
    layer, unmerged = (stored(name)[0].base_model.model[0] for name in (f"{kind}_merged", kind))
    moved = exact_weight(layer.base_layer) - exact_weight(unmerged.base_layer)
    delta = unmerged.get_delta_weight("default")
    assert 0.9 < (moved * delta).sum() / delta.square().sum() < 1.1


@pytest.mark.parametrize("name", ["lora", "lora_merged", "dora", "dora_merged"])
@pytest.mark.parametrize("patched_again", [False, True])
def test_quantized_and_dense_layers_pickled_by_0_4_0_run_and_unmerge(name, patched_again):
    model, x, y = stored(f"0.4.0_{name}")
    if patched_again:
        assert safeq.patch(model).ok
    with operations() as seen:
        torch.testing.assert_close(model(x), y)
    assert seen == ["fused"]
    torch.testing.assert_close(safeq.merge(copy.deepcopy(model))(x), y)
    if name.endswith("_merged"):
        model.unmerge_adapter()
        unmerged = stored(f"0.4.0_{name.removesuffix('_merged')}")[0]
        # That release kept no copy of a dense weight, so peft's subtraction restores it.
        torch.testing.assert_close(model.state_dict(), unmerged.state_dict())
        packed = (each.base_model.model[0].state_dict() for each in (model, unmerged))
        torch.testing.assert_close(*packed, rtol=0, atol=0)
        torch.testing.assert_close(model(x), y)


def test_unpatch_unmerges_every_layer_that_0_4_0_merged():
    model, x, y = stored("0.4.0_lora_merged")
    safeq.unpatch(model)
    assert not any(status.merged_adapters for status in model.get_layer_status())
    safeq.patch(model)
    torch.testing.assert_close(model(x), y)


@holds_transformers
@pytest.mark.parametrize("name", ["experts", "experts_merged"])
def test_experts_pickled_by_0_4_0_run_unmerge_and_merge(name):
    model, ids, logits = stored(f"0.4.0_{name}")
    torch.testing.assert_close(model(input_ids=ids).logits, logits)
    if name.endswith("_merged"):
        model.unmerge_adapter()
        unmerged = stored("0.4.0_experts")[0].state_dict()
        torch.testing.assert_close(model.state_dict(), unmerged, rtol=0, atol=0)
    model(input_ids=ids, labels=ids).loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    assert safeq.patch(model).ok
    torch.testing.assert_close(safeq.merge(model)(input_ids=ids).logits, logits)


@holds_transformers
@pytest.mark.parametrize(
    "first", ["trains", "generates", "is copied", "is pickled", "is unpatched"]
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("graphs", replace(ALL_OFF, graphs=True)),
        ("0.4.0_graphs", replace(ALL_OFF, graphs=True)),
        ("0.4.0_memory", replace(ALL_OFF, memory=0.9)),
        ("0.4.0_matmul", replace(ALL_OFF, matmul="int8-backward")),
    ],
)
def test_a_pickled_model_keeps_its_option_until_unpatch(name, options, first):
    model, ids, logits = stored(name)
    model.get_base_model()._use_kernels = False
    if first == "is copied":
        model = copy.deepcopy(model)
    elif first == "is pickled":
        assert not any("pickled" in name for name in names_in_pickle(model))
        model = torch.load(io.BytesIO(pickle_of(model)), weights_only=False)
    elif first == "generates":
        model.generate(input_ids=ids, max_new_tokens=3)
        assert not options.graphs or generation_of(model).eager.total() == 1
    if first != "is unpatched":
        with operations() as seen:
            model.train()(input_ids=ids, labels=ids).loss.backward()
        assert "fused" in seen
        assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
        assert not options.graphs or training_of(model).eager.total() > 0  # since this is a CPU
        assert not options.memory or budget_counts_of(model).calls > 0
        assert blocks.options_of(model) == options
        torch.testing.assert_close(model.eval()(input_ids=ids).logits, logits)
    safeq.unpatch(model)
    assert b"safeq" not in pickle_of(model) and b"int8-backward" not in pickle_of(model)
    assert not any({"_apply", "generate"} & vars(part).keys() for part in model.modules())


def test_every_moved_name_is_found_under_its_old_one():
    for old, new in pickles.MOVED.items():
        found, expected = (
            getattr(importlib.import_module(f"safeq.{home}"), name)
            for home, _, name in (old.rpartition("."), new.rpartition("."))
        )
        assert found is expected


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_after_load_and_unpatch_a_pickle_does_not_name_safeq(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the model keeps its folder's name, which has this test's
    safeq.merge(tiny_llama(num_hidden_layers=1)).save_pretrained("base")
    model = with_lora(load("base", kind), target_modules=["q_proj", "lm_head"])
    model.merge_adapter()
    assert b"safeq" in pickle_of(model)
    safeq.unpatch(model)
    assert b"safeq" not in pickle_of(model)


def pickle_of(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def names_in_pickle(model):
    archive = zipfile.ZipFile(io.BytesIO(pickle_of(model)))
    content = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = {name for code, name, _ in pickletools.genops(content) if code.name == "GLOBAL"}
    return {name.replace(" ", ".") for name in names if name.startswith("safeq")}


@pytest.mark.parametrize("name", [*LAYERS, "0.4.0_dora_merged"])
def test_a_new_pickle_names_only_public_classes(name):
    public = {f"safeq.nn.{name}" for name in safeq.nn.__all__}
    public |= {
        "safeq.nn.lora.Linear4bit",
        "safeq.nn.lora.Linear8bitLt",
        "safeq.blocks.SavedOptions",
    }
    safeq.patch(model := stored(name)[0])
    assert set() < names_in_pickle(model) <= public


@pytest.mark.slow
def test_unpickling_installs_the_hook_that_importing_does_not():
    code = f"""
import gzip, io, peft, torch, safeq.merging, safeq.nn, safeq.patching
assert not torch.nn.modules.module._global_module_registration_hooks
content = gzip.open({str(STORED / "nf4.pt.gz")!r}).read()
model = torch.load(io.BytesIO(content), weights_only=False)["model"]
model.add_adapter("other", peft.LoraConfig(target_modules=["2"]))
assert type(model.base_model.model[2]) is safeq.nn.lora.Linear4bit
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@holds_transformers
@pytest.mark.slow
def test_every_stored_pickle_opens_in_a_process_that_has_not_imported_safeq():
    code = f"""
import gzip, io, pathlib, sys, torch
assert "safeq" not in sys.modules
for path in sorted(pathlib.Path({str(STORED)!r}).iterdir(), reverse=True):
    saved = torch.load(io.BytesIO(gzip.open(path).read()), weights_only=False)
    output = saved["model"](saved["inputs"])
    torch.testing.assert_close(getattr(output, "logits", output), saved["outputs"])
"""
    subprocess.run([sys.executable, "-c", code], check=True)
