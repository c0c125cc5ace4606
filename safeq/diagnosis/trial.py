"""A trial training step that leaves no trace, and what it shows about loss and gradients."""

import difflib
import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from safeq.blocks import options_of, without_options, without_recomputation
from safeq.diagnosis.adapters import is_whole, read_together
from safeq.diagnosis.checkpointing import (
    NOT_REENTRANT,
    checkpointed,
    is_flagged,
    is_reentrant,
)
from safeq.diagnosis.observation import Observation
from safeq.errors import QuantStateError, let_interrupts_through
from safeq.report import Finding, Report
from safeq.weights.snapshot import preserved_state

# A gradient is wrong if it is off by this share of its norm, beyond a share of all gradients' norm.
_SAME_KERNELS = 0.05, 1e-3  # only the order of some sums differs
_OTHER_KERNELS = 0.25, 0.02  # 16 bits round in other places, and some tokens choose other experts

Parameters = dict[str, nn.Parameter]
Gradients = dict[str, torch.Tensor | None]

# During a trial step, a repair that the step sets off leaves here what undoes it.
undo_after_trial: ContextVar[ExitStack | None] = ContextVar("undo_after_trial", default=None)


def try_step(model: nn.Module, batch: Any) -> list[Finding]:
    """Run `batch` forward and backward in training mode, and put everything back."""
    with ExitStack() as undo, undisturbed(model), torch.inference_mode(False), torch.enable_grad():
        undo.callback(undo_after_trial.reset, undo_after_trial.set(undo))
        try:
            batch = _on_device(batch, model)
            return _step(model, batch)
        except QuantStateError as error:
            return [Finding.from_error(error)]
        except Exception as error:  # whatever ends the first step is what the user asked about
            let_interrupts_through(error)
            fix = "Run the step itself for the traceback."
            failure = Finding("step-failed", "", f"{type(error).__name__}: {error}", fix)
        causes = _observe(model, batch).findings(set())
        return [*_misnamed_labels(model, batch), *causes, failure]


def _step(model: nn.Module, batch: Any) -> list[Finding]:
    start = _random_state()
    loss, findings = _forward(model, batch)
    if loss is None:
        return findings
    if not loss.isfinite().all():
        seen = _observe(model, batch)
        return [_blame_loss(loss, batch, seen.first_not_finite()), *seen.findings(set())]

    gradients: list[tuple[str, torch.Tensor]] = []  # whether each was finite, last layer first
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if loss.requires_grad:
        with ExitStack() as hooks:
            for name, parameter in trainable.items():
                hook = _recorder(name, gradients)
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            loss.mean().backward()
    causes = _observe(model, batch).findings(set(filter(_is_untrained, model.modules())))
    findings = [*causes, *_blame_gradient(gradients), *_unreached(model, trainable)]
    try:
        if checkpointed(model) and Report(findings).ok:
            _set_random_state(start)  # for the same dropout masks
            findings += _check_recomputation(model, batch, trainable)
        options = options_of(model)
        if (options.dedup or options.fuse or options.graphs is True) and Report(findings).ok:
            findings += _check_options(model, batch, trainable)
    except torch.OutOfMemoryError:
        message = "The batch does not fit in a plain pass, so the gradients were not compared."
        fix = "Check a shorter batch."
        findings.append(Finding("gradients-not-compared", "", message, fix, "warning"))
    return findings


def _check_recomputation(model: nn.Module, batch: Any, trainable: Parameters) -> Iterator[Finding]:
    """Against a pass without checkpointing, which is otherwise the same."""
    found = {name: p.grad for name, p in trainable.items()}
    with without_recomputation(model):
        plain = _gradients(model, batch, trainable)
    if difference := _difference(found, plain, _SAME_KERNELS):
        reentrant = any(map(is_reentrant, checkpointed(model).values()))
        worst, message = difference
        message = f"Under {'reentrant ' * reentrant}checkpointing {message}"
        fix = (
            "A block must compute the same when it runs again: keep preserve_rng_state=True, and "
            "change no state in its forward."
        )
        yield Finding("wrong-gradient", worst, message, NOT_REENTRANT if reentrant else fix)


def _check_options(model: nn.Module, batch: Any, trainable: Parameters) -> Iterator[Finding]:
    """Against a pass without `patch`'s options. That would draw other masks, so neither has any."""
    for module in model.modules():
        module.training = is_flagged(module)  # checkpointing asks for training mode
    start = _torch_random_state()
    found = _gradients(model, batch, trainable)
    if not all(map(torch.equal, start, _torch_random_state())):
        for module in model.modules():  # a block applies dropout itself
            module.training = False
        start, found = _torch_random_state(), _gradients(model, batch, trainable)
    with without_options(model):
        plain = _gradients(model, batch, trainable)
    is_random = not all(map(torch.equal, start, _torch_random_state()))
    if not is_random and (difference := _difference(found, plain, _OTHER_KERNELS)):
        worst, message = difference
        fix = (
            "Call safeq.patch with dedup=False, fuse=False or graphs=False to find the one at "
            "fault, and keep that one off."
        )
        yield Finding("wrong-gradient", worst, f"With safeq.patch's options {message}", fix)


def _gradients(model: nn.Module, batch: Any, trainable: Parameters) -> Gradients:
    model.zero_grad()
    loss, _ = _forward(model, batch)
    if loss is not None and loss.requires_grad:
        loss.mean().backward()
    return {name: p.grad for name, p in trainable.items()}


def _difference(
    found: Gradients, expected: Gradients, limits: tuple[float, float]
) -> tuple[str, str] | None:
    """The parameter whose gradient is most wrong, and the end of a sentence on all of them."""
    scalars = {}
    for name, plain in expected.items():
        if plain is not None and not plain.is_sparse and is_whole(plain):
            scalars[name, "size"] = size = plain.float().norm()
            ours = found[name]
            scalars[name, "error"] = size if ours is None else (ours - plain).float().norm()
    norms = read_together(scalars)
    sizes, errors = ({n: v for (n, k), v in norms.items() if k == of} for of in ("size", "error"))
    total, (off, negligible) = math.hypot(*sizes.values()), limits
    if not (wrong := [n for n in sizes if errors[n] > off * sizes[n] + negligible * total > 0]):
        return None
    return max(wrong, key=errors.__getitem__), (
        f"the gradients are {math.hypot(*errors.values()) / total:.0%} off those of a plain pass. "
        f"They differ in {len(wrong)} of {len(sizes)} parameters, and most in this one."
    )


def _observe(model: nn.Module, batch: Any) -> Observation:
    return Observation(model, lambda: _forward(model, batch))


def _is_untrained(module: nn.Module) -> bool:
    """Whether this is an adapter layer with trainable parameters, none of which has a gradient."""
    if not isinstance(module, BaseTunerLayer):
        return False
    gradients = [p.grad for p in module.parameters() if p.requires_grad]
    return bool(gradients) and all(gradient is None for gradient in gradients)


def _recorder(name: str, into: list[tuple[str, torch.Tensor]]) -> Callable[[Any], None]:
    def record(parameter: Any) -> None:
        if parameter.grad is not None and not parameter.grad.is_sparse:
            into.append((name, parameter.grad.isfinite().all()))

    return record


def _forward(model: nn.Module, batch: Any) -> tuple[torch.Tensor | None, list[Finding]]:
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, tuple | list) else model(batch)
    return _find_loss(model, batch, output)


def _blame_loss(loss: torch.Tensor, batch: Any, first: str | None) -> Finding:
    value = f"The loss is {loss.detach().mean().item()}"
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if first is not None:
        fix = "Check that layer's weights and inputs. If it runs in float16, use bfloat16."
        message = f"{value}, and this is the first layer whose output is not finite."
        return Finding("non-finite-loss", first, message, fix)
    if isinstance(labels, torch.Tensor) and (labels == -100).all():
        fix = "Leave some tokens unmasked: check the response template and the truncation length."
        return Finding("non-finite-loss", "labels", f"{value}: every label is -100.", fix)
    fix = "Check the labels and the loss function."
    return Finding(
        "non-finite-loss", "loss", f"{value}, though every layer's output is finite.", fix
    )


def _blame_gradient(gradients: list[tuple[str, torch.Tensor]]) -> Iterator[Finding]:
    bad = [name for name, finite in read_together(dict(gradients)).items() if not finite]
    if bad:
        message = (
            f"The backward pass first gives a gradient that is not finite here ({len(bad)} of "
            f"{len(gradients)} parameters have one)."
        )
        fix = "Look between this layer and the loss. If it runs in float16, use bfloat16."
        yield Finding("non-finite-gradient", bad[0], message, fix)


def _unreached(model: nn.Module, trainable: dict[str, nn.Parameter]) -> Iterator[Finding]:
    adapters = {name: p for name, p in trainable.items() if "lora_" in name} or trainable
    missed = [name for name, parameter in adapters.items() if parameter.grad is None]
    if missed:
        reentrant = any(map(is_reentrant, checkpointed(model).values()))
        fix = (
            "Reentrant checkpointing needs an input that requires a gradient: call "
            "model.enable_input_require_grads(), or checkpoint with use_reentrant=False."
            if reentrant
            else "Check that the adapter is active and unmerged, and that nothing between it and "
            "the loss detaches or runs under no_grad."
        )
        message = f"No gradient reaches {len(missed)} of {len(adapters)} trainable parameters."
        # One batch may rightly miss some: unchosen experts, or an image tower given only text.
        fatal = len(missed) == len(adapters)
        yield Finding("no-gradient", missed[0], message, fix, "error" if fatal else "warning")
    elif adapters and not any(p.grad is not None and p.grad.any() for p in adapters.values()):
        fix = "Check that the loss depends on the output, and that A and B are not both zero."
        yield Finding("no-gradient", next(iter(adapters)), "Every gradient is zero.", fix)


def _on_device(batch: Any, model: nn.Module) -> Any:
    device = next((p.device for p in model.parameters() if not p.is_meta), None)
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    return batch if device is None else send_to_device(batch, device)


def _find_loss(
    model: nn.Module, batch: Any, output: Any
) -> tuple[torch.Tensor | None, list[Finding]]:
    if isinstance(output, Mapping):
        loss = output.get("loss")
        if loss is None and getattr(output, "loss", None) is not None:
            return None, [_assigned_late("The output has a loss attribute, but no such key")]
    elif isinstance(output, tuple | list):
        loss = output[0] if output else None
    else:
        loss = getattr(output, "loss", output)
    if isinstance(loss, torch.Tensor) and (loss.numel() == 1 or loss.dim() == 1):
        return loss, []

    if not _label_names(model) and any(map(_is_diffusers, model.modules())):
        # Its training loop computes the loss, so any loss on the prediction stands in for that.
        prediction = next(iter(output.values())) if isinstance(output, Mapping) else loss
        if isinstance(prediction, torch.Tensor):
            return (prediction.float() - 1).square().mean(), []
    if misnamed := _misnamed_labels(model, batch):
        return None, misnamed
    expected = _label_names(model)
    if expected and not _has_labels(batch, expected):
        message = f"The batch has no `{expected[0]}`, so the model computes no loss."
        fix = f"Add `{expected[0]}` to the batch. For a causal language model, copy input_ids."
    elif isinstance(output, Mapping) and hasattr(vars(model).get("forward"), "__wrapped__"):
        return None, [_assigned_late("The wrapped forward returns no loss")]
    else:
        message = f"The model returns a {type(output).__name__} without a loss."
        fix = "Return the loss first or under the key `loss`, or use a model class with a head."
    return None, [Finding("no-loss", "output", message, fix)]


def _misnamed_labels(model: nn.Module, batch: Any) -> list[Finding]:
    """A key such as `label`, which the model swallows or rejects, in place of `labels`."""
    expected = _label_names(model)
    if not isinstance(batch, Mapping) or _has_labels(batch, expected):
        return []
    keys = [str(key) for key, value in batch.items() if value is not None]
    for name in expected:
        similar = difflib.get_close_matches(name, keys, n=1, cutoff=0.65)
        for key in similar or [key for key in keys if "label" in key.lower()]:
            message = f"The batch says `{key}` where the model takes `{name}`, so there is no loss."
            return [Finding("no-loss", "batch", message, f"Rename `{key}` to `{name}`.")]
    return []


def _assigned_late(symptom: str) -> Finding:
    message = (
        f"{symptom}, as when `outputs.loss` is assigned after the output object was built. "
        "accelerate's mixed-precision wrapper rebuilds the object from its keys, without the loss."
    )
    fix = 'Pass loss= to the output\'s constructor, or set outputs["loss"].'
    return Finding("no-loss", "output", message, fix)


def _has_labels(batch: Any, expected: list[str]) -> bool:
    return not isinstance(batch, Mapping) or any(batch.get(name) is not None for name in expected)


def _is_diffusers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("diffusers.") for kind in type(module).mro())


def _label_names(model: nn.Module) -> list[str]:
    """The label arguments of the outermost module that has any. Wrappers take only **kwargs."""
    for module in model.modules():
        if _is_diffusers(module):
            break  # its `class_labels` are an input
        arguments = inspect.signature(type(module).forward).parameters
        if names := [name for name in arguments if "label" in name or name == "start_positions"]:
            return sorted(names, key=lambda name: name != "labels")
    return []


@contextmanager
def undisturbed(model: nn.Module, training: bool = True) -> Iterator[None]:
    """This mode and empty gradients, until modes, gradients, buffers, settings and seeds return."""
    modes = [(module, module.training) for module in model.modules()]
    parameters = [(p, p.grad) for p in model.parameters()]
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    # Such as the length of a buffer that a forward pass has grown.
    numbers = [(m, {k: v for k, v in vars(m).items() if type(v) in (int, float)}) for m, _ in modes]
    seeds = _random_state()
    with preserved_state(model):
        try:
            model.train(training)
            for parameter, _ in parameters:
                parameter.grad = None
            for module, held in buffers:  # running statistics are updated in place
                module._buffers.update({k: v.clone() for k, v in held.items() if v is not None})
            yield
        finally:
            for module, mode in modes:
                module.training = mode
            for parameter, gradient in parameters:
                parameter.grad = gradient
            for module, held in buffers:
                module._buffers.update(held)
            for module, values in numbers:
                vars(module).update(values)
            _set_random_state(seeds)


def _torch_random_state() -> list[torch.Tensor]:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *gpus]


def _random_state() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), *_torch_random_state()


def _set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    torch.cuda.set_rng_state_all(state[3:])
