"""`safeq.merge`: the walk that replaces every wrapped or quantized module by a stock one."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import nn
from tqdm import tqdm

from safeq import blocks
from safeq.merging import checks, config, dense, placement
from safeq.merging.math import Tally
from safeq.merging.quantized import adapters_rounded_in
from safeq.merging.sites import is_quantized, naming_layer, stays_quantized, unwrapped
from safeq.nn.hooks import share_hooks
from safeq.nn.swap import adapter_layers, base_of, is_adapter_layer
from safeq.repairs.watching import stop_watching
from safeq.weights.snapshot import signals_deferred, undone_on_error


def merge(
    model: nn.Module,
    *,
    quantized: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> nn.Module:
    """Return the dense model, its active adapters summed in full precision and then rounded.

    With `quantized`, the layers keep their format instead, and the sums are rounded to it
    stochastically. `dtype` is then that of the other parameters.

    Like peft's `merge_and_unload`, this consumes `model`: use the result. `dtype` defaults to the
    one that the model was loaded in, and `device` to where each layer is. If it raises, as it does
    when the result would not fit or would not survive saving, nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"safeq.merge takes a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(quantized, bool):
        raise TypeError(f"quantized must be True or False, not {quantized!r}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    # A tensor resolves "cuda" to an index, and fails early on a device that is not there.
    place = None if device is None else torch.empty(0, device=device).device
    return merge_model(model, quantized=quantized, dtype=dtype, device=place)


def merge_model(
    model: nn.Module,
    *,
    names: list[str] | None = None,
    quantized: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    progressbar: bool = False,
) -> nn.Module:
    checks.check_model(model, names, quantized)
    precision = placement.Precision(model, dtype)
    placement.check_fit(model, precision.dtype, device, quantized)
    saves = bool(config.pretrained_parts(model))
    with (
        ExitStack() as ending,
        adapters_rounded_in(model, names, saves) if quantized else nullcontext(),
        undone_on_error(model),
        tqdm(desc="Merging", unit=" layers", disable=not progressbar) as progress,
    ):
        walk = _Walk(names, quantized, precision, device, saves, progress)
        merged = walk.visit(model, "")
        if saves:
            checks.check_loadable(merged, quantized)
        if device is not None:
            placement.gather(merged, device)
        precision.cast(merged, "")
        config.reconcile_ties(merged)
        if quantized:
            config.forget_adapters(merged, precision.dtype)
        else:
            config.forget_quantization_and_adapters(merged, precision.dtype)
        config.leave_record(merged, walk.tally.record())
        # From here on, Ctrl-C would undo only a part: it waits until every rollback is given up.
        ending.enter_context(signals_deferred())
        blocks.remove(model)
        if not quantized:
            stop_watching(merged)
    return merged


@dataclass
class _Walk:
    names: list[str] | None  # None stands for each layer's active adapters
    quantized: bool  # whether the quantized weights stay, their adapters being in them by now
    precision: placement.Precision
    device: torch.device | None
    saves: bool  # whether a config describes the model, so that its layers must stay as described
    progress: Any
    tally: Tally = field(default_factory=Tally)
    done: dict[nn.Module, nn.Module] = field(default_factory=dict)  # a module may be used twice

    def visit(self, module: nn.Module, path: str) -> nn.Module:
        """What takes the module's place."""
        if module not in self.done:
            self.done[module] = self._replacement(module, path)
        return self.done[module]

    def _replacement(self, module: Any, path: str) -> nn.Module:
        if (inner := unwrapped(module)) is not module:
            return self.visit(inner, path)
        if isinstance(module, AuxiliaryTrainingWrapper):
            inner = self.visit(self._trained_copy(module, path), path)
        elif self.quantized and stays_quantized(base_of(module)):
            inner = base_of(module)
            for layer in adapter_layers(module)[::-1]:
                share_hooks(layer, inner)
            return inner
        elif is_adapter_layer(module) or is_quantized(module):
            inner = self.visit(self._merged_layer(module, path), path)
        else:
            for name, child in list(module._modules.items()):
                if child is not None:
                    module._modules[name] = self.visit(child, f"{path}.{name}".lstrip("."))
            return module
        if not is_quantized(module):  # whose hooks its dense form already has
            share_hooks(module, inner)
        return inner

    def _trained_copy(self, wrapper: Any, path: str) -> nn.Module:
        """The module of `modules_to_save` or `trainable_token_indices` that is in effect."""
        if not isinstance(wrapper, ModulesToSaveWrapper):
            return wrapper.token_adapter
        wanted = wrapper.active_adapters if self.names is None else self.names
        chosen = [name for name in wanted if name in wrapper.modules_to_save]
        if not chosen:
            return wrapper.original_module
        with naming_layer(path):
            if len(chosen) > 1:
                raise ValueError(f"The adapters {chosen} each have their own copy of it.")
            checks.require_finite(wrapper.modules_to_save[chosen[0]])
        return wrapper.modules_to_save[chosen[0]]

    def _merged_layer(self, layer: nn.Module, path: str) -> nn.Module:
        if isinstance(layer, TrainableTokensLayer) and is_quantized(layer.base_layer):
            # A tied head that the skip list missed is dense, but still of bitsandbytes' class.
            layer.base_layer = self.visit(layer.base_layer, path)
        with naming_layer(path):
            checks.check_layer(layer, self.names, self.saves)
            merged = dense.merged(layer, self.names, self.precision, self.device, path, self.tally)
        self.progress.update()
        return merged
