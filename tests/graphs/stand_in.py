"""A CUDA graph's semantics on a CPU: ATen calls and safeq's launches, with the memory they touched.

As with the real thing, a capture changes no tensor and no random state, Python runs only once,
host access is refused, addresses are frozen, and the pool holds rubbish between replays.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from safeq.backends import cpu, dispatcher
from safeq.graphs.trial import HostAccessGuard

# Their results are undefined, or constants that Python made.
NOT_KERNELS = ("aten::empty", "aten::new_empty", "aten::lift_fresh")


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def frozen(tensor):
    """The same memory, whatever happens to the tensor object later."""
    storage = tensor.untyped_storage()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Tape(HostAccessGuard):
    def __init__(self, device):
        super().__init__(device)
        self.calls = []
        self.pool = {}
        self.overwritten = {}
        self.replays = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for target in tensors(named.get(argument.name)):
                    if address(target) not in self.pool | self.overwritten:
                        storage = target.untyped_storage()
                        self.overwritten[address(target)] = storage, storage.clone()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        inputs = set(map(address, tensors((args, kwargs))))
        fresh = [(i, frozen(t)) for i, t in enumerate(tensors(result)) if address(t) not in inputs]
        self.pool |= {address(tensor): tensor for _, tensor in fresh}
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if (fresh or writes) and not func._schema.name.startswith(NOT_KERNELS):
            self.calls.append((func, *tree_map_only(torch.Tensor, frozen, (args, kwargs)), fresh))
        return result

    @contextlib.contextmanager
    def recording_launches(self):
        """The compiled kernels take bare addresses, and torch does not see them."""

        def recorded(launch):
            def record(*arguments):
                self.calls.append((launch, arguments, {}, []))
                launch(*arguments)

            return record

        with contextlib.ExitStack() as patches:
            if dispatcher.availability(self.device)["cpu"] is None:
                extension = cpu._extension()
                for plan, name in (extension.Format, "dequantize"), (extension.Product, "multiply"):
                    patches.enter_context(
                        mock.patch.object(plan, name, recorded(getattr(plan, name)))
                    )
                patches.enter_context(mock.patch.multiple(dispatcher, plans={}, _kernels={}))
            yield

    def undo(self):
        for storage, before in self.overwritten.values():
            storage.copy_(before)
        self.spoil()

    def spoil(self):
        for tensor in self.pool.values():
            tensor.untyped_storage().fill_(255)  # NaN in every float format

    def replay(self):
        self.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, fresh in self.calls:
                results = tensors(func(*args, **kwargs))
                for index, target in fresh:
                    target.copy_(results[index])
        self.spoil()


class TapeRecorder:
    """Has the interface of `safeq.graphs.capture.Recorder`."""

    def __init__(self, device):
        self.device, self.generator = device, torch.default_generator

    def capture(self, function):
        tape, random_state = Tape(self.device), self.generator.get_state()
        try:
            # A real capture is no dispatch mode, so safeq's operation must not notice this one.
            hidden = mock.patch("safeq.private.torch.dispatch_modes", lambda: 0)
            with tape, tape.recording_launches(), hidden:
                function()
        finally:
            tape.undo()
            self.generator.set_state(random_state)
        return tape

    def follow(self):
        pass

    def aside(self):
        return contextlib.nullcontext()
