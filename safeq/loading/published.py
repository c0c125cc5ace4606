"""Loading a checkpoint in a published encoding, and saving the model in it again."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.utils.quantization_config import QuantizationConfigMixin

from safeq import ops
from safeq.errors import CheckpointError
from safeq.experts.interface import STACK_NAMES, builds_stacks
from safeq.loading.encodings import Encoding, Fp8, Int4, Packed
from safeq.loading.keys import only_lines_up, pattern_for, weight_of
from safeq.loading.readers import LoadOp, ReadStack, copy_scope, require_shape, stopping
from safeq.weights import QuantizedWeight, is_sharded, layers_and_stacks, row_range
from safeq.weights.bnb.checks import fault, naming
from safeq.weights.bnb.stacks import STATE_SUFFIXES, join
from safeq.weights.bnb.tracking import final_weight
from safeq.weights.bnb.write import packed_parameter
from safeq.weights.format import as_parameter


class PublishedConfig(QuantizationConfigMixin):
    """A checkpoint's quantization config as it is saved. transformers' own may need a package."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class ReadPublished(LoadOp):
    """Reads the tensors of one of transformers' converters, whose own steps are `stock`."""

    supports_many_to_many = True

    def __init__(self, quantizer: Any, stock: list[ConversionOps], sources: list[str]) -> None:
        super().__init__(quantizer, stock)
        self.sources = sources

    def convert(self, tensors: Any, **context: Any) -> dict[str, Any]:  # type: ignore[override]
        model, name, quantizer = context["model"], context["full_layer_name"], self.hf_quantizer
        with stopping():
            if name in quantizer.saved.packed:
                return {name: self._packed(tensors, model, name)}
            dtype = self.dense_dtype(model, name)
            dense = {source: self._floats(tensors, source, name, dtype) for source in self.sources}
        dense = {source: values for source, values in dense.items() if values}
        if name in quantizer.stacks and len(context["target_patterns"]) == 1:
            by_pattern = {pattern_for(source): values for source, values in dense.items()}
            return ReadStack(quantizer, self.stock, self.sources).convert(by_pattern, **context)
        if self.stock:
            return self.run_stock(dense, **context | {"source_patterns": self.sources})
        value = dense[self.sources[0]][0]
        if name in quantizer.saved.scaled:
            with stopping():
                require_shape(name, value.shape, model.get_parameter(name).shape)
        return {name: value}

    def _groups(self, tensors: Any, source: str, name: str) -> list[dict[str, Tensor]]:
        """For each expert, or else once, the tensors of `source` by their suffixes."""
        patterns = {end: pattern_for(source, end) for end in _suffixes(self.hf_quantizer.encoding)}
        columns = {end: tensors.pop(at) for end, at in patterns.items() if at in tensors}
        if len(set(map(len, columns.values()))) > 1:
            counts = ", ".join(f"{len(v)} named {source}{end}" for end, v in columns.items())
            raise CheckpointError(
                f"The experts of {name} are not all saved alike: the checkpoint has {counts}."
            )
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _floats(self, tensors: Any, source: str, name: str, dtype: torch.dtype) -> list[Tensor]:
        encoding, groups = self.hf_quantizer.encoding, self._groups(tensors, source, name)
        values: list[Tensor] = []
        several = len(groups) > 1
        while groups:  # each is let go once it is dense
            saved = groups.pop(0)
            with naming(f"{name}[{len(values)}]" if several else name):
                if isinstance(encoding, Fp8) and name in self.hf_quantizer.saved.scaled:
                    values.append(encoding.read(saved, "", dtype))
                else:
                    values.append(
                        saved[""].to(dtype) if saved[""].is_floating_point() else saved[""]
                    )
        return values

    def _packed(self, tensors: Any, model: Any, name: str) -> Tensor:
        quantizer, shape = self.hf_quantizer, tuple(model.get_parameter(name).shape)
        lists = [self._groups(tensors, source, name) for source in self.sources]
        if not only_lines_up(self.stock):
            weight = self._read(lists[0][0], name, shape)
        elif {len(found) for found in lists} != {shape[0]}:
            raise CheckpointError(
                f"{name} has {shape[0]} experts, but the checkpoint has "
                f"{' and '.join(str(len(found)) for found in lists)} of its matrices."
            )
        else:
            piece = shape[1] // len(lists), shape[2]
            experts = enumerate(zip(*lists, strict=True))
            pieces = [self._read(s, f"{name}[{at}]", piece) for at, own in experts for s in own]
            weight = join(pieces, shape, name)
        if quantizer.param_needs_quantization(model, name):
            return packed_parameter(weight, quantizer.quantization_config.bnb_4bit_quant_storage)
        values = ops.dequantize(weight, torch.float32)
        return self.dense(model, name, as_parameter(values, shape, weight.format.kind))

    def _read(self, saved: dict[str, Tensor], name: str, shape: Sequence[int]) -> QuantizedWeight:
        with naming(name):
            weight, found = self.hf_quantizer.encoding.read(saved, "")
            if found != tuple(shape):
                raise fault("wrong-size", "shape", f"the model's {list(shape)}", str(list(found)))
        return weight


def _suffixes(encoding: Encoding) -> list[str]:
    """With the empty one, of parameters that are dense."""
    return list(dict.fromkeys(("", *encoding.suffixes)))


def with_published_readers(quantizer: Any, conversions: list[Any]) -> list[Any]:
    """`conversions`, with a reader in those that need one, and readers for all other weights.

    transformers would cast the scales, unless it takes the checkpoint for one that needs no more
    quantizing. So each converter is told to quantize its own results.
    """

    def reader(sources: list[str], targets: list[str], stock: list[Any]) -> WeightConverter:
        if len(targets) > 1 and not hasattr(ConversionOps, "supports_many_to_many"):
            raise RuntimeError(
                f"The checkpoint holds {sources[0]} in FP8, and transformers "
                f"{transformers.__version__} cannot split such a weight. Upgrade to transformers "
                "5.27 or later, or load the model's 16-bit checkpoint."
            )
        ends = _suffixes(quantizer.encoding)
        patterns = [pattern_for(source, end) for source in sources for end in ends]
        return WeightConverter(patterns, list(targets), [ReadPublished(quantizer, stock, sources)])

    result = []
    for old in conversions:
        sources, targets = old.source_patterns, old.target_patterns
        by_module = quantizer.saved.converters.get(tuple(sources))
        stacks = builds_stacks(old) and len(targets) == 1
        if not isinstance(old, WeightConverter) or (by_module is None and not stacks):
            result.append(old)
            continue
        if by_module:  # the old one still reads the biases
            sources, targets = [*map(weight_of, sources)], [*map(weight_of, targets)]
        new = reader(sources, targets, old.operations)
        copy_scope(old, new)
        result += [new, old] if by_module else [new]
    result += [reader([rf"\.{name}"], [f".{name}"], []) for name in (*STACK_NAMES, "weight")]
    for conversion in result:
        if isinstance(conversion, WeightConverter):
            conversion.quantization_operation = quantizer.get_quantize_ops()
    return result


class Writer:
    """Gives a model's quantized parameters the keys and the bytes that they were published with."""

    def __init__(self, model: Any, encoding: Packed) -> None:
        self.model, self.encoding = model, encoding
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self.by_expert = [c for c in converters if only_lines_up(c.operations)]

    def tensors(self, name: str, weight: QuantizedWeight, shape: Any) -> dict[str, Tensor]:
        """On the CPU, so that a GPU need not hold the model twice."""
        if weight.format.kind != self.encoding.kind:
            raise ValueError(
                f"Cannot save {name} in the model's format, {self.encoding.kind}: its weight has "
                f"been replaced by one in {weight.format.describe()}."
            )
        whole = len(shape) == 2 or name.rpartition(".")[2] in self.encoding.names
        keys = [name] if whole else self.pieces(name, shape)
        if not keys:
            raise ValueError(
                f"Cannot save {name} expert by expert, as it was published. If it has an adapter, "
                "save the peft model, or call safeq.merge(model, quantized=True) first."
            )
        height = weight.format.out_features // len(keys)
        saved: dict[str, Tensor] = {}
        for index, key in enumerate(keys):
            part = weight if whole else row_range(weight, index * height, (index + 1) * height)
            with naming(key):
                saved |= {k: t.cpu() for k, t in self.encoding.write(part, key, shape).items()}
        return saved

    def pieces(self, name: str, shape: Any) -> list[str]:
        """The keys of a stack's matrices in its own order, if checkpoints hold them one by one."""
        for converter in self.by_expert:
            undo: Any = converter.reverse_transform()
            first, pattern = undo.rename_source_key(name)
            if pattern is not None:
                undo.add_tensor(first, name, pattern, torch.empty(shape, device="meta"))
                keys = list(undo.convert(first, model=self.model, config=self.model.config))
                return [key for expert in range(shape[0]) for key in keys[expert :: shape[0]]]
        return []


def is_as_published(saved: set[str], packed: set[str]) -> bool:
    """Whether a checkpoint's config still describes a model with these `packed` parameters.

    `saved` are those that the checkpoint has packed. Of them, only a linear layer may be dense now.
    """
    stacks = {name for name in saved if not name.endswith(".weight")}
    return bool(packed) and stacks <= packed <= saved


def published_state(model: Any, encoding: Packed) -> dict[str, Tensor]:
    """The state dict that `save_pretrained` writes. The config is made to agree with it."""
    state, writer, packed = model.state_dict(), Writer(model, encoding), []
    for name, layer in layers_and_stacks(model):
        if is_sharded(layer):
            raise RuntimeError(
                f"Cannot save {name} in its published format while FSDP has sharded it. Save the "
                "adapter, which is all that has changed."
            )
        if (weight := final_weight(layer)) is None:
            continue
        key = name if "owner" in vars(layer) else f"{name}.weight"
        for suffix in ("", *STATE_SUFFIXES):
            state.pop(key + suffix, None)
        state |= writer.tensors(key, weight, vars(layer).get("shape", weight.shape))
        packed.append(name)
    for name in [name for name, tensor in state.items() if tensor.dim() == 3]:
        if keys := writer.pieces(name, state[name].shape):  # experts that were published dense
            matrices = state.pop(name).flatten(0, 1).chunk(len(keys))
            state |= {k: m.to("cpu", copy=True) for k, m in zip(keys, matrices, strict=True)}
    model.config.quantization_config = published_config(model, encoding, packed)
    return state


def published_config(model: nn.Module, encoding: Packed, packed: Iterable[str]) -> PublishedConfig:
    """The checkpoint's config, which also excepts the layers that are new or have become dense."""
    settings = dict(encoding.settings)
    if isinstance(encoding, Int4):
        ignored, packed = list(settings.get("ignore") or ()), set(packed)
        targets = [target for group in encoding.groups for target in group.get("targets") or ()]
        settings["ignore"] = ignored + [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | nn.Embedding) and name not in packed
            if _matches(name, layer, targets) and not _matches(name, layer, ignored)
        ]
    return PublishedConfig(**settings)


def _matches(name: str, layer: nn.Module, entries: list[str]) -> bool:
    """compressed-tensors selects a layer by its name, its class, or a pattern after "re:"."""
    names = {name, *(cls.__name__ for cls in type(layer).__mro__)}
    return any(e in names or (e.startswith("re:") and re.match(e[3:], name)) for e in entries)
