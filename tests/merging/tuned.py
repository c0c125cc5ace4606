"""A base and a trained adapter on disk, and the same merge in memory to compare with."""

import json
from dataclasses import dataclass
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import safeq
from safeq.merging.offline import merge_checkpoint
from tests.builders import quantization_config
from tests.checkpoints.saved import dense_model
from tests.experts.models import randomized

KINDS = {"nf4-double": "nf4_nested", "nf4": "nf4", "fp4-double": "fp4_nested", "fp4": "fp4"}


@dataclass
class Tuned:
    folder: Path
    model: peft.PeftModel

    def __post_init__(self):
        self.base, self.adapter = self.folder / "base", self.folder / "adapter"
        self.dst = self.folder / "dst"

    def arguments(self, *options):
        return ["merge", *map(str, (self.base, self.adapter, self.dst)), *options]

    def merge(self, **options):
        return merge_checkpoint(self.base, self.adapter, self.dst, **options)

    def assert_as_in_memory(
        self, trained_on=None, skip=(), trained_in=None, stock=False, **options
    ):
        """The same tensors under the same keys, and the same config."""
        training = dict(trained_on=trained_on, skip=skip, trained_in=trained_in, stock=stock)
        outcome = self.merge(**training, **options)
        expected = self.folder / "expected"
        safeq.merge(self.model, **options).save_pretrained(expected)
        ours, theirs = tensors_in(self.dst), tensors_in(expected)
        assert ours.keys() == theirs.keys()
        assert [key for key in ours if bits(ours[key]) != bits(theirs[key])] == []
        ours, theirs = config_in(self.dst), config_in(expected)
        for config in ours, theirs:  # several lists can leave the same layers dense
            config.get("quantization_config", {}).pop("llm_int8_skip_modules", None)
        assert ours == theirs
        return outcome


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.view(-1).view(torch.uint8).numpy().tobytes()


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def tuned(
    folder,
    dense=None,
    kind="nf4-double",
    *,
    saved_quantized=True,
    dtype=torch.bfloat16,
    skip=None,
    loading=None,
    tokens=None,
    saving=None,
    **lora,
):
    """`dense` is saved as the base, quantized to `kind` in training, and perhaps on disk too.

    `loading` goes to `from_pretrained`, `saving` to the adapter's `save_pretrained`, and `tokens`
    is the size that the embeddings are given.
    """
    dense, base, loading = dense or dense_model(), folder / "base", dict(loading or {})
    randomized(dense).to(dtype).save_pretrained(base, max_shard_size="100KB")
    cls = loading.pop("cls", type(dense))
    if kind is None:
        model = cls.from_pretrained(base, **loading)
    else:
        config = quantization_config(KINDS.get(kind, kind), dtype)
        config.llm_int8_skip_modules = skip
        options = dict(quantization_config=config, device_map="cpu")
        if saved_quantized:
            model = safeq.load(base, model_class=type(dense), **options)
            for path in base.iterdir():
                path.unlink()
            model.save_pretrained(base, max_shard_size="100KB")
        model = safeq.load(base, model_class=cls, **options, **loading)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    lora = dict(r=4, lora_alpha=8, target_modules="all-linear") | lora
    model = peft.get_peft_model(model, peft.LoraConfig(**lora))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter", **saving or {})
    return Tuned(folder, model)


def word_tokenizer(*extra, **special):
    words = ["<pad>", "<s>", "</s>", *extra]
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>")
    special = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>") | special
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), **special
    )
