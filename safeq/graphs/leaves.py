"""The leaves of the autograd graph that a capture differentiates."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from safeq.graphs.ledger import NotReplayable
from safeq.graphs.state import StateReader


@contextlib.contextmanager
def stand_ins(reader: StateReader) -> Iterator[dict[str, nn.Parameter]]:
    """Replace each trainable parameter by a new leaf on the same memory.

    The real ones carry hooks (DDP's, the user's) and gradient accumulators that belong to the
    caller's stream, which a capture must not touch.
    """
    trainable = {name: p for name, p in reader.parameters.items() if p.requires_grad}
    if any(type(parameter) is not nn.Parameter for parameter in trainable.values()):
        raise NotReplayable("the block trains a parameter of a special class")
    leaves = {id(parameter): nn.Parameter(parameter.data) for parameter in trainable.values()}
    places = [
        (module._parameters, key, parameter)
        for module in reader.root.modules()
        for key, parameter in module._parameters.items()
        if id(parameter) in leaves
    ]
    for table, key, parameter in places:
        table[key] = leaves[id(parameter)]
    try:
        yield {name: leaves[id(parameter)] for name, parameter in trainable.items()}
    finally:
        for table, key, parameter in places:
            table[key] = parameter


def reached_from(outputs: Sequence[torch.Tensor]) -> set[int]:
    nodes, stack = set(), [output.grad_fn for output in outputs]
    while stack:
        node = stack.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            stack += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}
