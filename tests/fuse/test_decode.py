"""The lean decode step gives the ordinary one's results, whatever the model does in between."""

import pytest
import torch
from transformers.cache_utils import Cache, DynamicLayer

from safeq.fuse import decode
from tests import builders
from tests.fuse.blocks import as_on_a_gpu, assert_close, counted, dense_model, patch


class Written(DynamicLayer):
    """Has room for the next token, and holds NaN there."""

    def __init__(self, layer):
        super().__init__()
        pad = torch.full_like(layer.keys[:, :, :1], torch.nan)
        self.keys, self.values = (torch.cat([t, pad], 2) for t in (layer.keys, layer.values))
        self.is_initialized, self.length = True, layer.keys.shape[2]
        self.position = torch.tensor(self.length)

    def update(self, key, value, *args, **kwargs):
        decode.write_cache(self.keys, self.values, self.position, key, value)
        return self.keys, self.values

    def get_seq_length(self):
        return self.length


@pytest.mark.parametrize(
    ("name", "norms", "sums"), [("llama", 1, 4), ("qwen3", 5, 4), ("olmo2", 8, 1)]
)
@torch.no_grad()
def test_the_residual_and_the_write_join_their_neighbours(name, norms, sums):
    model, ids = dense_model(name).eval(), builders.token_batch()["input_ids"]
    cache = model(ids[:, :-1], use_cache=True).past_key_values
    written = Cache(layers=list(map(Written, cache.layers)))
    stock = model(ids[:, -1:], past_key_values=cache).logits
    patch(model)
    with as_on_a_gpu(), counted() as counts, decode.lean_step():
        ours = model(ids[:, -1:], past_key_values=written).logits
    assert counts == dict(rms_norm=norms, add_rms_norm=sums, rope_write=2, gate=2)
    assert_close([ours], [stock])
    for layer, expected in zip(written.layers, cache.layers, strict=True):
        assert_close([layer.keys, layer.values], [expected.keys, expected.values])


@torch.no_grad()
def test_what_is_held_runs_before_anything_else():
    model, ids = dense_model().eval(), builders.token_batch(shape=(2, 1))["input_ids"]
    stock, (first, second) = model(ids).logits, torch.randn(2, 2, 1, 8)
    expected = first + second
    patch(model)
    with as_on_a_gpu(), counted() as counts, decode.lean_step():
        ours = model(ids).logits  # with an ordinary cache
        edited = first + second
        first.zero_()
        last = first + second
    assert (counts["rope"], counts["rope_write"]) == (2, 0)
    assert_close([ours, edited, last], [stock, expected, second])


@torch.no_grad()
def test_attention_declines_what_its_kernel_does_not_take():
    q, keys = torch.randn(2, 4, 1, 16).half(), torch.randn(2, 2, 9, 16).half()
    mask = torch.ones(2, 1, 1, 9, dtype=torch.bool)
    assert decode.attend(q, keys, keys, mask, None) is None  # on a CPU
    with as_on_a_gpu():
        expected = torch.nn.functional.scaled_dot_product_attention(q, keys, keys, enable_gqa=True)
        assert_close([decode.attend(q, keys, keys, mask, None)], [expected.transpose(1, 2)], 1e-3)
        assert decode.attend(q.float(), keys.float(), keys.float(), mask, None) is None
        assert decode.attend(q, keys, keys[..., :8], mask, None) is None
        assert decode.attend(q, keys, keys, mask.half(), None) is None
        assert decode.attend(q, keys, keys, mask.expand(2, 4, 1, 9), None) is None
