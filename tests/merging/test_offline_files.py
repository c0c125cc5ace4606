"""What `safeq merge` puts beside the weights, what it refuses, and its care for the folders."""

import json
import os
import resource
import shutil
import signal

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

from safeq.checkpoints.shards import Shards
from safeq.cli import main
from tests.builders import VOCABULARY
from tests.checkpoints.saved import contents, dense_model, edit_json, put, rewrite
from tests.merging.tuned import Tuned, config_in, tensors_in, tuned, word_tokenizer

ADAPTER, CONFIG = "adapter_model.safetensors", "adapter_config.json"
LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    job = tuned(tmp_path_factory.mktemp("tuned"), dense_model(num_hidden_layers=1))
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "the base's"
    tokenizer.save_pretrained(job.base)
    return job


@pytest.fixture
def job(original, tmp_path):
    shutil.copytree(original.folder, tmp_path, dirs_exist_ok=True)
    return Tuned(tmp_path, None)


def test_the_command_tells_its_base_its_progress_and_the_share_kept(job, capsys):
    (job.base / "LICENSE").write_text("terms")
    (job.base / "README.md").write_text("about the base")
    before = contents(job.folder)
    assert main(job.arguments("--dtype", "float32")) == 0
    out, err = capsys.readouterr()
    assert f"Base: {job.base}, as it is saved: NF4, double quant" in out
    assert "Kept 100.0% of the adapter" in out and "Merging: 100%" in err
    written = contents(job.dst)
    assert set(written) - set(contents(job.base)) == set()
    for name in written.keys() - {"config.json", "model.safetensors"} | {"LICENSE", "README.md"}:
        assert written[name] == before[f"base/{name}"]
    assert config_in(job.dst)["dtype"] == "float32"
    shutil.rmtree(job.dst)
    assert contents(job.folder) == before


def test_a_trainers_checkpoint_with_its_own_tokenizer(job):
    tokenizer = word_tokenizer("<end>", eos_token="<end>")
    tokenizer.chat_template = {"default": "für {{ messages }}", "tool_use": "tools"}
    tokenizer.save_pretrained(job.adapter)
    (job.base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    for name in "optimizer.pt", "training_args.bin", "trainer_state.json", "train.py":
        (job.adapter / name).write_text("of the training")
    assert job.merge().tokenizer == f"from {job.adapter}"
    loaded = transformers.AutoTokenizer.from_pretrained(job.dst)
    assert loaded.eos_token == "<end>" and loaded.chat_template == tokenizer.chat_template
    assert config_in(job.dst)["eos_token_id"] == 3
    assert set(config_in(job.dst, "generation_config.json")["eos_token_id"]) == {2, 3}
    assert not any(b"of the training" in content for content in contents(job.dst).values())
    assert not list(job.dst.glob("adapter*"))


def test_a_template_in_the_adapters_tokenizer_config_wins(job):
    word_tokenizer().save_pretrained(job.adapter)
    path = job.adapter / "tokenizer_config.json"
    path.write_text(
        json.dumps(config_in(job.adapter, path.name) | {"chat_template": "ours"}), "utf-16"
    )
    job.merge()
    assert transformers.AutoTokenizer.from_pretrained(job.dst).chat_template == "ours"


def test_new_tokens_without_their_tokenizer_get_a_warning(tmp_path):
    job = tuned(tmp_path, dense_model(num_hidden_layers=1), None, tokens=VOCABULARY + 1)
    assert "no tokenizer is saved beside it" in str(job.merge())


def test_a_padding_token_without_an_embedding_stays_out_of_the_config(job):
    words = [f"word{number}" for number in range(VOCABULARY)]
    word_tokenizer(*words, pad_token=words[-1]).save_pretrained(job.adapter)
    job.merge()
    assert transformers.AutoModelForCausalLM.from_pretrained(job.dst).config.pad_token_id == 0


def test_names_on_the_hub(job, monkeypatch):
    def download(name, allow_patterns, ignore_patterns):
        repository, cached = job.folder / name.removeprefix("someone/"), job.folder / "hub" / name
        for file in huggingface_hub.utils.filter_repo_objects(
            contents(repository), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (cached / file).parent.mkdir(parents=True, exist_ok=True)
            (cached / file).unlink(missing_ok=True)
            (cached / file).symlink_to(repository / file)
        return cached

    put(job.base, "1_Pooling/config.json", "README.md")
    wanted = contents(job.base).keys()
    put(job.base, "consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(job.folder)
    (job.folder / "someone").mkdir()
    assert main(["merge", "someone/base", "someone/adapter", str(job.dst)]) == 0
    assert contents(job.dst).keys() == contents(job.folder / "hub/someone/base").keys() == wanted
    assert not any(path.is_symlink() for path in job.dst.rglob("*"))


def configured(**settings):
    return lambda job: edit_json(job.adapter / CONFIG, lambda config: config.update(settings))


def with_tensors(change):
    return lambda job: rewrite(job.adapter, change, ADAPTER)


def renamed(old, new):
    def change(tensors):
        for key in list(tensors):
            tensors[key.replace(old, new)] = tensors.pop(key)

    return with_tensors(change)


def base_with(**settings):
    return lambda job: edit_json(job.base / "config.json", lambda config: config.update(settings))


def beside(**settings):
    def save(job):
        (job.adapter / "config.json").write_text(json.dumps(config_in(job.base) | settings))

    return save


def in_a_subfolder(job):
    moved = job.adapter.rename(job.folder / "checkpoint-500")
    job.adapter.mkdir()
    moved.rename(job.adapter / moved.name)


def swapped(job):
    job.base, job.adapter = job.adapter, job.base


LONGER = {"base_model.model.model.embed_tokens.weight": torch.ones(VOCABULARY + 1, 64)}
REFUSED = {
    "no place": (
        1,
        "layers.7.self_attn.q_proj",
        renamed("0.self_attn.q_proj", "7.self_attn.q_proj"),
    ),
    "a stray tensor": (
        1,
        "v_head.weight",
        with_tensors(lambda t: t.update({"v_head.weight": torch.ones(1)})),
    ),
    "compiled": (1, "_orig_mod", renamed("model.layers", "_orig_mod.model.layers")),
    "half a pair": (1, "q_proj", with_tensors(lambda t: t.pop(f"{LAYER}.lora_B.weight"))),
    "no magnitude": (1, "lora_magnitude_vector", configured(use_dora=True)),
    "another rank": (1, "asks for [8, ", configured(r=8)),
    "NaN": (1, "NaN", with_tensors(lambda t: t[f"{LAYER}.lora_A.weight"].fill_(torch.nan))),
    "no new rows": (1, "lm_head.weight", with_tensors(lambda t: t.update(LONGER))),
    "no copy": (1, "lm_head", configured(modules_to_save=["lm_head"])),
    "PiSSA": (1, "pissa", configured(init_lora_weights="pissa")),
    "aLoRA": (1, "ALora", configured(alora_invocation_tokens=[5], task_type="CAUSAL_LM")),
    "replication": (1, "layer_replication", configured(layer_replication=[[0, 1], [0, 1]])),
    "another method": (
        1,
        "IA3",
        lambda job: (job.adapter / CONFIG).write_text('{"peft_type": "IA3"}'),
    ),
    "an unknown option": (1, "use_a_later_variant", configured(use_a_later_variant=True)),
    "NaN as alpha": (1, "lora_alpha is nan", configured(lora_alpha=torch.nan)),
    "NaN in a pattern": (1, "alpha_pattern", configured(alpha_pattern={"q_proj": torch.nan})),
    "a broken pattern": (1, "rank_pattern holds '*.q'", configured(rank_pattern={"*.q": 4})),
    "a broken target": (1, "target_modules holds", configured(target_modules="(q_proj")),
    "another model's config": (1, "describes another model", beside(model_type="bert")),
    "a bad setting beside it": (1, "cannot build", beside(hidden_act="none")),
    "NaN beside it": (1, "rms_norm_eps holds NaN", beside(rms_norm_eps=torch.nan)),
    "endless labels": (2, "num_labels", base_with(num_labels=10**8)),
    "endless layers": (2, "hold 1 layers", base_with(num_hidden_layers=900)),
    "an unknown method": (1, "'NEW'", configured(peft_type="NEW")),
    "another quantizer": (1, "gptq", base_with(quantization_config={"quant_method": "gptq"})),
    "code of its own": (
        1,
        "runs no code",
        base_with(model_type="own", auto_map={"AutoModel": "a.B"}),
    ),
    "damage": (
        1,
        "up_proj",
        lambda job: rewrite(job.base, lambda t: t.pop("model.layers.0.mlp.up_proj.weight.absmax")),
    ),
    "no config": (2, CONFIG, lambda job: (job.adapter / CONFIG).unlink()),
    "truncated": (2, ADAPTER, lambda job: os.truncate(job.adapter / ADAPTER, 999)),
    "a trainer's output": (2, "checkpoint-500", in_a_subfolder),
    "swapped": (2, "BASE comes first", swapped),
    "inside": (2, "is inside", lambda job: setattr(job, "dst", job.adapter / "merged")),
    "existing": (2, "already exists", lambda job: job.dst.mkdir()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_before_anything_is_written(name, job, capsys, monkeypatch):
    code, cause, spoil = REFUSED[name]
    spoil(job)
    monkeypatch.setattr("safeq.checkpoints.copying.staging", None)
    assert main(job.arguments()) == code
    assert cause in capsys.readouterr().err


def test_options_that_contradict_the_base(job, tmp_path, capsys):
    assert main(job.arguments("--trained-on", "fp4")) == 2
    assert "quantized already, as nf4-double" in capsys.readouterr().err
    dense = tuned(tmp_path / "dense", dense_model(num_hidden_layers=1), None)
    assert main(dense.arguments("--quantized")) == 2
    assert "needs --trained-on" in capsys.readouterr().err
    for entry, cause in ("vison_tower", "vison_tower matches no module"), ("(", "broken"):
        assert (
            main(dense.arguments("--trained-on", "nf4", "--skip", "q_proj", "--skip", entry)) == 2
        )
        assert cause in capsys.readouterr().err


def test_a_bias_that_has_no_place(tmp_path, capsys):
    assert main(tuned(tmp_path, dense_model(num_hidden_layers=1), lora_bias=True).arguments()) == 1
    assert "no bias to hold it" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "cause"), [(1e5, "overflows"), (torch.nan, "NaN")])
def test_a_value_that_the_result_cannot_hold_leaves_nothing(value, cause, job, capsys):
    rewrite(job.base, lambda tensors: tensors["lm_head.weight"][-1].fill_(value))
    assert main(job.arguments("--dtype", "float16")) == 1
    err = capsys.readouterr().err
    assert cause in err and "lm_head.weight" in err
    assert sorted(os.listdir(job.folder)) == ["adapter", "base"]


def test_an_untrained_adapter_is_merged_with_a_warning(job):
    rewrite(job.adapter, lambda ts: [t.zero_() for key, t in ts.items() if "_B" in key], ADAPTER)
    outcome = job.merge(quantized=True)
    assert outcome.kept is None and "untrained-adapter" in str(outcome)
    torch.testing.assert_close(tensors_in(job.dst), tensors_in(job.base), rtol=0, atol=0)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_files_do_not_depend_on_the_number_of_threads(quantized, job):
    threads, written = torch.get_num_threads(), []
    try:
        for count in 1, 4:
            torch.set_num_threads(count)
            job.dst = job.folder / str(count)
            written.append((job.merge(quantized=quantized).kept, contents(job.dst)))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert written[0] == written[1]


def test_a_full_disk_leaves_nothing(job, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        code = main(job.arguments())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 2 and "Cannot write" in capsys.readouterr().err
    assert sorted(os.listdir(job.folder)) == ["adapter", "base"]


def test_sigterm_leaves_nothing(job, monkeypatch):
    monkeypatch.setattr(Shards, "finish", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        main(job.arguments())
    assert sorted(os.listdir(job.folder)) == ["adapter", "base"]


def test_shards_hold_tensors_of_any_size_and_number(tmp_path):
    tensors = {
        "bytes": torch.arange(3, dtype=torch.uint8),
        "scalar": torch.tensor(2.0),
        "halves": torch.randn(3, 1).bfloat16(),
        "empty": torch.ones(0, 4),
        "ünïcode": torch.arange(6).view(2, 3).T,
        **{f"{'long.' * 20}{number}": torch.randn(2) for number in range(1000)},
    }
    shards, places = Shards(tmp_path), {}
    for key, tensor in tensors.items():
        places[key] = shards.reserve({key: tensor.to("meta")}) or shards.add({key: tensor})
    for key in reversed(places):
        if places[key]:
            places[key].fill(tensors[key].flatten().split(2))
    shards.finish()
    torch.testing.assert_close(tensors_in(tmp_path), tensors, rtol=0, atol=0)
    index = config_in(tmp_path, "model.safetensors.index.json")
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    for name in set(index["weight_map"].values()):
        assert all(index["weight_map"][key] == name for key in load_file(tmp_path / name))
