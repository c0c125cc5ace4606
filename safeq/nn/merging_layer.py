"""`merge` and `unmerge` for the swap-in LoRA layers."""

from typing import Any, NoReturn

from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import nn

from safeq.nn import merge_steps
from safeq.nn.hooks import forward_replaced
from safeq.nn.merge_steps import base_of
from safeq.nn.merged import MergeTarget
from safeq.nn.rollback import signals_deferred
from safeq.private import diffusers


class MergingLayer(nn.Module):
    """List it before peft's class, whose merge rounds the adapter away."""

    lora_A: nn.ModuleDict
    merged_adapters: list[str]

    def merge_target(self) -> Any:
        """The layer that holds the merged adapters."""
        return base_of(self)

    def target_key(self) -> str:
        """Its weight's key in this layer's state dict."""
        return "base_layer.weight"

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Make the adapters part of the base layer. It always checks as `safe_merge` does."""
        names = check_adapters_to_merge(self, adapter_names)  # type: ignore[arg-type]
        if not (names := merge_steps.pending(self, names)):
            return
        base = self.merge_target()
        # diffusers' hooks replace the forward, but only to move or cast the weights.
        replaced = forward_replaced(base) and not diffusers.has_hook(base)
        if replaced or not isinstance(base, MergeTarget):
            raise TypeError(
                f"The base layer, a {type(base).__name__}, has a class or a forward of its own, "
                "which would then apply to the adapter too. Keep the adapter unmerged."
            )
        merge_steps.require_bias(self, names)
        steps = base.current_terms() + merge_steps.copy_adapters(self, names)
        with signals_deferred():
            base.set_terms(steps)
            self.merged_adapters.extend(names)

    @signals_deferred()
    def unmerge(self) -> None:
        """Undo `merge` exactly. An adapter that was deleted meanwhile stays, as in peft."""
        base = self.merge_target()
        if not (self.merged_adapters and isinstance(base, MergeTarget)):
            return super().unmerge()  # type: ignore[misc]
        steps = base.current_terms()
        own = {index: steps[index].name for index in merge_steps.own_terms(self, steps)}
        others = [name for name in self.merged_adapters if name not in own.values()]
        if lost := [name for name in others if name in base.overwritten]:
            raise RuntimeError(
                f"Cannot unmerge {lost}: the layer's weight was replaced while they were merged, "
                "so the original is unknown. Load the base model and the adapter again."
            )
        if own:
            undone = {index for index, name in own.items() if name in self.lora_A}
            base.set_terms(tuple(step for index, step in enumerate(steps) if index not in undone))
        self.merged_adapters[:] = others
        if others:  # peft rounded these into the bytes before `patch`
            super().unmerge()  # type: ignore[misc]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        steps, key = getattr(self.merge_target(), "merged_terms", ()), prefix + self.target_key()
        if merge_steps.own_terms(self, steps) and key in state_dict:
            refuse_load(self, key)
        super()._load_from_state_dict(state_dict, prefix, *args)


def refuse_load(layer: Any, key: str) -> NoReturn:
    raise RuntimeError(
        f"Cannot load {key} while {layer.merged_adapters} is merged into it. Call "
        "unmerge_adapter() first."
    )
