"""transformers' bitsandbytes quantizers, changed in what they quantize and what they leave."""

import re
import warnings
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn
from transformers import BitsAndBytesConfig, KernelConfig
from transformers.integrations import replace_with_bnb_linear
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name, should_convert_module

from safeq.configs import saved_quantization
from safeq.diagnosis.parents import must_stay_dense
from safeq.errors import describe, let_interrupts_through
from safeq.experts import interface
from safeq.experts.interface import Shape, save_as_they_are
from safeq.experts.module import Experts, swap_in
from safeq.loading.encodings import Encoding, Mxfp4, Packed, encoding_of
from safeq.loading.keys import HEADS, SavedParameters, refuse_missing, scan_headers
from safeq.loading.published import (
    PublishedConfig,
    is_as_published,
    published_state,
    with_published_readers,
)
from safeq.loading.readers import LoadOp, Quantize, with_readers
from safeq.loading.settings import METHOD_4BIT, METHOD_INT8
from safeq.merging.config import leave_record
from safeq.merging.dense import dense_experts, dense_linear
from safeq.merging.math import Tally
from safeq.merging.sites import device_of
from safeq.private.transformers import CONVERSIONS, HAS_ADAPTER
from safeq.repairs.skip_list import skipping_only, usual_skips
from safeq.weights import quantized_layers
from safeq.weights.bnb.formats import BLOCKSIZES
from safeq.weights.bnb.layers import stated_kind
from safeq.weights.format import BLOCKSIZE, PUBLISHED

_OFFLOADED = ("cpu", "disk")
# Early releases let a quantizer add conversions, but not change the architecture's own.
_EDITS_CONVERSIONS = hasattr(HfQuantizer, "update_weight_conversions")
# These Hub kernels multiply by the `.weight` of Mamba's projections, so an adapter there would
# never train. Without them the mixer calls its layers, between the convolution and the scan.
_WHOLE_MIXERS = {"mamba_inner_fn", "mamba_split_conv1d_scan_combined"}
_DEVICE_TYPES = ("cuda", "rocm", "xpu", "cpu")


class _Selective(HfQuantizer):
    """Quantizes only what the checkpoint holds and nothing needs dense."""

    quantization_config: Any
    saved: SavedParameters
    encoding: Encoding | None = None  # of a checkpoint that is not bitsandbytes', while it loads
    stacks: dict[str, Shape]  # those that will be 4-bit, by the names of their parameters
    layers: list[str]  # the linear layers and the layers of experts that will be quantized
    requested_skips: list[str]  # as the user gave them, for the report
    saved_skips: list[str] | None  # what a later load must leave dense; None means the usual

    def _process_model_before_weight_loading(
        self, model: Any, device_map: Any = None, checkpoint_files: Any = None, **kwargs: Any
    ) -> None:
        settings = self.quantization_config
        files = checkpoint_files, settings.options["key_mapping"], settings.options["weights_only"]
        self.encoding = encoding_of(settings.options["published"])
        self.saved = scan_headers(model, *files, self.encoding)
        if self.pre_quantized and _split_experts(model, self.saved):
            self.saved = scan_headers(model, *files, self.encoding)
        if not (self.saved.packed or self.saved.scaled):
            self.encoding = None
        if settings.options["complete"]:
            refuse_missing(model, self.saved.held)
        if self.saved.converted and not _EDITS_CONVERSIONS:
            raise RuntimeError(
                f"The checkpoint holds {min(self.saved.converted)} quantized, in a layout that "
                f"transformers {transformers.__version__} cannot hand to safeq. Upgrade to "
                "transformers 5.9 or later, or load the model's 16-bit checkpoint."
            )
        # The tensors decide. Experts that `replace_parameter_4bit` packed are saved without a
        # quantization config, and a model that was dequantized may have kept its own.
        self.pre_quantized = bool(self.saved.packed or self.encoding)
        usual = usual_skips(model)
        self.requested_skips = list(settings.llm_int8_skip_modules or ())
        skips = [*usual, *_heads(model), *self.requested_skips]
        if not self.pre_quantized:
            skips += settings.options["saved_skips"]
        if settings.llm_int8_enable_fp32_cpu_offload:
            skips += _offloaded(device_map)
        self.modules_to_not_convert = skips

        linear = [
            n for n, m in model.named_modules() if type(m) is nn.Linear or isinstance(m, Conv1D)
        ]
        experts = [n for n, m in model.named_modules() if interface.is_supported(m)]
        supplied = self.saved.packed
        if not self.pre_quantized or (self.encoding and not settings.options["as_published"]):
            supplied = supplied | self.saved.dense
        supplied = supplied - {f"{name}.weight" for name in must_stay_dense(model)}
        chosen = [
            n for n in linear if f"{n}.weight" in supplied and should_convert_module(n, skips)
        ]
        self.stacks = {}
        self.layers = chosen + [name for name in experts if self._choose_experts(model, name)]
        if not (self.layers or self.saved.packed):
            raise _nothing_to_quantize(model)

        dense = sorted({*linear, *experts} - {*self.layers})
        self.saved_skips = None
        if any(should_convert_module(name, usual) for name in dense):
            self.saved_skips = [skipping_only(name, self.layers) for name in dense]
        if chosen:
            exact = f"(?:{'|'.join(map(re.escape, dense))})$"
            replace_with_bnb_linear(
                model, [exact], settings, self.pre_quantized and not self.encoding
            )
        self._refuse_offloading(device_map)
        _exclude_kernels(model, {*experts} & {*self.layers})
        if not settings.options["asks_for_kernels"]:
            _make_kernels_optional(model)

    def _choose_experts(self, model: Any, name: str) -> bool:
        settings, module = self.quantization_config, model.get_submodule(name)
        keys = {f"{name}.{stack}": stack for stack in interface.stack_names(module)}
        packed = keys.keys() & self.saved.packed
        skips = self.modules_to_not_convert + ([] if packed else settings.options["saved_skips"])
        as_published = self.encoding and settings.options["as_published"]
        if not all(should_convert_module(key, skips) for key in (name, *keys)):
            return False
        if as_published and not packed:
            return False

        shapes: dict[str, Any] = {n: tuple(p.shape) for n, p in module.named_parameters()}
        reason = interface.unsupported(module, shapes, min(BLOCKSIZES) if packed else BLOCKSIZE)
        if as_published and len(packed) < len(keys):
            reason = f"the checkpoint has only {min(packed)} in 4 bits"
        if packed and isinstance(self.encoding, Mxfp4) and not vars(module).get("is_transposed"):
            reason = "MXFP4 stacks are gpt-oss's, and these experts are laid out otherwise"
        if settings.load_in_8bit:
            reason = "experts have no int8 format, so use load_in_4bit"
        for_dense = settings.options["asks_for_kernels"] if _kernels_around(model, name) else []
        for option in for_dense + settings.options["need_dense_experts"]:
            reason = f"`{option}` chooses kernels for dense experts, so leave it out"
        for key in sorted(keys.keys() - packed - self.saved.dense):
            reason = reason or f"the checkpoint has no {key} of {list(shapes[keys[key]])}"
        if reason is not None:
            raise ValueError(
                f"Cannot quantize {name}, a {type(module).__name__}: {reason}. To leave the "
                f"experts dense, set llm_int8_skip_modules=[{name.rpartition('.')[2]!r}]."
            )
        self.stacks |= {key: shapes[stack] for key, stack in keys.items()}
        for key in packed:  # transformers 5.17 casts floats to their parameter's dtype
            empty = module.get_parameter(keys[key]).requires_grad_(False)
            empty.data = empty.data.to(settings.bnb_4bit_quant_storage)
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        super().validate_environment(*args, **kwargs)
        if hasattr(self, "layers"):  # transformers calls again with the map that it has inferred
            self._refuse_offloading(kwargs.get("device_map"))

    def _refuse_offloading(self, device_map: Any) -> None:
        places = _offloaded(device_map) if self.quantization_config.load_in_4bit else []
        for layer in self.layers:
            if any(not place or f"{layer}.".startswith(f"{place}.") for place in places):
                raise ValueError(
                    f"The device map offloads {layer}, and offloading discards a 4-bit layer's "
                    "scales. Give the model more memory, or write the device_map as a dict and "
                    "set llm_int8_enable_fp32_cpu_offload=True, which leaves those blocks dense."
                )

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.stacks or super().param_needs_quantization(model, param_name)

    def get_quantize_ops(self) -> Quantize:
        return Quantize(self, [super().get_quantize_ops()])

    def update_weight_conversions(self, conversions: list[Any], model: Any = None) -> list[Any]:
        if self.encoding:
            return with_published_readers(self, conversions)
        return with_readers(self, conversions, super().get_weight_conversions())

    def get_weight_conversions(self) -> list[Any]:
        if _EDITS_CONVERSIONS:
            return super().get_weight_conversions()
        return self.update_weight_conversions([])

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        settings = self.quantization_config
        layers: dict[nn.Module, dict[str, Shape]] = {}
        for key, shape in self.stacks.items():
            module, name = get_module_from_name(model, key)
            layers.setdefault(module, {})[name] = shape
            if module.get_parameter(name).dim() == 3:  # its converter makes several stacks at once
                setattr(
                    module, name, self.get_quantize_ops().pack(getattr(module, name).data, shape)
                )
        for module, shapes in layers.items():
            swap_in(module, shapes, settings.bnb_4bit_compute_dtype)

        vars(model)[CONVERSIONS] = [
            conversion
            for conversion in vars(model)[CONVERSIONS]
            if not any(isinstance(step, LoadOp) for step in getattr(conversion, "operations", ()))
        ]
        for conversion in vars(model)[CONVERSIONS]:
            conversion.quantization_operation = None
        packed = [*(f"{name}.weight" for name, _ in quantized_layers(model)), *self.stacks]
        save_as_they_are(model, packed)

        # From here on it is a bitsandbytes model, to Trainer and in the files that it saves.
        fields = settings.to_dict() | {"llm_int8_skip_modules": self.saved_skips}
        plain = self.quantization_config = BitsAndBytesConfig(**fields)
        model.config.quantization_config, model.quantization_method = plain, plain.quant_method
        if isinstance(self.encoding, Packed) and is_as_published(self.saved.packed, {*packed}):
            model.config.quantization_config = PublishedConfig(**self.encoding.settings)
        if not self.saved.packed:  # a dense merge has been rounded so that it survives
            leave_record(model, None)
        del self.saved, self.layers, self.encoding
        return super()._process_model_after_weight_loading(model, **kwargs)


@register_quantizer(METHOD_4BIT)
class Quantizer(_Selective, Bnb4BitHfQuantizer):
    """The `hf_quantizer` of a 4-bit model from `safeq.load`."""

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        """Bytes for each value, scales included. Device maps are sized by this."""
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        if isinstance(self.encoding, Packed) and param_name in self.saved.packed:
            return self.encoding.bytes_per_value()
        # Experts that were saved one by one get float32 scales.
        joined = hasattr(self, "saved") and param_name in self.saved.by_expert
        double = self.quantization_config.bnb_4bit_use_double_quant and not joined
        return 0.5 + (1 + 4 / 256 if double else 4) / BLOCKSIZE

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """A model whose quantized weights are all as they were published is saved so again."""
        encoding = encoding_of(saved_quantization(model.config))
        if not isinstance(encoding, Packed) or vars(model).get(HAS_ADAPTER):
            return super().get_state_dict_and_metadata(model, *args, **kwargs)
        return published_state(model, encoding), {}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        """transformers' own step, after one for the experts and the formats that it lacks."""
        layers = [(name, m) for name, m in model.named_modules() if isinstance(m, Experts)]
        if any(name.endswith(".base_layer") for name, _ in layers):
            raise RuntimeError("Cannot dequantize experts that have adapters: call safeq.merge.")
        for name, layer in layers:
            model.set_submodule(name, dense_experts(layer, None, dtype, device_of(layer)))
        for name, linear in list(quantized_layers(model)):
            if stated_kind(linear) in PUBLISHED:
                dense = dense_linear(linear, None, dtype, device_of(linear), Tally())
                model.set_submodule(name, dense.to(dtype))
        if any(quantized_layers(model)):
            model = super()._dequantize(model, dtype)
        vars(model).pop(CONVERSIONS, None)  # so that it saves as its architecture does
        return model


@register_quantizer(METHOD_INT8)
class Int8Quantizer(_Selective, Bnb8BitHfQuantizer):
    """The `hf_quantizer` of an int8 model from `safeq.load`."""


def _heads(model: nn.Module) -> list[str]:
    """Entries for the skip list. transformers' own list misses a head that has a bias."""
    last = [name for name, _ in model.named_parameters()][-1].rpartition(".")[0]
    names = [name for name, _ in model.named_children() if name.endswith(HEADS)]
    if type(model.get_submodule(last)) is nn.Linear:
        names.append(last)
    return [rf"{re.escape(name)}(?=\.|$)" for name in names]


def _split_experts(model: Any, saved: SavedParameters) -> bool:
    """bitsandbytes checkpoints of Llama 4 hold a linear layer for each expert, and no stacks."""
    split = False
    for name, module in list(model.named_modules()):
        entry: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
        splits = entry and "bitsandbytes" in entry["quantization_methods"]
        if splits and not any(key in saved.dense for key, _ in module.named_parameters(name)):
            with torch.device("meta"):
                model.set_submodule(name, entry["module_name"](model.config.get_text_config()))
            split = True
    return split


def _nothing_to_quantize(model: nn.Module) -> ValueError:
    kinds = {type(module) for module in model.modules() if isinstance(module, nn.Linear)}
    if own := sorted(kind.__name__ for kind in kinds - {nn.Linear}):
        cause = f"transformers quantizes plain nn.Linear layers, and not its {own[0]}"
    else:
        cause = "each linear layer is a head, tied, on the skip list or not in the checkpoint"
    return ValueError(
        f"Nothing in {type(model).__name__} can be quantized: {cause}. For the dense model, call "
        "from_pretrained."
    )


def _offloaded(device_map: Any) -> list[str]:
    """The modules that accelerate will keep away from the device that runs them."""
    if not isinstance(device_map, dict):
        return []
    on_cpu = set(map(str, device_map.values())) <= set(_OFFLOADED)
    away = ("disk",) if on_cpu else _OFFLOADED
    return [name for name, place in device_map.items() if str(place) in away]


def _kernels_around(model: nn.Module, name: str) -> set[str]:
    """The names of the Hub kernels that can replace the `forward` of a module or its parents."""
    steps = name.split(".")
    modules: Any = (model.get_submodule(".".join(steps[:end])) for end in range(len(steps) + 1))
    return {module.kernel_layer_name for module in modules if hasattr(module, "kernel_layer_name")}


def _exclude_kernels(model: Any, experts: Collection[str]) -> None:
    """Keep Hub kernels off quantized `experts`, whose bytes they would take for weights.

    transformers chooses again on each `train()` and `eval()`, and reads this config each time.
    """
    config = KernelConfig()
    config.store_registered_layer_names(model)
    names = _WHOLE_MIXERS & {*config.registered_layer_names.values()}
    if names := names.union(*(_kernels_around(model, name) for name in experts)):
        # A kernel that has no repository for any mode leaves the module's own `forward`.
        config.kernel_mapping = {name: {kind: {} for kind in _DEVICE_TYPES} for name in names}
        model.kernel_config = config


def _make_kernels_optional(model: Any) -> None:
    """`from_pretrained` ends by fetching the kernels, and offline would discard the model."""

    def set_use_kernels(*args: Any, **kwargs: Any) -> None:
        del model.set_use_kernels
        try:
            model.set_use_kernels(*args, **kwargs)
        except Exception as error:  # the Hub's errors share no base class with its transport's
            let_interrupts_through(error)
            model.reset_kernels()
            warnings.warn(
                "safeq: the model runs without transformers' Hub kernels, which did not load. "
                f"Pass use_kernels=False to skip them. The cause: {describe(error)}",
                stacklevel=2,
            )

    model.set_use_kernels = set_use_kernels
