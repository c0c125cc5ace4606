"""peft's model on the meta device, with the adapter's values in their places.

peft thus matches the patterns, sizes the factors and sets their scalings, as in a real load.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn

from safeq.checkpoints import adapter_fit, adapters
from safeq.checkpoints.adapter_config import CONFIG, load_failed
from safeq.checkpoints.adapter_fit import NAME
from safeq.checkpoints.architecture import wrong_shape
from safeq.checkpoints.contents import Contents
from safeq.loading import dry_run
from safeq.loading.dry_run import LoadFailure
from safeq.merging import checks
from safeq.merging.offline.adapter import SavedAdapter
from safeq.merging.offline.base import Base
from safeq.merging.offline.refusal import (
    IN_MEMORY,
    refusal,
    refusal_of,
    refuse_errors,
    refusing,
)
from safeq.nn.swap import adapter_layers, base_of, is_adapter_layer
from safeq.report import Finding

_OTHER_BASE = "Check that BASE is the model that the adapter was trained on."


class Site(NamedTuple):
    """Where one tensor of the merged model is in peft's."""

    layer: Any  # the outermost adapter layer around `module`, or else that module
    module: Any
    attribute: str

    @property
    def saved(self) -> Tensor | None:
        """The adapter's own value for it, as for `modules_to_save`."""
        tensor = getattr(self.module, self.attribute)
        return None if tensor.is_meta else tensor.detach()

    @property
    def layers(self) -> list[Any]:
        """The adapter layers that may change it."""
        around = adapter_layers(self.layer)
        return [a for a in around if vars(a).get("parameter_name") in (None, self.attribute)]

    @property
    def tokens(self) -> list[int]:
        """The rows that `trainable_token_indices` replaces."""
        replaces = isinstance(self.layer, TrainableTokensLayer) and self.attribute == "weight"
        return self.layer.token_indices[NAME] if replaces else []


class Adapted:
    """`model` is the architecture of the result, and `faults` say why the adapter does not fit."""

    def __init__(self, base: Base, adapter: SavedAdapter) -> None:
        self.base, self.model, self._parts = base, copy.deepcopy(base.model), adapter.parts
        if size := adapter.vocabulary(self.model):
            with dry_run.attempt(), torch.device("meta"):
                self.model.resize_token_embeddings(size, mean_resizing=False)
        self.outline: dict[str, Tensor] = self.model.state_dict()
        copied = copy.deepcopy(self.model)
        self.peft, offered = adapter_fit.offer(copied, adapter.config, adapter.tensors)
        layouts = adapter_fit.reorient_experts(
            self.peft, offered, adapter.contents, adapter.peft_version
        )
        # What has no place comes first, since it is usually why something else is missing.
        misfits = adapter_fit.misfits(self.peft, offered)
        self.faults = sorted(misfits, key=lambda finding: finding.code != "unused-tensor")
        if not self.faults:
            refuse_errors(layouts)
            _assign(self.peft, offered)
            self.faults = [fault for name in self.outline for fault in self._gaps(name)]

    def site(self, name: str) -> Site:
        *path, attribute = name.split(".")
        layer = self.peft.get_base_model()
        for step in path:
            layer = base_of(layer).get_submodule(step)
            if isinstance(layer, ModulesToSaveWrapper):
                layer = layer.modules_to_save[NAME]
            elif isinstance(layer, AuxiliaryTrainingWrapper):
                layer = layer.token_adapter
        return Site(layer, base_of(layer), attribute)

    def names(self) -> list[str]:
        """The result's tensors. Loading computes the others, such as sinusoidal positions."""
        held = self.base.sources
        return [n for n in self.outline if n in held or self.site(n).saved is not None]

    def was_loaded(self, name: str) -> bool:
        """Whether the model in training had this tensor. A language model has no vision tower."""
        return not self._parts or name.startswith(tuple(f"{part}." for part in self._parts))

    def _gaps(self, name: str) -> Iterator[Finding]:
        site, needed = self.site(name), self.outline[name].shape
        if max(site.tokens, default=-1) >= (needed[0] if needed else 0):
            yield wrong_shape(name, needed, [max(site.tokens) + 1, *needed[1:]], _OTHER_BASE)
        if site.saved is not None:
            return
        if name in self.base.missing:
            message = (
                f"{type(self.model).__name__} needs it, and neither BASE nor the adapter has it."
            )
            fix = f"{_OTHER_BASE} A new head must be in modules_to_save."
            yield Finding("missing-tensor", name, message, fix)
        elif needed:
            rows = len(self.base.outline[name])
            if needed[0] - rows > len({index for index in site.tokens if index >= rows}):
                message = f"The adapter has {needed[0]} tokens and BASE {rows}, but no new rows."
                fix = "Save the adapter with save_embedding_layers=True, or name the resized base."
                yield Finding("missing-tensor", name, message, fix)


def fit(base: Contents, adapter: SavedAdapter, architecture: Any) -> Adapted:
    """The adapter on the first of the base's classes that has a place for all its tensors."""
    attempts: list[list[Finding]] = []
    for cls in adapter_fit.likely_classes(architecture, adapter.config):
        try:
            for adapted in _attempts(base, cls, architecture, adapter):
                if not adapted.faults:
                    _refuse_wrong_results(adapted, adapter)
                    return adapted
                attempts.append(adapted.faults)
        except LoadFailure as failure:
            attempts.append([load_failed(failure, _OTHER_BASE)])
    if not attempts:
        raise refusal("config.json", f"transformers has no class {architecture.architectures}.")
    with contextlib.suppress(LoadFailure):  # its findings name the usual causes
        refuse_errors(adapters.against_config(adapter.contents, adapter.config))
    closest = min(attempts, key=lambda faults: (faults[0].code == "load-failed", len(faults)))
    raise refusal_of(closest)


def _attempts(
    contents: Contents, cls: Any, config: Any, adapter: SavedAdapter
) -> Iterator[Adapted]:
    base = Base(contents, cls, config)
    if labels := adapter.labels(base.model):
        config = copy.deepcopy(config)
        config.num_labels = labels
        base = Base(contents, cls, config)
    failure = None
    for variant in adapter.variants(base.model):
        try:
            yield Adapted(base, variant)
        except LoadFailure as error:
            failure = error
    if failure:
        raise failure


def _assign(model: nn.Module, offered: dict[str, Tensor]) -> None:
    """A tensor that is saved once also fills the parameters that are tied to it."""
    needed, values = model.state_dict(), {}
    for key in needed.keys() & offered.keys():
        # The base's tensors are large, and are cast as they are written.
        owned = ".lora_" in key or ".trainable_tokens" in key
        values[key] = offered[key].to(needed[key].dtype) if owned else offered[key]
    filled = {needed[key].untyped_storage(): key for key in sorted(values)}
    for key, like in needed.items():
        if key not in values and (twin := filled.get(like.untyped_storage())):
            alike = (like.shape, like.stride()) == (needed[twin].shape, needed[twin].stride())
            values[key] = values[twin] if alike else values[twin].T  # a tied head's factors
    model.requires_grad_(False).load_state_dict(values, strict=False, assign=True)


def _refuse_wrong_results(adapted: Adapted, adapter: SavedAdapter) -> None:
    """What `safeq.merge` refuses, and what only a live model could merge."""
    model, config, checked = adapted.peft.get_base_model(), adapter.config, set()
    for path, layer in model.named_modules():
        if not is_adapter_layer(layer):
            continue
        base = base_of(layer)
        for variant in getattr(layer, "lora_variant", {}).values():
            if not type(variant).__name__.startswith("Dora"):
                raise refusal(path, f"A {type(variant).__name__} cannot be merged.")
        stacked = isinstance(layer, lora.ParamWrapper)
        if not stacked and (is_adapter_layer(layer.base_layer) or any(base.children())):
            problem = f"safeq merge takes no adapter on a {type(layer.base_layer).__name__}."
            raise refusal(path, problem, IN_MEMORY)
        if (kind := (type(layer), type(base), getattr(base, "bias", None) is None)) not in checked:
            checked.add(kind)
            with refusing(path):
                checks.check_layer(with_values(layer, _probe), None, saves=True)
    with refusing():
        checks.check_model(adapted.peft, None)
    by_expert = adapter_fit.is_by_expert(adapter.tensors)
    fused = any(isinstance(layer, lora.ParamWrapper) for layer in model.modules())
    if by_expert and fused and (config.use_rslora or config.alpha_pattern):
        raise refusal(
            CONFIG,
            "The adapter has factors for each expert, from transformers 4, and peft's conversion "
            "of them would not keep the scaling that use_rslora or alpha_pattern gave them.",
            "Merge it with transformers 4.",
        )


def with_values(layer: Any, fill: Callable[[str, Tensor], Tensor]) -> Any:
    """A copy of an adapter layer, with `fill(attribute, old)` for each tensor of its base."""
    layer = copy.deepcopy(layer, {id(p): p for p in layer.parameters()})
    base = base_of(layer)
    for name, old in list(base.named_parameters(recurse=False)):
        setattr(base, name, nn.Parameter(fill(name, old), requires_grad=False))
    for name, old in list(base.named_buffers(recurse=False)):
        setattr(base, name, _probe(name, old))
    return layer


def _probe(name: str, like: Tensor) -> Tensor:
    """Values to try a layer's forward on. They take the memory of one row."""
    row = torch.linspace(1, 2, like.shape[-1] if like.ndim else 1)
    return row.to(like.dtype).view(like.shape[-1:]).expand(like.shape)
