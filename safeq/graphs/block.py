"""One block at one shape: a forward graph, and a graph that recomputes and differentiates."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from safeq.graphs import validation
from safeq.graphs.arguments import Arguments, Extra, load_padded
from safeq.graphs.host_access import refusing_host_access
from safeq.graphs.ledger import NotReplayable
from safeq.graphs.state import StateReader
from safeq.graphs.workspace import Workspace
from safeq.private.torch import split_like, tree_flatten, tree_unflatten

# Both sides launch the same kernels, but attention's backward sums in no fixed order.
TOLERANCE = 2e-2


class BlockGraphs:
    """Building it runs the call eagerly, captures it, and checks the replay against that run."""

    def __init__(
        self, reader: StateReader, arguments: Arguments, workspace: Workspace, guarded: bool
    ) -> None:
        self._workspace, self._recorder = workspace, workspace.recorder
        self._needs_dx = arguments.x.requires_grad
        self.hides_padding: bool | None = None  # its first padded call decides
        self.is_random = True  # until the eager run has shown otherwise
        reader.require_device(arguments.x.device)
        with validation.isolation(self._recorder.generator):
            x, length = arguments.x, arguments.length
            self._x = workspace.buffer("x", (len(x), length, x.shape[2]), x.dtype)
            self._dx = workspace.buffer("result", self._x.shape, x.dtype)
            self._extras = [
                workspace.buffer(extra.role, extra.shape_at(length), extra.tensor.dtype)
                for extra in arguments.extras
            ]
            self._capture_and_check(reader, arguments, guarded)

    def forward(self, x: torch.Tensor, extras: Sequence[Extra]) -> torch.Tensor:
        with self._workspace.lock:
            self._load(x, extras)
            self._run_forward()
            return _unpadded(self._y, x)

    def backward(
        self, x: torch.Tensor, extras: Sequence[Extra], dy: torch.Tensor, random_state: Any
    ) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
        """The gradients of x and of the parameters in `trained`."""
        with self._workspace.lock:
            self._load(x, extras)
            load_padded(self._dy, dy, (1,))
            if random_state is None:
                self._run_backward()
            else:  # the recomputation draws the forward pass's dropout masks again
                generator = self._recorder.generator
                resumed = generator.get_state()
                generator.set_state(random_state)
                try:
                    self._run_backward()
                finally:
                    generator.set_state(resumed)
            gradients: list[torch.Tensor] = []
            for flat, like in self._gradients:
                gradients += split_like(flat.clone(), like)
            return _unpadded(self._dx, x) if self._needs_dx else None, gradients

    def run_eagerly(self, arguments: Arguments) -> Any:
        """The block itself, on the padded inputs that its graph would see."""
        self._load(arguments.x, arguments.extras)
        return arguments.bind(self._extras)(self._x)

    def random_state(self) -> torch.Tensor | None:
        return self._recorder.generator.get_state() if self.is_random else None

    def output(self, y: torch.Tensor) -> Any:
        """`y` in the form that the block returns it."""
        leaves, structure = self._output
        if structure.is_leaf():
            return y
        return tree_unflatten([y if is_y else None for is_y in leaves], structure)

    def _load(self, x: torch.Tensor, extras: Sequence[Extra]) -> None:
        self._recorder.follow()
        load_padded(self._x, x, (1,))
        for static, extra in zip(self._extras, extras, strict=True):
            self._workspace.load(static, extra)

    def _capture_and_check(self, reader: StateReader, arguments: Arguments, guarded: bool) -> None:
        x, extras, generator = arguments.x, arguments.extras, self._recorder.generator
        block, start = arguments.bind(self._extras), generator.get_state()

        def differentiated() -> dict[str, torch.Tensor]:
            dx, gradients = self.backward(x, extras, _unpadded(validation.noise(self._y), x), start)
            results = {} if dx is None else {"gradient of the input": dx}
            if gradients:
                flat = torch.cat([gradient.flatten() for gradient in gradients])
                results["gradients of the parameters"] = flat
            return results

        # The eager run also compiles and checks the kernels, which a capture cannot.
        with validation.steady_buffers(reader.root), _stand_ins(reader) as leaves:
            self._run_forward, self._run_backward = self._passes(block, leaves, first=True)
            expected = {"output": self.forward(x, extras)}
            self.is_random = not torch.equal(generator.get_state(), start)
            expected |= differentiated()
            if guarded:
                with refusing_host_access(x.device):
                    self._run_forward()
                    self._run_backward()
        with validation.capture_of(reader), _stand_ins(reader) as leaves:
            self._run_forward, self._run_backward = (
                self._recorder.capture(function).replay
                for function in self._passes(block, leaves, first=False)
            )
        # Backward first: it must not rely on anything that the forward graph leaves in the pool.
        actual = differentiated()
        generator.set_state(start)
        actual["output"] = self.forward(x, extras)
        validation.require_agreement(actual, expected, TOLERANCE)

    def _passes(
        self, block: Callable[[torch.Tensor], Any], leaves: dict[str, nn.Parameter], first: bool
    ) -> tuple[Callable[[], None], Callable[[], None]]:
        """The two passes over the static buffers, under torch's own checkpointing."""
        x = self._x.data.requires_grad_(self._needs_dx)
        pending: list[torch.Tensor] = []

        def forward() -> None:
            with torch.enable_grad():
                output = checkpoint(
                    block,
                    x,
                    use_reentrant=False,
                    preserve_rng_state=False,
                    determinism_check="none",
                )
            y = self._lay_out(output, x, leaves) if first else only_tensor(output)
            self._y.copy_(y)
            pending.append(y)

        def backward() -> None:
            inputs = [x] * self._needs_dx + [leaves[name] for name in self.trained]
            with torch.autocast(x.device.type, enabled=False):  # as in an ordinary backward pass
                gradients = list(torch.autograd.grad(pending.pop(), inputs, self._dy))
                if self._needs_dx:
                    self._dx.copy_(gradients.pop(0))
                for flat, like in self._gradients:
                    torch.cat([gradients.pop(0).flatten() for _ in like], out=flat)

        return forward, backward

    def _lay_out(
        self, output: Any, x: torch.Tensor, leaves: dict[str, nn.Parameter]
    ) -> torch.Tensor:
        """Learn from the eager output which buffers the results need."""
        parts, structure = tree_flatten(output)
        self._output = [part is not None for part in parts], structure
        y = only_tensor(output)
        if y.shape != x.shape:
            raise NotReplayable("the block changes the shape of the hidden states")
        if not y.requires_grad:
            raise NotReplayable("nothing in or before the block needs a gradient")
        reached = _reached_leaves(y) - {id(x)}
        groups: dict[torch.dtype, list[str]] = {}
        for name, leaf in leaves.items():
            if id(leaf) in reached:
                groups.setdefault(leaf.dtype, []).append(name)
        self.trained = [name for names in groups.values() for name in names]
        if len(self.trained) != len(reached):
            raise NotReplayable("the block trains a tensor that is not one of its parameters")

        buffer = self._workspace.buffer
        self._y, self._dy = buffer("result", y.shape, y.dtype), buffer("dy", y.shape, y.dtype)
        self._gradients: list[tuple[torch.Tensor, list[torch.Tensor]]] = []
        for dtype, names in groups.items():
            like = [torch.empty(leaves[name].shape, device="meta") for name in names]
            size = sum(tensor.numel() for tensor in like)
            self._gradients.append((buffer(("gradients", dtype), (size,), dtype), like))
        return y


@contextlib.contextmanager
def _stand_ins(reader: StateReader) -> Iterator[dict[str, nn.Parameter]]:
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


def _reached_leaves(y: torch.Tensor) -> set[int]:
    nodes, stack = set(), [y.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            stack += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def only_tensor(output: Any) -> torch.Tensor:
    parts = [part for part in tree_flatten(output)[0] if part is not None]
    if len(parts) != 1 or not isinstance(parts[0], torch.Tensor):
        raise NotReplayable("the block returns more than its hidden states")
    return parts[0]


def _unpadded(static: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return static.narrow(1, 0, like.shape[1]).clone(memory_format=torch.contiguous_format)
