"""One block at one shape: a forward graph, a backward graph, and the checks of both."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safeq.graphs import validation
from safeq.graphs.arguments import Arguments, Extra, Writes, load_padded, unpadded
from safeq.graphs.capture import NotReplayable
from safeq.graphs.key import StateReader
from safeq.graphs.workspace import ActivationBuffer, Workspace
from safeq.private.torch import split_like, tree_flatten, tree_unflatten

# Both sides launch the same kernels, but attention's backward sums in no fixed order.
TOLERANCE = 2e-2


class Result(NamedTuple):
    """The hidden states, or a tensor that the block leaves in a container."""

    value: Tensor
    gradient: Tensor | None  # None if it needs none
    dims: tuple[int, ...]


class BlockGraphs:
    """Building it runs the call eagerly, captures it, and checks the replay against that run.

    If it `keeps`, its backward graph reads saved activations. If not, it recomputes them.
    """

    def __init__(
        self, reader: StateReader, arguments: Arguments, workspace: Workspace, keeps: bool,
        checkpoint: Callable[..., Any], guarded: bool,
    ) -> None:  # fmt: skip
        self._checkpoint = checkpoint
        self._workspace, self._recorder = workspace, workspace.recorder
        self.call, self.length = arguments.call, arguments.length
        self.hides_padding: bool | None = None  # its first padded call decides
        self.is_random = True  # until the eager run has shown otherwise
        x, extras = arguments.x, arguments.extras
        kind = x.device.type
        self.autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        reader.require_device(x.device)
        with validation.isolation(self._recorder.generator):
            self._inputs = [workspace.buffer("x", (len(x), self.length, x.shape[2]), x.dtype)]
            self._inputs += (
                workspace.buffer(extra.role, extra.shape_at(self.length), extra.tensor.dtype)
                for extra in extras
            )
            self._needs = [x.requires_grad, *(extra.tensor.requires_grad for extra in extras)]
            self._dims = [(1,), *(extra.dims for extra in extras)]
            self._activations = (
                ActivationBuffer(workspace, [*self._inputs, *reader.tensors()]) if keeps else None
            )
            self._capture_and_check(reader, arguments, guarded)

    @property
    def activation_bytes(self) -> int:
        return self._activations.buffer.nbytes if self._activations else 0

    def forward(
        self, x: Tensor, extras: Sequence[Extra], keep: bool = False
    ) -> tuple[list[Tensor], Tensor | None]:
        """The `results`, and if asked to `keep`, the activations."""
        with self._workspace.lock:
            self._load(x, extras)
            self._run_forward()
            outputs = [unpadded(r.value, x.shape[1], r.dims) for r in self.results]
            return outputs, self._activations.buffer.clone() if keep and self._activations else None

    def backward(
        self, x: Tensor, extras: Sequence[Extra], dys: Sequence[Tensor | None], random_state: Any,
        activations: Tensor | None,
    ) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
        """The gradients of the inputs in `differentiated`, and of the parameters in `trained`."""
        with self._workspace.lock:
            self._load(x, extras)
            for result, dy in zip(self.results, dys, strict=True):
                if result.gradient is not None and dy is None:
                    result.gradient.zero_()
                elif result.gradient is not None and dy is not None:
                    load_padded(result.gradient, dy, result.dims)
            if self._activations and activations is not None:
                self._activations.buffer.copy_(activations)
                self._run_backward()
            else:
                with self.drawing_from(random_state):
                    if self._activations:
                        self._run_forward()
                    self._run_backward()
            gradients: list[Tensor] = []
            for flat, like in self._gradients:
                gradients += split_like(flat.clone(), like)
            dxs = [unpadded(dx, x.shape[1], self._dims[i]) for i, dx in self.differentiated.items()]
            return dxs, gradients

    @contextlib.contextmanager
    def drawing_from(self, random_state: Tensor | None) -> Iterator[None]:
        """A recomputation draws the forward pass's dropout masks again."""
        if random_state is None:
            yield
            return
        generator = self._recorder.generator
        resumed = generator.get_state()
        generator.set_state(random_state)
        try:
            yield
        finally:
            generator.set_state(resumed)

    def run_eagerly(self, x: Tensor, extras: Sequence[Extra]) -> list[Tensor]:
        """The `results` of the block itself, on the padded inputs that its graph would see."""
        inputs = [torch.empty_like(static) for static in self._inputs]
        tensors = [x, *(extra.tensor for extra in extras)]
        for padded, tensor, dims in zip(inputs, tensors, self._dims, strict=True):
            load_padded(padded, tensor, dims)
        outputs = zip(results_in(self.call.run(*inputs)), self.results, strict=True)
        return [unpadded(output, x.shape[1], result.dims) for output, result in outputs]

    def random_state(self) -> Tensor | None:
        return self._recorder.generator.get_state() if self.is_random else None

    def output(self, results: Sequence[Tensor]) -> tuple[Any, Writes]:
        """`results` in the form in which the block returns them, and leaves them behind."""
        if self._form is None:
            return results[0], {}
        remaining, (are_results, structure) = iter(results), self._form
        return tree_unflatten([next(remaining) if it else None for it in are_results], structure)

    def _load(self, x: Tensor, extras: Sequence[Extra]) -> None:
        self._recorder.follow()
        load_padded(self._inputs[0], x, (1,))
        for static, extra in zip(self._inputs[1:], extras, strict=True):
            self._workspace.load(static, extra)

    def _capture_and_check(self, reader: StateReader, arguments: Arguments, guarded: bool) -> None:
        x, extras, generator = arguments.x, arguments.extras, self._recorder.generator
        start = generator.get_state()

        def evaluated(keep: bool) -> tuple[dict[str, Tensor], Tensor | None]:
            generator.set_state(start)
            outputs, activations = self.forward(x, extras, keep)
            return _numbered("output", outputs), activations

        def differentiated(activations: Tensor | None) -> dict[str, Tensor]:
            dys = [unpadded(validation.noise(r.value), x.shape[1], r.dims) for r in self.results]
            dxs, gradients = self.backward(x, extras, dys, start, activations)
            results = _numbered("gradient of the input", dxs)
            if gradients:
                flat = torch.cat([gradient.flatten() for gradient in gradients])
                results["gradients of the parameters"] = flat
            return results

        # The eager run also compiles and checks the kernels, which a capture cannot.
        with validation.steady_buffers(reader.root), _fresh_leaves(reader) as leaves:
            self._run_forward, self._run_backward = self._passes(leaves, first=True)
            expected, activations = evaluated(keep=True)
            self.is_random = not torch.equal(generator.get_state(), start)
            expected |= differentiated(activations)
            if guarded:
                passes = self._run_forward, self._run_backward
                validation.require_no_host_access(x.device, lambda: [run() for run in passes])
        with validation.capture_of(reader), _fresh_leaves(reader) as leaves:
            self._run_forward, self._run_backward = (
                self._recorder.capture(function).replay
                for function in self._passes(leaves, first=False)
            )
        # The backward graph must not rely on anything that the forward graph leaves in the pool.
        actual, activations = evaluated(keep=True)
        self.forward(validation.noise(x), extras)
        validation.require_agreement(actual | differentiated(activations), expected, TOLERANCE)

    def _passes(
        self, leaves: dict[str, nn.Parameter], first: bool
    ) -> tuple[Callable[[], None], Callable[[], None]]:
        """The two passes over the static buffers, with saved activations or a checkpoint."""
        inputs = [t.data.requires_grad_(n) for t, n in zip(self._inputs, self._needs, strict=True)]
        pending: list[list[Tensor]] = []

        def forward() -> None:
            if self._activations:
                with self._activations.recording(first), torch.enable_grad():
                    output = self.call.run(*inputs)
            else:
                with torch.enable_grad():
                    output = self._checkpoint(
                        self.call.run,
                        *inputs,
                        use_reentrant=False,
                        preserve_rng_state=False,
                        determinism_check="none",
                    )
            if first:
                self._lay_out(output, inputs, leaves)
            outputs = results_in(output)
            for result, tensor in zip(self.results, outputs, strict=True):
                result.value.copy_(tensor)
            pending.append([tensor for tensor in outputs if tensor.requires_grad])

        def backward() -> None:
            wanted = [inputs[index] for index in self.differentiated]
            wanted += (leaves[name] for name in self.trained)
            dys = [result.gradient for result in self.results if result.gradient is not None]
            with torch.autocast(inputs[0].device.type, enabled=False):  # as in an ordinary pass
                gradients = list(torch.autograd.grad(pending.pop(), wanted, dys))
                for dx in self.differentiated.values():
                    dx.copy_(gradients.pop(0))
                for flat, like in self._gradients:
                    torch.cat([gradients.pop(0).flatten() for _ in like], out=flat)

        return forward, backward

    def _lay_out(
        self, output: tuple[Any, Writes], inputs: list[Tensor], leaves: dict[str, nn.Parameter]
    ) -> None:
        """Learn from the eager output which buffers the results need."""
        parts, structure = tree_flatten(output)
        is_plain = isinstance(output[0], Tensor) and not output[1]
        self._form = None if is_plain else ([part is not None for part in parts], structure)
        y, *written = outputs = results_in(output)
        if y.shape != inputs[0].shape:
            raise NotReplayable("the block changes the shape of the hidden states")
        if not y.requires_grad:
            raise NotReplayable("nothing in or before the block needs a gradient")
        handed_on = any(t.is_leaf and t.requires_grad for t in written)
        if handed_on or any(t.ndim != 4 or t.shape[2] != self.length for t in written):
            raise NotReplayable("the block hands on tensors that are not its own keys and values")
        reached = _reached_from(outputs)
        groups: dict[torch.dtype, list[str]] = {}
        for name, leaf in leaves.items():
            if id(leaf) in reached:
                groups.setdefault(leaf.dtype, []).append(name)
        self.trained = [name for names in groups.values() for name in names]

        def buffer(role: Any, like: Tensor) -> Tensor:
            return self._workspace.buffer(role, like.shape, like.dtype)

        # An output is copied away before the backward graph runs, so a gradient shares its buffer.
        self.differentiated = {
            index: buffer(("result", index), tensor)
            for index, tensor in enumerate(inputs)
            if id(tensor) in reached
        }
        if len(self.trained) + len(self.differentiated) != len(reached):
            raise NotReplayable("the block trains a tensor that is not one of its parameters")
        self.results = [
            Result(
                buffer(("result", index), tensor),
                buffer(("dy", index), tensor) if tensor.requires_grad else None,
                (2,) if index else (1,),
            )
            for index, tensor in enumerate(outputs)
        ]
        self._gradients: list[tuple[Tensor, list[Tensor]]] = []
        for dtype, names in groups.items():
            like = [torch.empty(leaves[name].shape, device="meta") for name in names]
            size = sum(tensor.numel() for tensor in like)
            flat = self._workspace.buffer(("gradients", dtype), (size,), dtype)
            self._gradients.append((flat, like))


def results_in(output: tuple[Any, Writes]) -> list[Tensor]:
    """The hidden states, and then the tensors that were written to containers."""
    returned, written = ([p for p in tree_flatten(half)[0] if p is not None] for half in output)
    if len(returned) != 1 or not all(isinstance(part, Tensor) for part in returned + written):
        raise NotReplayable("the block returns more than its hidden states")
    return returned + written


def _numbered(name: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{name} {i + 1}" if i else name: tensor for i, tensor in enumerate(tensors)}


@contextlib.contextmanager
def _fresh_leaves(reader: StateReader) -> Iterator[dict[str, nn.Parameter]]:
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


def _reached_from(outputs: Sequence[Tensor]) -> set[int]:
    nodes, stack = set(), [output.grad_fn for output in outputs]
    while stack:
        node = stack.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            stack += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def padding_is_invisible(
    graphs: BlockGraphs, arguments: Arguments, generator: torch.Generator, block: nn.Module
) -> bool:
    """Whether the block's real positions are blind to the padding up to its bucket.

    Other padding must change no bit. The unpadded eager call shows if the length matters.
    """
    x, extras = arguments.x, arguments.extras
    batch, length, width = x.shape

    def real(y: Tensor) -> Tensor:
        y = y[:, :length].nan_to_num()
        for extra in extras:
            # A query that may see no key, as in left padding, gets whatever the kernel likes.
            if len(extra.dims) == 2 and extra.tensor.dtype == torch.bool:
                y = y * extra.tensor.any(3).any(1)[..., None]
        return y

    def replayed(hidden_states: Tensor) -> Tensor:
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
            eager = results_in(arguments.unpadded.run(x, *(extra.tensor for extra in extras)))[0]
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
