"""`check_checkpoint` and `convert`, on what transformers saves and on what goes wrong with it."""

import json
import os
import weakref

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

import safeq
from safeq import QuantStateError
from safeq.checkpoints import check_checkpoint, convert
from safeq.checkpoints import contents as reader
from safeq.checkpoints.files import locate
from safeq.errors import CheckpointError
from tests.builders import load_llama, quantized_layer, tiny_llama, token_batch
from tests.checkpoints.saved import WEIGHTS, codes, contents, put, rewrite, tiling

LAYER = "model.layers.1.mlp.down_proj"


@torch.no_grad()
def logits(folder, device):
    return load_llama(folder, device)(**token_batch(device)).logits


@pytest.mark.parametrize("kind", ["nf4", "fp4_nested", "nf4_bf16store", "int8"])
def test_sound_shards_pass_and_convert_unchanged(kind, src, dst, device):
    tiny_llama(kind, device).save_pretrained(src, max_shard_size="20KB")
    report = check_checkpoint(src)
    assert report.findings == [] and sum(map(len, report.routes.values())) == 14
    assert convert(src, dst).findings == []
    assert torch.equal(logits(dst, device), logits(src, device))


@pytest.mark.parametrize("intermediate_size", [128, 100])
@pytest.mark.parametrize(("label", "layout"), [(1, "col32"), (2, "col_turing"), (3, "col_ampere")])
def test_tiled_llama_converts_to_its_twin(label, layout, intermediate_size, src, dst, device):
    tiny_llama("int8", device, intermediate_size=intermediate_size).save_pretrained(src)
    twin = logits(src, device)
    rewrite(src, tiling(layout, label))
    before = contents(src)
    assert codes(check_checkpoint(src)) == {"tiled-layout"} and not check_checkpoint(src).ok
    assert convert(src, dst).ok
    assert torch.equal(logits(dst, device), twin)
    assert check_checkpoint(dst).findings == [] and contents(src) == before


def test_patch_notices_tiles_that_transformers_loaded(src, device):
    tiny_llama("int8", device).save_pretrained(src)
    rewrite(src, tiling("col_ampere", 3))
    with pytest.raises(QuantStateError, match="safeq convert"):
        safeq.patch(load_llama(src, device))


def test_a_lost_label_needs_the_layout(src, dst, device):
    tiny_llama("int8", device).save_pretrained(src)
    twin = logits(src, device)
    rewrite(src, tiling("col_ampere", 0))
    assert codes(check_checkpoint(src)) == {"tiled-layout"}
    with pytest.raises(QuantStateError, match="--layout"):
        convert(src, dst)
    convert(src, dst, layout="col_ampere")
    assert torch.equal(logits(dst, device), twin)


def test_pickled_checkpoint_with_string_labels(src, dst, device):
    tiny_llama("int8", device, tie_word_embeddings=True).save_pretrained(src)
    twin, tensors = logits(src, device), rewrite(src, tiling("col_ampere", 3))
    tensors |= {key: "col_ampere" for key in tensors if key.endswith("weight_format")}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    (src / WEIGHTS).unlink()
    torch.save(tensors, src / "pytorch_model.bin")
    convert(src, dst)
    assert torch.equal(logits(dst, device), twin)
    saved = torch.load(dst / "pytorch_model.bin")
    assert saved["lm_head.weight"].data_ptr() == saved["model.embed_tokens.weight"].data_ptr()


@pytest.mark.parametrize("name", ["out.safetensors", "out.bin"])
def test_one_file_with_cast_scales(name, tmp_path):
    saved = quantized_layer("nf4_nested").state_dict(prefix="proj.")
    save_file(
        {k: v.bfloat16() if "absmax" in k else v for k, v in saved.items()}, tmp_path / WEIGHTS
    )
    assert codes(check_checkpoint(tmp_path / WEIGHTS)) == {"irregular-state"}
    convert(tmp_path / WEIGHTS, tmp_path / name)
    report = check_checkpoint(tmp_path / name)
    assert report.findings == [] and list(report.routes.values()) == [["proj"]]


@pytest.mark.parametrize("lost", ["weight.nested", "weight."])
@pytest.mark.parametrize("kind", ["nf4_nested", "nf4_bf16store"])
def test_lost_keys_are_found_and_nothing_is_written(kind, lost, src, dst):
    tiny_llama(kind).save_pretrained(src)
    rewrite(src, lambda t: [t.pop(key) for key in list(t) if key.startswith(f"{LAYER}.{lost}")])
    report = json.loads(check_checkpoint(src).to_json())
    assert [(f["code"], f["where"]) for f in report["findings"]] == [("missing-state", LAYER)]
    with pytest.raises(QuantStateError, match=LAYER):
        convert(src, dst)
    assert list(src.parent.iterdir()) == [src]


def test_a_config_without_its_quantization(src):
    tiny_llama("nf4").save_pretrained(src)
    (src / "config.json").write_text("{}")
    assert codes(check_checkpoint(src)) == {"config-mismatch"}


def test_convert_overwrites_nothing(src, dst):
    tiny_llama("nf4").save_pretrained(src)
    dst.mkdir()
    before = contents(src)
    for target in dst, src, src / "inside":
        with pytest.raises(CheckpointError, match=r"already exists|is inside"):
            convert(src, target)
    assert contents(src) == before and contents(dst) == {}


class Payload:
    def __reduce__(self):
        return os.getcwd, ()


def index(shard):
    return f"{WEIGHTS}.index.json", json.dumps({"weight_map": {"weight": shard}}).encode()


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        (WEIGHTS, b"", "truncated"),
        (WEIGHTS, b"\xff" * 64, "Cannot read"),
        ("pytorch_model.bin", b"PK\x03\x04 cut short", "Cannot read"),
        ("pytorch_model.bin", {"weight": Payload()}, "not safe to unpickle"),
        ("pytorch_model.bin", [1], "not a state dict"),
        ("pytorch_model.bin", {"weight": torch.zeros(1).expand(2**20, 2**20)}, "claims the shape"),
        (f"{WEIGHTS}.index.json", b"{", "JSON"),
        (*index("../other.safetensors"), "outside its folder"),
        (*index("/other.safetensors"), "outside its folder"),
        (*index("absent.safetensors"), "missing"),
        ("notes.txt", b"", "has no model.safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_refused(name, content, reason, src, dst):
    src.mkdir()
    (src / name).write_bytes(content) if type(content) is bytes else torch.save(content, src / name)
    for command in check_checkpoint, lambda path: convert(path, dst):
        with pytest.raises(CheckpointError, match=reason):
            command(src)
    assert not dst.exists()


def test_hub_names_are_downloaded(src, monkeypatch):
    tiny_llama("nf4").save_pretrained(src)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"a/b": src}[name])
    assert check_checkpoint("a/b").routes
    with pytest.raises(CheckpointError, match="Hub"):
        check_checkpoint("a/c")


@pytest.mark.parametrize(
    "offered", [["model.safetensors", "pytorch_model.bin"], ["pytorch_model.bin"], []]
)
def test_one_copy_of_the_weights_is_downloaded(offered, src, monkeypatch):
    files = [*offered, "consolidated.safetensors", "original/model.safetensors", "onnx/model.onnx"]

    def download(name, **patterns):
        put(src, *filter_repo_objects(files, **patterns))
        return src

    src.mkdir()
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert list(contents(locate("org/name"))) == files[:1]


def test_one_layer_is_held_at_a_time(src, monkeypatch):
    tiny_llama("int8").save_pretrained(src)
    read, seen = reader.read_state_dict, []

    def spy(*args, **kwargs):
        assert all(earlier() is None for earlier in seen)
        reading = read(*args, **kwargs)
        seen.append(weakref.ref(reading.weight.data))
        return reading

    monkeypatch.setattr(reader, "read_state_dict", spy)
    assert check_checkpoint(src).ok and len(seen) == 14
