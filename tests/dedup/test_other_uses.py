"""Programs that do more with a language model than predict its labels."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.dedup.models import assert_same, batch_of, counts, deduplicated, gradients, ragged, tiny

IDS, MASK, _ = ragged().values()


def from_the_decoder(model):
    return model.model(IDS, MASK).last_hidden_state


def without_a_head(model):
    model.lm_head = nn.Identity()
    return model(IDS, MASK).logits


def before_the_head(model):
    seen = []
    model.lm_head.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(IDS, MASK)
    return seen[0]


def after_the_decoder(model):
    seen = []
    model.model.register_forward_hook(lambda _, args, output: seen.append(output[0]))
    model(IDS, MASK)
    return seen[0]


def under_another_head(model):
    torch.manual_seed(0)
    tagger = transformers.LlamaForTokenClassification(model.config).eval()
    tagger.model = model.model
    return tagger(IDS, MASK).logits


@pytest.mark.parametrize(
    "states",
    [from_the_decoder, without_a_head, before_the_head, after_the_decoder, under_another_head],
)
@torch.no_grad()
def test_an_embedding_may_pool_the_padding(states):
    stock = tiny()
    model = deduplicated(stock)
    assert_same([states(model)], [states(stock)])
    assert counts(model).distinct == 26 + 6


@pytest.mark.parametrize("source", ["attention", "module"])
def test_equal_rows_get_their_own_dropout(source):
    model = deduplicated(tiny(attention_dropout=0.3 * (source == "attention")))
    model.model.layers[0].mlp.act_fn = nn.Dropout(0.3 * (source == "module"))
    twice = batch_of(*["abcdefgh", "abcd...."] * 2)
    first, second = model.train()(**twice).logits[:, 3].chunk(2)
    assert ((first - second).norm(dim=1) > 1e-2).all()
    model.eval()(**twice)
    assert (counts(model).calls, counts(model).distinct) == (2, 24 + 8)


@pytest.mark.parametrize("all_layers", [False, True])
def test_both_passes_of_gradcache_draw_the_same_dropout(all_layers):
    model, results = deduplicated(tiny(attention_dropout=0.3)).train(), []
    for has_gradients in False, True:
        torch.manual_seed(0)
        with torch.set_grad_enabled(has_gradients):
            results.append(model.model(IDS, MASK, output_hidden_states=all_layers)[0])
    assert torch.equal(*results)


def test_a_hidden_state_gets_its_gradient_at_each_position():
    def attributions(model):
        outputs = model(**ragged(), output_hidden_states=True)
        return torch.autograd.grad(outputs.loss, outputs.hidden_states)

    stock = tiny()
    assert_same(attributions(deduplicated(stock)), attributions(stock))


def test_a_jacobian_in_one_backward_pass():
    def jacobian(model):
        values, weight = model(IDS, MASK).logits[:, 3, 0], model.model.embed_tokens.weight
        return torch.autograd.grad(values, weight, torch.eye(4), is_grads_batched=True)

    stock = tiny(attention="eager")
    model = deduplicated(stock)
    assert_same(jacobian(model), jacobian(stock))
    assert counts(model).calls == 1


def test_checkpoints_around_the_whole_model():
    def step(model):
        def loss():
            return model(IDS, MASK, use_cache=False).logits[MASK.bool()].square().mean()

        sum(checkpoint(loss, use_reentrant=False) for _ in range(2)).backward()
        return [gradients(model)]

    stock = tiny().train()
    model = deduplicated(stock)
    assert_same(step(model), step(stock))
    assert counts(model).calls and not counts(model).ordinary


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_trainers_own_distillation_loss(is_masked):
    def compute_loss(student, teacher):
        outputs = student(**ragged())
        with torch.no_grad():
            target = teacher(**ragged()).logits
        distance = (outputs.logits - target).square().mean(-1)
        loss = outputs.loss + (distance * (MASK | (not is_masked))).mean()
        student.zero_grad()
        loss.backward()
        return loss, gradients(student)

    stock = tiny().train(), tiny()
    student, teacher = map(deduplicated, stock)
    for _ in range(2):
        assert_same(compute_loss(student, teacher), compute_loss(*stock))
    assert counts(student).distinct == 26 + 6 * (not is_masked)
    assert counts(teacher).distinct == 2 * (26 + 6)
