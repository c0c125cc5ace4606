"""Whole-model pickles, as `torch.save(model)` writes them.

tests/data/pickles holds those of release 0.2.0, each with an input and the output that it gave.
"""

import gzip
import io
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import safeq
from tests.builders import exact_weight
from tests.layers.paths import operations

STORED = Path(__file__).parents[1] / "data" / "pickles"
LAYERS = ["nf4", "nf4_merged", "nf4_unloaded", "int8", "int8_merged"]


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


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="it holds classes of transformers 5.27",
)
def test_a_model_with_graphs_pickled_by_0_2_0_trains_generates_and_unpatches():
    model, ids, logits = stored("graphs")
    torch.testing.assert_close(model(input_ids=ids).logits, logits)
    tokens = model.generate(input_ids=ids, max_new_tokens=1, do_sample=False)
    assert torch.equal(tokens[:, -1], logits[:, -1].argmax(-1))
    with operations() as seen:
        model.train()(input_ids=ids, labels=ids).loss.backward()
    assert seen.count("fused") == 4  # each of the two is recomputed
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    assert safeq.patch(model, graphs=True).ok
    safeq.unpatch(model)
    torch.save(model, file := io.BytesIO())
    assert b"safeq" not in file.getvalue()


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_merged_layer_pickled_by_0_2_0_shows_its_adapter(kind):
    layer, unmerged = (stored(name)[0].base_model.model[0] for name in (f"{kind}_merged", kind))
    moved = exact_weight(layer.base_layer) - exact_weight(unmerged.base_layer)
    delta = unmerged.get_delta_weight("default")
    assert 0.9 < (moved * delta).sum() / delta.square().sum() < 1.1


def names_in_pickle(model):
    torch.save(model, file := io.BytesIO())
    archive = zipfile.ZipFile(file)
    content = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = {name for code, name, _ in pickletools.genops(content) if code.name == "GLOBAL"}
    return {name.replace(" ", ".") for name in names if name.startswith("safeq")}


@pytest.mark.parametrize("name", LAYERS)
def test_a_new_pickle_names_only_public_classes(name):
    public = {f"safeq.nn.{name}" for name in safeq.nn.__all__}
    public |= {"safeq.nn.lora.Linear4bit", "safeq.nn.lora.Linear8bitLt"}
    assert set() < names_in_pickle(stored(name)[0]) <= public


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
