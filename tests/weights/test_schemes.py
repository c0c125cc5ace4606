"""The format interface: what every scheme promises, and what a new one gets for one row."""

import bitsandbytes as bnb
import pytest
import torch

import safeq
from safeq.weights import Format, dequantize, is_finite, quantize_nearest, row_range
from safeq.weights.bnb.write import packed_parameter
from safeq.weights.format import SCHEMES
from safeq.weights.rounding import requantize
from safeq.weights.schemes import FourBit


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "blocksize"), [((8, 128), 64), ((7, 99), 64), ((33, 257), 256)])
def test_quantizing_gives_bitsandbytes_bits(kind, double, shape, blocksize):
    values = torch.randn(shape, dtype=torch.bfloat16)
    data, state = bnb.functional.quantize_4bit(
        values, blocksize=blocksize, quant_type=kind, compress_statistics=double
    )
    weight = quantize_nearest([values], shape, kind, double, values.dtype, blocksize)
    assert torch.equal(weight.data, data.flatten())
    assert torch.equal(weight.scales, state.absmax)
    tables = [state.code]
    if double:
        tables += [state.state2.code, state.offset[None], state.state2.absmax]
    assert torch.equal(weight.tables, torch.cat(tables))


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
def test_rows_and_chunks_dequantize_as_the_whole_does(kind):
    weight = quantize_nearest([torch.randn(300, 128)], (300, 128), kind, True, torch.float32)
    whole = dequantize(weight, torch.float32)
    assert torch.equal(dequantize(weight, torch.float32, chunk=1000), whole)
    assert torch.equal(dequantize(row_range(weight, 5, 140), torch.float32), whole[5:140])


@pytest.mark.parametrize("kind", ["custom", "nf5"])
def test_a_kind_without_a_quantizer_is_refused_by_name(kind):
    with pytest.raises(ValueError, match=f"'{kind}'. Choose one of nf4, fp4, int8"):
        quantize_nearest([torch.randn(4, 64)], (4, 64), kind, False, torch.float32)


def test_one_row_in_the_table_adds_a_format(monkeypatch):
    codebook = torch.arange(-8.0, 8.0) / 8
    monkeypatch.setitem(SCHEMES, "linear", FourBit("Linear int4", codebook))
    codes, scales = torch.randint(16, (64, 128), dtype=torch.uint8), torch.rand(256) + 0.5
    form = Format("linear", 64, 128, torch.float32, blocksize=32)
    data = (codes[:, 0::2] << 4 | codes[:, 1::2]).flatten()
    weight = safeq.QuantizedWeight(form, data, scales, codebook)
    exact = (codebook[codes.long()].view(-1, 32) * scales[:, None]).view(64, 128)
    assert form.describe() == "Linear int4, single quant, blocksize 32"
    assert torch.equal(dequantize(weight, torch.float32), exact)

    moved = dequantize(requantize(weight, lambda _, values: values.add_(0.02)), torch.float32)
    assert float((moved - exact).mean()) == pytest.approx(0.02, rel=0.2)

    layer = bnb.nn.Linear4bit(128, 64, bias=False, compute_dtype=torch.float32)
    layer.weight = packed_parameter(weight)
    assert safeq.QuantizedWeight.from_layer(layer).format == form
    assert safeq.QuantizedWeight.from_state_dict(layer.state_dict()).format == form
    safeq.patch(layer)
    x = torch.randn(3, 128)
    torch.testing.assert_close(layer(x), x @ exact.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2], ids=str)
def test_is_finite(dtype):
    assert is_finite(torch.ones(5, 3).to(dtype)) and is_finite(torch.ones(0).to(dtype))
    for bad in torch.nan, torch.inf, -torch.inf:
        assert not is_finite(torch.tensor([1, bad, 2]).to(dtype))


def test_is_finite_sees_an_overflow_in_the_cast():
    assert is_finite(torch.tensor([1e5]), torch.bfloat16)
    assert not is_finite(torch.tensor([1e5]), torch.float16)
