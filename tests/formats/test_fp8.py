"""FP8 checkpoints load as their 16-bit twins do."""

import pytest
import torch
import transformers
from transformers.core_model_loading import ConversionOps

import safeq
from safeq.weights import layers_and_stacks
from tests.builders import TINY_SIZES, quantization_config
from tests.checkpoints.saved import dense_model
from tests.experts.models import logits, packed_names, randomized
from tests.formats.published import FP8_CONFIG, fp8, publish, stock_dequantized


def assert_same_bits(model, expected):
    ours, theirs = model.state_dict(), expected.state_dict()
    assert any(layers_and_stacks(model)) and ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert ours[key].dtype == tensor.dtype and torch.equal(ours[key], tensor), key
    configs = [each.config.quantization_config.to_dict() for each in (model, expected)]
    assert configs[0] == configs[1]


def assert_loads_as_its_twin(checkpoint, **options):
    model, twin = (
        safeq.load(folder, device_map="cpu", **options)
        for folder in (checkpoint.folder, checkpoint.dense)
    )
    assert_same_bits(model, twin)
    return model


def test_stock_reads_the_test_checkpoint_as_its_writer_meant(published):
    found = stock_dequantized(published("fp8").folder).state_dict()
    for name, expected in published("fp8").oracle().state_dict().items():
        assert torch.equal(found[name], expected), name


@pytest.mark.parametrize(
    ("case", "kind"), [("fp8", None), ("fp8", "fp4"), ("fp8", "int8"), ("fp8 experts", None)]
)
def test_it_gets_the_bits_of_the_dequantized_checkpoint(case, kind, published, tmp_path):
    config = kind and quantization_config(kind)
    model = assert_loads_as_its_twin(published(case), quantization_config=config)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(safeq.load(tmp_path, device_map="cpu")), logits(model))


def test_a_skipped_layer_is_dense(published):
    config = quantization_config("nf4")
    config.llm_int8_skip_modules = ["experts", "q_proj"]
    model = assert_loads_as_its_twin(published("fp8 experts"), quantization_config=config)
    assert len(packed_names(model)) == 6


def one_scale(key, matrix):
    saved, values = fp8(key, matrix, matrix.shape)
    return saved | {f"{key}_scale_inv": saved[f"{key}_scale_inv"].view(())}, values


def exponents(key, matrix):
    """MXFP8: a byte for each 32 values, which is the exponent of their scale plus 127."""
    powers = (matrix.view(len(matrix), -1, 32).abs().amax(-1) / 448).log2().ceil()
    spread = powers.exp2().repeat_interleave(32, 1)
    values = (matrix / spread).to(torch.float8_e4m3fn)
    saved = {key: values, f"{key}_scale_inv": (powers + 127).to(torch.uint8)}
    return saved, values.float() * spread


@pytest.mark.parametrize(("quantize", "block"), [(one_scale, None), (exponents, [1, 32])])
def test_other_scales(quantize, block, tmp_path):
    config = FP8_CONFIG | {"weight_block_size": block}
    assert_loads_as_its_twin(publish(dense_model(), tmp_path, r"proj\.weight$", quantize, config))


@pytest.mark.skipif(
    not hasattr(ConversionOps, "supports_many_to_many"), reason="needs a later transformers"
)
def test_a_weight_that_transformers_splits(tmp_path):
    config = transformers.AutoConfig.for_model("nomic_bert", **TINY_SIZES | {"head_dim": 16})
    model = randomized(transformers.AutoModel.from_config(config))
    checkpoint = publish(model, tmp_path, r"(Wqkv|fc\d+)\.weight$", fp8, FP8_CONFIG)
    loaded = assert_loads_as_its_twin(checkpoint)
    assert any("k_proj" in name for name in packed_names(loaded))
