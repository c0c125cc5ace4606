"""A trial training step that leaves no trace, and what it shows about loss and gradients."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from safeq.diagnosis.loss import find_loss, find_misnamed_labels
from safeq.diagnosis.observation import Observation
from safeq.errors import QuantStateError
from safeq.private.transformers import CHECKPOINT_FUNCTION
from safeq.report import Finding
from safeq.weights.snapshot import preserved_state


def try_step(model: nn.Module, batch: Any) -> list[Finding]:
    """Run `batch` forward and backward in training mode, and put everything back."""
    with _undisturbed(model), torch.inference_mode(False), torch.enable_grad():
        try:
            batch = _on_device(batch, model)
            return _step(model, batch)
        except QuantStateError as error:
            return [Finding.from_error(error)]
        except Exception as error:  # whatever ends the first step is what the user asked about
            fix = "Run the step itself for the traceback."
            failure = Finding("step-failed", "", f"{type(error).__name__}: {error}", fix)
        causes = _observe(model, batch).findings(set())
        return [*find_misnamed_labels(model, batch), *causes, failure]


def _step(model: nn.Module, batch: Any) -> list[Finding]:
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
    return [*causes, *_blame_gradient(gradients), *_unreached(model, trainable)]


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
    return find_loss(model, batch, output)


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
    bad = [name for name, finite in gradients if not finite]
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
        reentrant = any(
            getattr(vars(module).get(CHECKPOINT_FUNCTION), "keywords", {}).get("use_reentrant")
            for module in model.modules()
        )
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
    from accelerate.utils import send_to_device

    device = next((p.device for p in model.parameters() if not p.is_meta), None)
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    return batch if device is None else send_to_device(batch, device)


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Training mode and empty gradients, until the modes, gradients, buffers and seeds return."""
    modes = [(module, module.training) for module in model.modules()]
    parameters = [(p, p.grad) for p in model.parameters()]
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    seeds = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus), preserved_state(model):
        try:
            model.train()
            for parameter, _ in parameters:
                parameter.grad = None
            for module, held in buffers:  # running statistics are updated in place
                module._buffers.update({k: v.clone() for k, v in held.items() if v is not None})
            yield
        finally:
            for module, training in modes:
                module.training = training
            for parameter, gradient in parameters:
                parameter.grad = gradient
            for module, held in buffers:
                module._buffers.update(held)
            random.setstate(seeds[0])
            np.random.set_state(seeds[1])
