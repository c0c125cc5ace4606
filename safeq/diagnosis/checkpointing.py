"""Gradient checkpointing that was never set up, or whose kind loses gradients."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from safeq.blocks import checkpoint_options
from safeq.private.transformers import CHECKPOINT_FUNCTION
from safeq.report import Finding, Severity

FLAG = "gradient_checkpointing"
_ENABLE = "activation_checkpointing_enable"
if not hasattr(PreTrainedModel, _ENABLE):  # transformers 5.23 renamed it
    _ENABLE = "gradient_checkpointing_enable"
NOT_REENTRANT = f"Call model.{_ENABLE}(dict(use_reentrant=False)), or give Trainer the same option."


def find_checkpointing_faults(model: nn.Module, severity: Severity = "error") -> list[Finding]:
    message = (
        "gradient_checkpointing was set by hand. transformers then keeps every activation, or "
        f"fails for want of {CHECKPOINT_FUNCTION}."
    )
    fix = f"Call model.{_ENABLE}(), or safeq.patch(model), which sets it up."
    code = "checkpointing-not-enabled"
    return [Finding(code, name, message, fix, severity) for name in half_enabled(model)]


def find_lost_gradients(model: nn.Module) -> Iterator[Finding]:
    """Blocks that hand tensors to later ones beside their outputs, as Gemma 4's do."""
    sharing = [
        name
        for name, block in checkpointed(model).items()
        if is_reentrant(block) and any(vars(m).get("is_kv_shared_layer") for m in block.modules())
    ]
    if sharing and any(parameter.requires_grad for parameter in model.parameters()):
        message = (
            "This block takes its keys and values from an earlier one. Reentrant checkpointing "
            "sends no gradient back along that path, so the earlier blocks' gradients are wrong."
        )
        yield Finding("wrong-gradient", sharing[0], message, NOT_REENTRANT)


def checkpointed(model: nn.Module) -> dict[str, nn.Module]:
    """The innermost modules that checkpoint."""
    found = {
        n: m for n, m in model.named_modules() if is_flagged(m) and CHECKPOINT_FUNCTION in vars(m)
    }
    return {n: m for n, m in found.items() if not any(map(is_flagged, inner_blocks(m)))}


def is_reentrant(block: nn.Module) -> bool:
    return bool(checkpoint_options(block).get("use_reentrant"))


def half_enabled(model: nn.Module) -> dict[str, nn.Module]:
    found = {}
    for name, module in model.named_modules():
        if is_flagged(module) and _follows_transformers(module):
            blocks = inner_blocks(module)
            if CHECKPOINT_FUNCTION not in vars(module) or (
                blocks and not any(map(is_flagged, blocks))
            ):
                found[name] = module
    return found


def is_flagged(module: nn.Module) -> bool:
    return bool(vars(module).get(FLAG))  # not getattr, which peft forwards to the wrapped model


def _follows_transformers(module: nn.Module) -> bool:
    """A user's own module may have a flag of the same name, and act on it by itself."""
    return any(
        kind.__module__.startswith(("transformers.", "peft.")) for kind in type(module).mro()
    )


def inner_blocks(module: nn.Module) -> list[nn.Module]:
    """The modules inside `module` that can checkpoint."""
    inner = (block for block in module.modules() if block is not module)
    return [block for block in inner if FLAG in vars(block) or hasattr(type(block), FLAG)]
