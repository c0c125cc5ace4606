"""Whether a block's real positions are blind to the padding up to its bucket."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from safeq.graphs import validation
from safeq.graphs.arguments import Arguments
from safeq.graphs.block import TOLERANCE, BlockGraphs, results_in


def is_invisible(
    graphs: BlockGraphs, arguments: Arguments, generator: torch.Generator, block: nn.Module
) -> bool:
    """Other padding must change no bit. The unpadded eager call shows if the length matters."""
    x, extras = arguments.x, arguments.extras
    batch, length, width = x.shape

    def real(y: torch.Tensor) -> torch.Tensor:
        y = y[:, :length].nan_to_num()
        for extra in extras:
            # A query that may see no key, as in left padding, gets whatever the kernel likes.
            if len(extra.dims) == 2 and extra.tensor.dtype == torch.bool:
                y = y * extra.tensor.any(3).any(1)[..., None]
        return y

    def replayed(hidden_states: torch.Tensor) -> torch.Tensor:
        (y, *_), _ = graphs.forward(hidden_states, extras)
        return y

    with validation.isolation(generator):
        start = generator.get_state()
        with_zeros = real(replayed(x))
        generator.set_state(start)
        noise = validation.noise(x.new_empty(batch, arguments.length - length, width))
        if not torch.equal(with_zeros, real(replayed(torch.cat([x, noise], 1)))):
            return False
        with _evaluating(block) if graphs.is_random else contextlib.nullcontext():
            if graphs.is_random:  # dropout's masks depend on the length
                with_zeros = real(graphs.run_eagerly(x, extras)[0])
            eager = results_in(arguments.call.run(x, *(extra.tensor for extra in extras)))[0]
        return validation.distance(with_zeros, real(eager)).item() <= TOLERANCE


@contextlib.contextmanager
def _evaluating(block: nn.Module) -> Iterator[None]:
    training = [module for module in block.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
