from pathlib import Path

import bitsandbytes.functional as F
import pytest
import torch
from safetensors.torch import load_file

import safeq
from safeq.weights import Format, QuantizedWeight
from tests.builders import lora_model, quantized_layer

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FOUR_BIT = ["nf4", "nf4_nested", "fp4", "fp4_nested"]


def stock(layer):
    """bitsandbytes' result. As one row: its CPU kernel misplaces scales that straddle rows."""
    state = layer.weight.quant_state
    shape, state.shape = state.shape, torch.Size([1, state.shape.numel()])
    try:
        with torch.compiler.set_stance("force_eager"):
            return F.dequantize_4bit(layer.weight.data, state).view(shape)
    finally:
        state.shape = shape


def assert_equals_stock(backend, layer):
    got, want = safeq.dequantize(layer), stock(layer)
    assert got.dtype == want.dtype
    assert torch.equal(got, want)
    backend.assert_ran("dequantize")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", FOUR_BIT)
def test_4bit_equals_bitsandbytes(backend, kind, dtype):
    backend.require(dtype)
    assert_equals_stock(
        backend, quantized_layer(kind, backend.device, shape=(136, 256), dtype=dtype)
    )


@pytest.mark.parametrize("blocksize", [32, 128, 256, 512, 1024, 2048, 4096])
def test_every_blocksize(backend, blocksize):
    layer = quantized_layer(
        "nf4_nested", backend.device, shape=(64, 192), dtype=torch.float32, blocksize=blocksize
    )
    assert_equals_stock(backend, layer)


@pytest.mark.parametrize("shape", [(37, 101), (3, 5), (33, 66), (1, 200), (65, 40)], ids=str)
def test_blocks_and_bytes_that_straddle_rows(backend, shape):
    backend.require_layout(shape[1])
    assert_equals_stock(
        backend, quantized_layer("fp4_nested", backend.device, shape=shape, dtype=torch.float16)
    )


@pytest.mark.parametrize("storage", DTYPES, ids=str)
def test_every_storage_dtype(backend, storage):
    assert_equals_stock(
        backend, quantized_layer("nf4", backend.device, dtype=torch.float16, quant_storage=storage)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(136, 256), (37, 101)], ids=str)
def test_int8_equals_bitsandbytes(backend, shape, dtype):
    backend.require_layout(shape[1])
    backend.require(dtype)
    layer = quantized_layer("int8", backend.device, shape=shape)
    want = F.int8_vectorwise_dequant(layer.weight.CB, layer.weight.SCB)
    assert torch.equal(safeq.dequantize(layer, dtype), want.to(dtype))
    backend.assert_ran("dequantize")


@pytest.mark.parametrize("layout", ["col32", "col_turing", "col_ampere"])
def test_tiled_int8_is_read_directly(backend, layout):
    backend.require_layout()
    golden = load_file(
        Path(__file__).parents[1] / "data" / "int8_layouts.safetensors", str(backend.device)
    )
    matrices = {
        key.removesuffix(".row"): value for key, value in golden.items() if key.endswith(".row")
    }
    assert len(matrices) == 9
    for name, matrix in matrices.items():
        scales = torch.rand(len(matrix), device=backend.device)
        form = Format("int8", *matrix.shape, torch.float32, layout=layout)
        weight = QuantizedWeight(form, golden[f"{name}.{layout}"].flatten(), scales)
        assert torch.equal(safeq.dequantize(weight), F.int8_vectorwise_dequant(matrix, scales)), (
            name
        )
    backend.assert_ran("dequantize")


def test_another_dtype_rounds_to_the_states_first(backend):
    layer = quantized_layer("nf4", backend.device, dtype=torch.float16)
    assert torch.equal(safeq.dequantize(layer, torch.float32), stock(layer).float())


def test_a_peft_layer_gives_its_base_weight(device):
    layer = lora_model("nf4", device).base_model.model.proj
    assert torch.equal(safeq.dequantize(layer), stock(layer.base_layer))


def test_a_bare_tensor_is_refused(device):
    with pytest.raises(TypeError, match="not Params4bit"):
        safeq.dequantize(quantized_layer("nf4", device).weight)


def test_an_integer_dtype_is_refused(device):
    with pytest.raises(TypeError, match="floating-point"):
        safeq.dequantize(quantized_layer("nf4", device), torch.int8)
