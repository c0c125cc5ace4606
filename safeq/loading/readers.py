"""The steps that transformers runs on each tensor between the checkpoint and the model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import get_module_from_name

from safeq import ops
from safeq.errors import CheckpointError
from safeq.experts.interface import STACK_NAMES, Shape, builds_stacks
from safeq.loading.keys import only_lines_up, pattern_for, rearranged
from safeq.private.transformers import dtype_plan, mark_initialized
from safeq.weights import LAYER_TYPES, QuantizedWeight, is_4bit, is_packed, quantize_dense
from safeq.weights.bnb.stacks import STATE_SUFFIXES, join, read_stack
from safeq.weights.bnb.state_dict import read_state_dict, stock_tensors
from safeq.weights.bnb.write import packed_parameter
from safeq.weights.format import BLOCKSIZE, PUBLISHED, as_parameter, flat_shape
from safeq.weights.quantize import would_be_erased


class Stop(BaseException):
    """Carries an error out of transformers' loop, which would log it and read on."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def stopping() -> Iterator[None]:
    try:
        yield
    except (ValueError, CheckpointError, torch.OutOfMemoryError) as error:
        raise Stop(error) from None


class LoadOp(ConversionOps):
    """What safeq's steps share."""

    def __init__(self, quantizer: Any, stock: list[ConversionOps]) -> None:
        self.hf_quantizer = quantizer  # by this name transformers knows not to cast the scales
        self.stock = stock

    def __deepcopy__(self, memo: dict[int, Any]) -> "LoadOp":
        return self  # transformers copies a converter for each tensor, and a step has no state

    def run_stock(self, tensors: Any, **context: Any) -> dict[str, Any]:
        for operation in self.stock:
            tensors = operation.convert(tensors, **context)
        return tensors

    def dense(self, model: Any, name: str, value: Tensor) -> Tensor:
        return value.to(self.dense_dtype(model, name))

    def dense_dtype(self, model: Any, name: str) -> torch.dtype:
        """The dtype that a parameter would get from a dense checkpoint."""
        plan = dtype_plan(model)
        kept = (dtype for glob, dtype in plan.items() if re.search(glob.replace("*", ".*"), name))
        return next(kept, model.get_parameter_or_buffer(name).dtype)

    @property
    def kind(self) -> Any:
        settings = self.hf_quantizer.quantization_config
        return "int8" if settings.load_in_8bit else settings.bnb_4bit_quant_type

    def pack(
        self, matrices: Any, shape: Sequence[int], dtype: torch.dtype | None = None
    ) -> nn.Parameter:
        settings = self.hf_quantizer.quantization_config
        weight = quantize_dense(
            matrices, shape, self.kind, settings.bnb_4bit_use_double_quant, dtype
        )
        return packed_parameter(weight, settings.bnb_4bit_quant_storage)


class Quantize(LoadOp):
    """Quantizes a dense stack, or a linear layer as transformers' own step does."""

    def convert(self, tensors: Any, **context: Any) -> dict[str, Any]:  # type: ignore[override]
        result = {}
        for name, value in tensors.items():
            shape, value = self.hf_quantizer.stacks.get(name), _only(value)
            module, role = get_module_from_name(context["model"], name)
            if shape is None and not (isinstance(module, LAYER_TYPES) and role == "weight"):
                result[name] = value  # from the same converter as quantized ones
            elif is_packed(value):  # by a reader
                result[name] = value
                if shape is None:
                    mark_initialized(module)
            elif shape is None:
                matrix = value.T if issubclass(module.source_cls, Conv1D) else value
                if _is_better_in_pieces(module, value) or self._stock_would_erase(matrix):
                    result[name] = self.pack([matrix], matrix.shape)
                    mark_initialized(module)
                else:
                    result |= self.run_stock({name: value}, **context)
            else:
                with stopping():
                    require_shape(name, value.shape, shape)
                    result[name] = self.pack(value, shape)
        return result

    def _stock_would_erase(self, matrix: Tensor) -> bool:
        floats = (
            self.kind == "int8" and self.hf_quantizer.quantization_config.llm_int8_has_fp16_weight
        )
        return not floats and would_be_erased([matrix], self.kind, matrix.dtype)


class ReadWeight(LoadOp):
    """Reads a "weight" from a quantized checkpoint, and dequantizes it if its module is dense."""

    def convert(self, tensors: Any, **context: Any) -> dict[str, Any]:  # type: ignore[override]
        model, name = context["model"], context["full_layer_name"]
        module, _ = get_module_from_name(model, name)
        saved = {key.removesuffix("$"): _only(value) for key, value in tensors.items()}
        if name not in self.hf_quantizer.saved.packed:
            return {name: self.dense(model, name, saved["weight"])}
        prefix = name.removesuffix("weight")
        shape = module.weight.shape[::-1] if isinstance(module, Conv1D) else module.weight.shape
        with stopping():
            saved = {prefix + key: value for key, value in saved.items()}
            reading = read_state_dict(saved, prefix, flat_shape(shape))
        if isinstance(module, LAYER_TYPES) and reading.weight.format.kind in PUBLISHED:
            mark_initialized(module)  # bitsandbytes would not read its state
            return {name: packed_parameter(reading.weight, reading.storage)}
        if isinstance(module, LAYER_TYPES):
            return self.run_stock(stock_tensors(reading), **context)
        value = ops.dequantize(reading.weight, torch.float32)
        value = value.T.contiguous() if isinstance(module, Conv1D) else value
        return {name: self.dense(model, name, value)}


class ReadStack(LoadOp):
    """Reads a stack of experts, whether it was saved dense or packed, whole or by expert."""

    def __init__(self, quantizer: Any, stock: list[ConversionOps], sources: list[str]) -> None:
        super().__init__(quantizer, stock)
        self.sources = sources

    def convert(self, tensors: Any, **context: Any) -> dict[str, Any]:  # type: ignore[override]
        model, name = context["model"], context["full_layer_name"]
        shape = tuple(model.get_parameter_or_buffer(name).shape)
        wanted = name in self.hf_quantizer.stacks
        with stopping():
            if name in self.hf_quantizer.saved.packed:
                weight = self._read_packed(tensors, name, shape)
                if wanted:
                    storage = self.hf_quantizer.quantization_config.bnb_4bit_quant_storage
                    return {name: packed_parameter(weight, storage)}
                value = ops.dequantize(weight, torch.float32)
                value = as_parameter(value, shape, weight.format.kind)
                return {name: self.dense(model, name, value)}

            if wanted and only_lines_up(self.stock):  # no dense stack is ever built
                pieces = self._in_order(tensors, name, shape)
                for piece in pieces:
                    require_shape(name, piece.shape, self._piece_shape(shape))
                return {name: self.pack(pieces, shape, self.dense_dtype(model, name))}

            saved = {
                s: tensors.pop(pattern_for(s)) for s in self.sources if pattern_for(s) in tensors
            }
            (value,) = self.run_stock(saved, **context | {"source_patterns": self.sources}).values()
            value = self.dense(model, name, _only(value))
            if wanted:
                require_shape(name, value.shape, shape)
            return {name: self.pack(value, shape) if wanted else value}

    def _piece_shape(self, shape: Shape) -> tuple[int, int]:
        return shape[1] // len(self.sources), shape[2]

    def _in_order(self, tensors: Any, name: str, shape: Shape, suffix: str = "") -> list[Tensor]:
        """The tensors that were saved by expert, in the stack's order."""
        lists = [tensors.get(pattern_for(source, suffix), []) for source in self.sources]
        for source, found in zip(self.sources, lists, strict=True):
            if len(found) != shape[0]:
                raise CheckpointError(
                    f"{name} has {shape[0]} experts, but the checkpoint has {len(found)} tensors "
                    f"named {source}{suffix}."
                )
        return [tensor for expert in zip(*lists, strict=True) for tensor in expert]

    def _read_packed(self, tensors: Any, name: str, shape: Shape) -> QuantizedWeight:
        patterns = {end: pattern_for(self.sources[0], end) for end in ("", *STATE_SUFFIXES)}
        suffixes = [end for end, pattern in patterns.items() if pattern in tensors]
        if only_lines_up(self.stock):
            columns = [self._in_order(tensors, name, shape, end) for end in suffixes]
            pieces = []
            for index, values in enumerate(zip(*columns, strict=True)):
                key = f"{name}[{index // len(self.sources)}]"
                saved = {key + end: value for end, value in zip(suffixes, values, strict=True)}
                pieces.append(read_stack(saved, key, self._piece_shape(shape)))
            return join(pieces, shape, name)
        if self.stock and not re.search(self.sources[0], name):
            raise rearranged(name)
        return read_stack(
            {name + end: _only(tensors[patterns[end]]) for end in suffixes}, name, shape
        )


def with_readers(quantizer: Any, conversions: list[Any], linear: list[Any]) -> list[Any]:
    """`conversions`, with safeq's reader in those that build a stack, and readers for the rest.

    `linear` are the stock quantizer's conversions, which read bitsandbytes' linear layers.
    """

    def reader(sources: list[str], target: str, stock: list[ConversionOps]) -> WeightConverter:
        patterns = [pattern_for(source, end) for source in sources for end in ("", *STATE_SUFFIXES)]
        return WeightConverter(patterns, target, [ReadStack(quantizer, stock, sources)])

    result = []
    for old in conversions:
        new = old
        if (
            isinstance(old, WeightConverter)
            and builds_stacks(old)
            and len(old.target_patterns) == 1
        ):
            new = reader(old.source_patterns, old.target_patterns[0], old.operations)
            copy_scope(old, new)
        result.append(new)
    if quantizer.pre_quantized:
        result += [reader([rf"\.{name}"], f".{name}", []) for name in STACK_NAMES]
    for old in linear:
        patterns = [pattern_for(source) for source in old.source_patterns]
        result.append(WeightConverter(patterns, "weight", [ReadWeight(quantizer, old.operations)]))
    return result


def copy_scope(old: WeightConverter, new: WeightConverter) -> None:
    for scope in "scope_prefix", "base_model_prefix":
        if hasattr(old, scope):  # transformers 5.9 has only the first
            setattr(new, scope, getattr(old, scope))


def _is_better_in_pieces(module: Any, value: Tensor) -> bool:
    """On a CPU, quantizing a layer whole takes many times its size."""
    plain = is_4bit(module) and module.source_cls is nn.Linear
    return plain and value.is_cpu and value.numel() % BLOCKSIZE == 0


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) else value


def require_shape(name: str, found: Any, expected: Any) -> None:
    if tuple(found) != tuple(expected):  # transformers checks no shape that will be quantized
        raise CheckpointError(
            f"{name} needs the shape {list(expected)}, but the checkpoint has {list(found)}."
        )
