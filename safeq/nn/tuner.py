"""The swap-in class for peft's LoRA tuner: the methods that concern all layers at once."""

from collections import Counter
from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import onload_layer
from torch import nn

from safeq.nn import adoption, merge_steps
from safeq.nn.merge_steps import base_of, is_adapter_layer, naming_layer
from safeq.nn.merging_layer import MergingLayer
from safeq.nn.rollback import undone_on_error


class LoraModel(peft.LoraModel):
    """peft's tuner on a patched model."""

    def merge_and_unload(
        self,
        progressbar: bool = False,
        safe_merge: bool = False,
        adapter_names: list[str] | None = None,
    ) -> nn.Module:
        """The same dense model as `safeq.merge`, which always checks as `safe_merge` does."""
        from safeq.merging.model import merge_model  # that package builds on this one

        return merge_model(self, names=adapter_names, progressbar=progressbar)

    def merge_adapter(
        self, adapter_names: list[str] | None = None, safe_merge: bool = False
    ) -> None:
        """Merge into every layer, or raise and merge into none."""
        if isinstance(adapter_names, str):
            raise TypeError(f"adapter_names must be a list of names, not {adapter_names!r}.")
        layers: dict[Any, str] = {
            m: n for n, m in self.model.named_modules() if is_adapter_layer(m)
        }
        _check_layers(self.model, layers, adapter_names)
        # peft's own layers write in place, which the rollback cannot undo. So they come last.
        stock = {m: [*m.merged_adapters] for m in layers if not m.__module__.startswith("safeq.")}
        with undone_on_error(self):
            try:
                for layer in sorted(layers, key=stock.__contains__):
                    with naming_layer(layers[layer]), onload_layer(layer):
                        layer.merge(safe_merge=safe_merge, adapter_names=adapter_names)
            except BaseException:
                for layer, before in stock.items():
                    if layer.merged_adapters != before:
                        with onload_layer(layer):
                            layer.unmerge()
                            layer.merge(adapter_names=before)
                raise

    def delete_adapter(self, adapter_name: str) -> None:
        layers = [module for module in self.modules() if isinstance(module, MergingLayer)]
        if any(adapter_name in layer.merged_adapters for layer in layers):
            raise ValueError(
                f"Cannot delete the adapter {adapter_name!r} while it is merged. Unmerge it first, "
                "or call safeq.merge(model) for a dense model that includes it."
            )
        super().delete_adapter(adapter_name)


def _check_layers(model: nn.Module, layers: dict[Any, str], names: list[str] | None) -> None:
    uses: Counter[int] = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for layer, path in layers.items():
        pending = merge_steps.pending(layer, names)
        shared = uses[id(getattr(base_of(layer), "weight", None))] > places[layer]
        with naming_layer(path):
            if pending and shared and isinstance(layer, LoraLayer):
                raise RuntimeError(
                    "Its weight is tied to another layer's, which merging in place would change "
                    "too. Call safeq.merge(model), which unties them."
                )
            merge_steps.require_bias(layer, pending)
            for name in pending:
                own = (p for key, p in layer.named_parameters() if name in key.split(".")[1:2])
                merge_steps.require_finite(name, (p for p in own if not p.is_meta))


adoption.register(LoraModel)
