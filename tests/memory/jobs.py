"""Models with and without a budget, and the steps that they take."""

import torch

import safeq
from tests.graphs.models import adapted, base_model, blocks, gradients, padded_batch, wrapper_of


def model_with(device, memory, *args, reentrant=False, graphs=False, lora=None, **config):
    model = adapted(base_model(device, *args, **config), lora)
    safeq.patch(model, memory=memory, graphs=graphs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


def budget_counts_of(model):
    return wrapper_of(model).features.counters.memory


def loss_of(model, length, seed=0):
    return model(**padded_batch(model.device, (length, length - 1), seed=seed)).loss


def train(model, steps, optimizer=None):
    """Each step is a length, or several for passes before one backward pass.

    Returns how many blocks each step recomputed, and the gradients at the end.
    """
    torch.manual_seed(1)
    runs, recomputed = [], []
    hooks = [
        block.input_layernorm.register_forward_pre_hook(lambda *_: runs.append(1))
        for block in blocks(model)
    ]
    for seed, lengths in enumerate(steps):
        lengths = lengths if isinstance(lengths, tuple) else (lengths,)
        loss = sum(loss_of(model, length, seed) for length in lengths)
        runs.clear()
        loss.backward()
        recomputed.append(len(runs))
        if optimizer:
            optimizer.step()
            optimizer.zero_grad(set_to_none=seed < len(steps) - 1)
    for hook in hooks:
        hook.remove()
    trained = [p.detach().flatten() for p in model.parameters() if p.requires_grad]
    return recomputed, torch.cat([gradients(model), *trained])
