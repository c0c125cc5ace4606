"""Whatever one does to one field, the weight is right or the error is ours."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import safeq
from safeq import QuantizedWeight, QuantStateError
from safeq.weights import current_weight
from tests.builders import exact_weight, quantized_layer, relative_error
from tests.weights.damage import edit, poison

seeded = settings(max_examples=300, derandomize=True, database=None, deadline=None)

JUNK = st.one_of(
    st.sampled_from([None, True, "nf4", "fp4", "float16", {}, 32, 64, 128, 256, 2**70]),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
    st.lists(st.sampled_from([-1, 0, 1, 96, 128, 2**62, 0.5, "96"]), max_size=3),
)
TENSOR_CHANGES = st.sampled_from(
    [
        *(lambda t, d=d: t.to(d) for d in (torch.half, torch.bfloat16, torch.float, torch.double)),
        lambda t: t.to(torch.complex64),
        lambda t: t.long(),
        lambda t: t.bool(),
        lambda t: t.reshape(-1)[: t.numel() // 2],
        lambda t: t.reshape(-1)[:-1],
        lambda t: t.reshape(-1).repeat(2),
        lambda t: t.reshape(1, -1, 1),
        lambda t: torch.stack([t, t], dim=-1)[..., 0],
        lambda t: t.to("meta"),
        # Among packed bytes a NaN is just other bytes, which nothing could notice.
        lambda t: t if t.dtype == torch.bfloat16 else poison(t.float().clone()),
        lambda t: None,
        lambda t: "text",
    ]
)
TENSORS = {
    "nf4": ["qs.absmax", "qs.code"],
    "fp4_nested": ["qs.absmax", "qs.code", "qs.offset", "qs.state2.absmax", "qs.state2.code"],
    "int8": ["weight.SCB", "weight.CB"],
}
METADATA = ["shape", "dtype", "blocksize", "quant_type"]


def assert_right_or_named(read, exact):
    try:
        weight = read()
    except QuantStateError as error:
        assert error.layer and error.field and error.remedy
    else:
        assert relative_error(safeq.dequantize(weight, torch.float32), exact) < 2**-7


@pytest.mark.parametrize("kind", TENSORS)
@seeded
@given(data=st.data())
def test_mutated_live_state(kind, data):
    layer = quantized_layer(kind)
    exact = exact_weight(layer)
    if data.draw(st.booleans(), label="validated before"):
        current_weight(layer)
    if kind == "int8" or data.draw(st.booleans()):
        edit(data.draw(st.sampled_from(TENSORS[kind])), data.draw(TENSOR_CHANGES))(layer)
    else:
        name = data.draw(st.sampled_from([*METADATA, "nested", "state2"]))
        edit(f"qs.{name}", data.draw(JUNK))(layer)
    assert_right_or_named(lambda: current_weight(layer), exact)


@pytest.mark.parametrize("kind", [*TENSORS, "nf4_bf16store"])
@seeded
@given(data=st.data())
def test_mutated_checkpoint(kind, data):
    layer = quantized_layer(kind)
    saved = layer.state_dict(prefix="proj.")
    key = data.draw(st.sampled_from(sorted(saved)))
    if "quant_state" in key and data.draw(st.integers(0, 3)):
        metadata = json.loads(bytes(saved[key].tolist()))
        name = data.draw(st.sampled_from(sorted(metadata.keys() - {"nested_offset"})))
        text = json.dumps(metadata | {name: data.draw(JUNK)})
        saved[key] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    elif data.draw(st.integers(0, 5)):
        saved[key] = data.draw(TENSOR_CHANGES)(saved[key])
    else:
        del saved[key]
    assert_right_or_named(
        lambda: QuantizedWeight.from_state_dict(saved, "proj", shape=(96, 128)), exact_weight(layer)
    )
