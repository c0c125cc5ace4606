"""Each causal architecture gives the ordinary result, on the fast path or off it."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.builders import relative_error
from tests.dedup.models import (
    assert_same,
    batch_of,
    counts,
    deduplicated,
    ragged,
    step,
    tiny,
    tiny_config,
)

FAST = ["llama", "mistral", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma3_text", "phi3", "gpt_oss"]


def calls_for(config):
    options = dict(output_router_logits=True) if hasattr(config, "output_router_logits") else {}
    with_holes = batch_of("...abcde", "...abcxy", ".qr.stu.", "mn......")
    return ragged() | options, with_holes | options | dict(use_cache=False)


@pytest.mark.parametrize("name", FAST)
def test_these_take_the_fast_path(name):
    stock = tiny(name)
    model = deduplicated(stock)
    for batch in calls_for(stock.config):
        assert_same(step(model, batch), step(stock, batch))
    assert (counts(model).calls, counts(model).distinct, counts(model).total) == (2, 44, 88)
    assert counts(model).on_rectangle.total() == 1 + (name == "gpt_oss")  # a label reads a hole


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - set(FAST)))
def test_every_other_architecture(name):
    try:
        with torch.device("meta"):
            size = tiny(name).num_parameters()
        stock = tiny(name) if size < 3e6 else pytest.skip("its config has other names for sizes")
        expected = [step(stock, batch) for batch in calls_for(stock.config)]
    except Exception as error:
        pytest.skip(f"the stock model does not run from a tiny config: {error!r:.100}")
    model = deduplicated(stock)
    assert expected[0][1].isfinite().all()
    for batch, results in zip(calls_for(stock.config), expected, strict=True):
        if results[1].isfinite().all():  # stock Gemma 3n's gradient at left padding is NaN
            assert_same(step(model, batch), results)


@pytest.mark.parametrize("planes", [3, 4])
def test_positions_in_several_dimensions_as_for_images(planes):
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[1, 1, 0])
    stock = tiny("qwen3_5_text", rope_parameters=rope)
    model, positions = deduplicated(stock), torch.arange(14).repeat(planes, 4, 1)
    positions[-2, 1, 3:] += 2  # so this row shares only three tokens, and not nine
    batch = ragged() | dict(position_ids=positions)
    assert_same(step(model, batch), step(stock, batch))
    assert counts(model).distinct == 26 + 6


def multimodal(name, **vision):
    text = tiny_config(f"{name}_text").to_dict()
    sizes = dict(hidden_size=16, intermediate_size=16, patch_size=2) | vision
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=sizes)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def test_a_multimodal_model_shares_the_prefixes_of_text():
    stock = multimodal("gemma3", num_hidden_layers=1, num_attention_heads=2, image_size=32)
    model = deduplicated(stock)
    for batch in *calls_for(stock.config), batch_of("abcdefgh", "ijklmnop"):
        assert_same(step(model, batch), step(stock, batch))
    assert (counts(model).distinct, counts(model).ordinary.total()) == (44, 1)


def test_rows_with_other_images_share_nothing():
    stock = multimodal("qwen3_5", depth=1, num_heads=2, out_hidden_size=64)
    stock.config.image_token_id = ord("I")
    model, batch = deduplicated(stock), batch_of("abIIIIcdefgh", "abIIIIcd....", "abIIIIc.....")
    batch["mm_token_type_ids"] = (batch["input_ids"] == ord("I")).int()
    batch |= dict(pixel_values=torch.randn(48, 24), image_grid_thw=torch.tensor([[1, 4, 4]] * 3))
    for each in batch, ragged():
        assert_same(step(model, each), step(stock, each))
    assert counts(model).distinct == 27 + 26 and not counts(model).ordinary


def test_a_soft_cap_that_only_large_scores_reach_is_applied():
    stock = tiny("gemma2", "eager", attn_logit_softcapping=1.0)
    model = deduplicated(stock)
    step(model, ragged())
    with torch.no_grad():
        for each in model, stock:
            each.model.layers[0].self_attn.q_proj.weight *= 30
    assert_same(step(model, ragged()), step(stock, ragged()))
    assert counts(model).on_rectangle == {"attention has the option softcap": 2}


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
def test_the_returned_cache_continues_the_rows(name):
    stock, batch = tiny(name), batch_of("...abcdefgh", "...abcdexyz", "pqrstuvwxyz")
    model, following = deduplicated(stock), batch_of("ab", "cd", "ef")
    mask = torch.cat([batch["attention_mask"], following["attention_mask"]], 1)

    def continued(each):
        cache = each(**batch).past_key_values
        return each(following["input_ids"], mask, past_key_values=cache).logits

    with torch.no_grad():
        assert relative_error(continued(model), continued(stock)) < 1e-5
    assert counts(model).calls == 1


@torch.no_grad()
def test_hidden_states_and_router_logits_are_right_at_every_position():
    stock = tiny("qwen3_moe")
    model, asked = deduplicated(stock), dict(output_hidden_states=True, output_router_logits=True)
    ours, theirs = (each(**ragged(), **asked) for each in (model, stock))
    assert ours.keys() == theirs.keys() and counts(model).distinct == 26 + 6
    assert_same(*((o.aux_loss, *o.hidden_states, *o.router_logits) for o in (ours, theirs)))


def test_a_bare_stack_keeps_its_padding_and_returns_tuples():
    stock = tiny().model
    model, (ids, mask, _) = deduplicated(stock), ragged().values()
    ours, theirs = (each(ids, mask, use_cache=False, return_dict=False) for each in (model, stock))
    assert type(ours) is tuple and counts(model).distinct == 26 + 6
    assert_same(ours, theirs)


@pytest.mark.parametrize("padding", [0, 5])
def test_a_classifier_reads_the_token_that_its_config_names(padding):
    """With another padding id than the batch's, it reads the last column."""
    config = tiny_config("llama", pad_token_id=padding)
    stock = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model, batch = deduplicated(stock), ragged() | dict(labels=torch.tensor([0, 1, 1, 0]))
    assert_same(step(model, batch), step(stock, batch))
    assert counts(model).distinct == 26 + 3 * bool(padding)
