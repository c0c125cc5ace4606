"""A CUDA graph's semantics on a CPU: ATen calls and safeq's launches, with the memory they touched.

As with the real thing, a capture changes no tensor and no random state, Python runs only once,
host access is refused, addresses are frozen, and the pool holds rubbish between replays.
It finds host access in its own way, so that it can show what safeq's search for it misses.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from safeq.backends import cpu, cpu_adapters, dispatcher

# Their results are undefined, or constants that Python made.
NOT_KERNELS = ("aten::empty", "aten::new_empty", "aten::lift_fresh")
_verdicts = {}


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def frozen(tensor):
    """The same memory, whatever happens to the tensor object later."""
    storage = tensor.untyped_storage()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _unlike_any(*memory):
    return object()


def refuse(operation):
    raise RuntimeError(f"{operation} is not permitted when the stream is capturing")


def needs_values(func, args, kwargs):
    """The host must wait for the device exactly if shapes alone do not give the result's form."""
    if func is torch.ops.aten._linalg_check_errors.default:
        return True
    if func.namespace != "aten" or not tensors(args):
        return False
    kinds = func, *(t.dtype == torch.bool for t in tensors(args)), *kwargs
    if kinds not in _verdicts:
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        try:
            func(*args, **kwargs)
            _verdicts[kinds] = False
        except (RuntimeError, NotImplementedError):
            _verdicts[kinds] = True
    if func is torch.ops.aten.index_put_.default:  # it counts a mask's places, unless it only fills
        return any(t.dtype == torch.bool for t in tensors(args[1])) and args[2].numel() > 1
    return _verdicts[kinds]


@contextlib.contextmanager
def no_transfers():
    """On a GPU these copy to or from the host. On a CPU no operator shows that."""

    def refusing(owner, name, when=lambda *args, **kwargs: True):
        original = getattr(owner, name)

        def checked(*args, **kwargs):
            if Tape.recording and when(*args, **kwargs):
                refuse(name)
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, checked)

    with (
        refusing(torch.Tensor, "tolist"),
        refusing(torch.Tensor, "numpy"),
        refusing(torch.Tensor, "new_tensor"),
        refusing(torch, "tensor", lambda *args, device=None, **kwargs: device is not None),
    ):
        yield


def as_one_kernel(launch):
    """For a launch that is many operators here, and on a GPU one kernel that torch cannot see."""

    def kernel(*operands, **named):
        tape, Tape.recording = Tape.recording, None
        try:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                if tape:
                    tape.remember(tensors(operands))
                result = launch(*operands, **named)
                if tape:
                    tape.add(launch, operands, named, result, writes=True)
                return result
        finally:
            Tape.recording = tape

    return kernel


class Tape(TorchDispatchMode):
    recording = None

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.calls = []
        self.pool = {}
        self.overwritten = {}
        self.replays = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if needs_values(func, args, kwargs):
            refuse(func)
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.remember(tensors(named.get(argument.name)))
        result = func(*args, **kwargs)
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        self.add(func, args, kwargs, result, writes, not func._schema.name.startswith(NOT_KERNELS))
        return result

    def remember(self, targets):
        for target in targets:
            if address(target) not in self.pool | self.overwritten:
                storage = target.untyped_storage()
                self.overwritten[address(target)] = storage, storage.clone()

    def add(self, func, args, kwargs, result, writes, is_kernel=True):
        inputs = set(map(address, tensors((args, kwargs))))
        fresh = [(i, frozen(t)) for i, t in enumerate(tensors(result)) if address(t) not in inputs]
        self.pool |= {address(tensor): tensor for _, tensor in fresh}
        if (fresh or writes) and is_kernel:
            self.calls.append((func, *tree_map_only(torch.Tensor, frozen, (args, kwargs)), fresh))

    @contextlib.contextmanager
    def recording_launches(self):
        """The compiled kernels take bare addresses, and torch does not see them."""

        def recorded(launch):
            def record(*arguments):
                if Tape.recording:
                    self.calls.append((launch, arguments, {}, []))
                launch(*arguments)

            return record

        with contextlib.ExitStack() as patches:
            if dispatcher.availability(self.device)["cpu"] is None:
                extension = cpu._extension()
                launches = [(extension.Format, "dequantize"), (extension.Product, "multiply")]
                for plan, name in launches + [(extension, name) for name in cpu_adapters.KERNELS]:
                    patches.enter_context(
                        mock.patch.object(plan, name, recorded(getattr(plan, name)))
                    )
                # A GPU keeps no norms, so here none may be found again.
                patches.enter_context(mock.patch.object(cpu, "fingerprint", lambda: _unlike_any))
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
            current = mock.patch.object(Tape, "recording", tape)
            with tape, tape.recording_launches(), hidden, current, no_transfers():
                function()
        finally:
            tape.undo()
            self.generator.set_state(random_state)
        return tape

    def follow(self):
        pass

    def aside(self):
        return contextlib.nullcontext()
