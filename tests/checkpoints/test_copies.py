"""`convert` changes only what it repairs, and leaves nothing behind when it cannot finish."""

import json
import os
import resource
import shutil
import signal

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from safeq.checkpoints import check_checkpoint, conversion, convert, copying
from safeq.cli import main
from safeq.errors import CheckpointError
from tests.builders import tiny_llama
from tests.checkpoints.saved import WEIGHTS, codes, contents, edit_json, rewrite, tiling

METADATA = {"format": "pt", "license": "kept"}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    tiny_llama("int8").save_pretrained(folder)
    return folder


@pytest.fixture
def tiled(clean, src):
    shutil.copytree(clean, src)
    save_file(rewrite(src, tiling("col_ampere", 3)), src / WEIGHTS, METADATA)
    return src


def assert_repaired(tensors, clean):
    torch.testing.assert_close(dict(tensors), load_file(clean / WEIGHTS), rtol=0, atol=0)


def test_a_sound_folder_is_copied_bit_for_bit(src, dst):
    tiny_llama("nf4_nested").save_pretrained(src, max_shard_size="20KB")
    assert convert(src, dst).findings == [] and contents(dst) == contents(src)


def test_every_other_file_and_the_metadata_stay(tiled, clean, dst):
    (tiled / "onnx" / "empty").mkdir(parents=True)
    save_file({"head.weight": torch.ones(2, 2, dtype=torch.int8)}, tiled / "model_head.safetensors")
    torch.save({"head.weight": torch.ones(2, 2)}, tiled / "pytorch_model_vision.bin")
    torch.save(range(3), tiled / "training_args.bin")
    for name in ".gitattributes", "notes.index.json", "onnx/model.safetensors", "serve.sh":
        (tiled / name).write_text(name)
    (tiled / "serve.sh").chmod(0o555)
    convert(tiled, dst)
    before, after = contents(tiled), contents(dst)
    assert before.pop(WEIGHTS) != after.pop(WEIGHTS) and after == before
    assert (dst / "onnx" / "empty").is_dir() and (dst / "serve.sh").stat().st_mode & 0o777 == 0o755
    assert safe_open(dst / WEIGHTS, "pt").metadata() == METADATA
    assert_repaired(load_file(dst / WEIGHTS), clean)


def test_further_copies_of_the_weights_are_repaired_too(tiled, clean, dst):
    torch.save(load_file(tiled / WEIGHTS), tiled / "pytorch_model.bin")
    for name in "step-5", "broken":
        (tiled / name).mkdir()
        shutil.copy(tiled / WEIGHTS, tiled / name)
    rewrite(tiled / "broken", lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.SCB"))
    report = convert(tiled, dst)
    assert_repaired(torch.load(dst / "pytorch_model.bin"), clean)
    assert_repaired(load_file(dst / "step-5" / WEIGHTS), clean)
    assert contents(dst / "broken") == contents(tiled / "broken")
    assert [f.where for f in report.findings if f.severity == "warning"] == [f"broken/{WEIGHTS}"]


def test_shards_keep_their_names_their_keys_and_their_index(tiled, clean, dst):
    tensors = {key: value.clone() for key, value in load_file(tiled / WEIGHTS).items()}
    places = {
        key: f"{'weights' if key.endswith('weight') else 'rest'}.safetensors" for key in tensors
    }
    for name in set(places.values()):
        save_file({k: v for k, v in tensors.items() if places[k] == name}, tiled / name, METADATA)
    (tiled / WEIGHTS).unlink()
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = dict(metadata=dict(total_size=size, total_parameters=7), weight_map=places, note="kept")
    (tiled / f"{WEIGHTS}.index.json").write_text(json.dumps(index))
    convert(tiled, dst)
    assert json.loads((dst / f"{WEIGHTS}.index.json").read_text()) == index
    assert_repaired({key: load_file(dst / name)[key] for key, name in places.items()}, clean)
    assert contents(dst).keys() == contents(tiled).keys() and check_checkpoint(dst).findings == []


def test_a_diffusers_pipeline(tiled, clean, dst, tmp_path):
    pipeline, name = tmp_path / "pipeline", "diffusion_pytorch_model.safetensors"
    part = shutil.copytree(tiled, pipeline / "transformer")
    (part / WEIGHTS).rename(part / name)
    edit_json(part / "config.json", lambda config: config.pop("model_type"))
    shutil.copytree(clean, pipeline / "text_encoder")
    parts = dict(_class_name="Pipeline", transformer=[], text_encoder=[], scheduler=[])
    (pipeline / "model_index.json").write_text(json.dumps(parts))
    assert {f.where.split("/")[0] for f in check_checkpoint(pipeline).findings} == {"transformer"}
    convert(pipeline, dst)
    assert contents(dst).keys() == contents(pipeline).keys()
    assert_repaired(load_file(dst / "transformer" / name), clean)
    assert codes(check_checkpoint(dst)) == {"not-compared"}


def test_one_file_keeps_its_name_and_metadata(tiled, clean, dst, tmp_path):
    file = (tiled / WEIGHTS).rename(tmp_path / "unet.safetensors")
    convert(file, dst)
    assert safe_open(dst / file.name, "pt").metadata() == METADATA
    assert_repaired(load_file(dst / file.name), clean)


def test_links_become_copies_unless_they_lead_back(tiled, dst, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "tokenizer.json").write_text("{}")
    links = dict(tokenizer=shared, file=shared / "tokenizer.json", here=tiled, up=tmp_path)
    for name, place in (links | dict(dangling=tmp_path / "gone")).items():
        (tiled / name).symlink_to(place)
    convert(tiled, dst)
    shutil.rmtree(shared)
    assert (dst / "tokenizer" / "tokenizer.json").read_text() == (dst / "file").read_text() == "{}"
    for name, place in dict(here=dst, up=tmp_path, dangling=tmp_path / "gone").items():
        assert (dst / name).resolve() == place


def test_a_pipe_is_refused(tiled, dst):
    os.mkfifo(tiled / "pipe")
    with pytest.raises(CheckpointError, match="pipe"):
        convert(tiled, dst)


@pytest.mark.parametrize("target", ["new/folder", "out.safetensors", "out.bin"])
def test_a_failing_write_gives_exit_2(target, tiled, tmp_path, capsys):
    """A limit on the size of files fails a write as a full disk does."""
    source, limits = (
        tiled / WEIGHTS if "." in target else tiled,
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        code = main(["convert", str(source), str(tmp_path / target)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 2 and "too large" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tiled]


def test_a_killed_runs_folder_is_removed_and_a_live_ones_is_not(tiled, tmp_path):
    with copying.staging(tmp_path / "live") as live:
        live.write_text("unfinished")
        # A copy is what a killed run leaves: the same files, and no lock on them.
        killed = shutil.copytree(live.parents[1], tmp_path / ".safeq-killed")
        (remote := tmp_path / ".safeq-remote" / "on-another-machine").mkdir(parents=True)
        report = convert(tiled, tmp_path / "new")
    found = {f.where: f.severity for f in report.findings if f.code == "leftover"}
    assert found == {str(killed): "repaired", str(remote.parent): "warning"}
    assert remote.exists() and not killed.exists()
    assert (tmp_path / "live").read_text() == "unfinished"


def test_sigterm_leaves_nothing_behind(tiled, tmp_path, monkeypatch):
    def terminated(*arguments):
        save_file(*arguments)
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(conversion, "save_file", terminated)
    with pytest.raises(SystemExit, match="143"):
        main(["convert", str(tiled), str(tmp_path / "new" / "folder")])
    assert list(tmp_path.iterdir()) == [tiled]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
