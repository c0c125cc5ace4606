"""A model's tensors against the architecture that its config describes, both ways."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import GENERATION_CONFIG_NAME

from safeq import experts
from safeq.checkpoints.contents import Contents
from safeq.checkpoints.files import Files, read_config
from safeq.diagnosis.bypass import find_bypasses
from safeq.loading import dry_run
from safeq.loading.dry_run import LoadFailure
from safeq.loading.keys import KeyMap
from safeq.report import Finding
from safeq.weights import LAYER_TYPES, quantized_layers, saved_shape
from safeq.weights.format import PUBLISHED

RESTORE = "Restore the config.json that was saved with these weights."
NEEDS_SAFEQ_LOAD = "needs-safeq-load"


def compare(contents: Contents, by_stock: bool) -> list[Finding]:
    """What would go wrong in `from_pretrained`, or after it."""
    saved = contents.config or {}
    try:
        config = dry_run.read_architecture(saved, contents.files.folder, contents.tensors)
        if config is None:
            return [_unknown(saved)]
        classes = dry_run.model_classes(config, list(config.architectures or ()))
        if not classes and not saved.get("auto_map"):
            classes = dry_run.usual_classes(config, "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")
        if not classes:
            return [not_compared(f"transformers has no class {config.architectures}")]
        results = (list(_as_class(cls, config, contents, by_stock)) for cls in classes)
        findings = min(results, key=badness)
        return [*findings, *_generation_findings(contents.files)]
    except LoadFailure as failure:
        if isinstance(failure.__cause__, ImportError):
            return [not_compared(f"building it needs a package ({failure})")]
        message = f"transformers cannot load this checkpoint. {failure}"
        return [Finding("load-failed", "config.json", message, RESTORE)]


def needs_safeq_load(how: str, what: str = "experts") -> Finding:
    message = f"The {what} are saved in 4 bits, {how}. Stock transformers 5 cannot load that."
    return Finding(NEEDS_SAFEQ_LOAD, "", message, "Load it with safeq.load.", "warning")


def not_compared(reason: str, fix: str = "Load the model, and run safeq.check on it.") -> Finding:
    message = f"The tensors were not compared with the architecture: {reason}."
    return Finding("not-compared", "", message, fix, "warning")


def wrong_shape(key: str, saved: Any, needed: Any, fix: str = RESTORE) -> Finding:
    message = f"The saved shape is {list(saved)}, but the config asks for {list(needed)}."
    return Finding("wrong-shape", key, message, fix)


def badness(findings: list[Finding]) -> tuple[int, int]:
    return sum(finding.severity == "error" for finding in findings), len(findings)


def _unknown(config: dict[str, Any]) -> Finding:
    if config.get("auto_map"):
        return not_compared("it is defined by code of its own, which safeq does not run")
    if "model_type" not in config:
        return not_compared("config.json is not one of transformers'")
    message = f"The installed transformers has no model type {config['model_type']!r}."
    return Finding("load-failed", "config.json", message, "Upgrade transformers.")


def _generation_findings(files: Files) -> Iterator[Finding]:
    if (saved := read_config(files.folder, GENERATION_CONFIG_NAME)) is None:
        return
    try:
        with dry_run.attempt():
            GenerationConfig.from_dict(saved)
    except LoadFailure as failure:
        message = f"transformers refuses these settings, and the model with them. {failure}"
        yield Finding("load-failed", GENERATION_CONFIG_NAME, message, "Correct or delete the file.")


def _extra_tensors(files: Files, config: PreTrainedConfig) -> dict[str, torch.Tensor]:
    """Some architectures keep their heads in files of their own."""
    paths = [files.folder / name for name in getattr(config, "extra_files", ())]
    outlines = [Contents(Files.at(path)).outline for path in paths if path.exists()]
    return {key: tensor for outline in outlines for key, tensor in outline.items()}


def _as_class(
    cls: type[PreTrainedModel], config: PreTrainedConfig, contents: Contents, by_stock: bool
) -> Iterator[Finding]:
    dense, _ = dry_run.load(cls, dry_run.unquantized(config), {})
    outline, stacked = contents.outline, any(map(experts.is_supported, dense.modules()))
    by_expert = {f.kind for at, f in contents.formats.items() if re.search(r"experts\.\d+\.", at)}
    if stacked and "int8" in by_expert:
        message = "The experts are saved in int8. Neither transformers 5 nor safeq can load that."
        yield Finding("load-failed", "", message, "Load the float checkpoint with safeq.load.")
        return
    if stacked and by_expert and not contents.encoding:
        yield needs_safeq_load("one by one as transformers 4 did")
    by_stock &= not any(form.kind in PUBLISHED for form in contents.formats.values())
    ours = contents.stacks or contents.encoding or (stacked and by_expert)
    if ours or (contents.formats and not by_stock):
        # safeq.load takes each weight in the form that it was saved in, so only shapes matter.
        config, outline = dry_run.unquantized(config), _dequantized(contents, dense)
    yield from _differences(cls, config, outline | _extra_tensors(contents.files, config), dense)


def _dequantized(contents: Contents, dense: nn.Module) -> dict[str, torch.Tensor]:
    """The shapes before quantization, which transposes a `Conv1D`'s weight."""
    outline, routes = contents.dense_outline(), KeyMap(dense)
    for key in (contents.keys_of(prefix)[0] for prefix in contents.formats):
        owner = route.names[0].rpartition(".")[0] if (route := routes.of(key)) else ""
        if isinstance(dense.get_submodule(owner), Conv1D):
            outline[key] = outline[key].T
    return outline


def _differences(
    cls: type[PreTrainedModel],
    config: PreTrainedConfig,
    outline: dict[str, torch.Tensor],
    dense: nn.Module,
) -> Iterator[Finding]:
    model, keys = dry_run.load(cls, config, outline)
    missing = set(keys["missing_keys"])
    for key in sorted(missing):
        message = f"{cls.__name__} needs it. transformers would fail, or draw it at random."
        fix = "Save or download the checkpoint again, or restore the config.json saved with it."
        yield Finding("missing-tensor", key, message, fix)
    yield from (_unused(key, model) for key in sorted(keys["unexpected_keys"]))

    mismatched = {key: shape for key, shape, _ in keys["mismatched_keys"]}
    for key, needed in dense.state_dict().items():
        name, _, attribute = key.rpartition(".")
        if key in missing or not isinstance(needed, torch.Tensor):
            continue
        module = model.get_submodule(name)
        if (loaded := getattr(module, attribute, None)) is None:
            continue  # for Llama 4, transformers builds linear layers in place of the stacks
        shape = mismatched.get(key, loaded.shape)
        if isinstance(module, LAYER_TYPES) and attribute == "weight":
            continue
        if _is_packed(loaded, shape, needed):
            message = "The weight is quantized, but transformers builds a dense layer for it."
            fix = f"Take the layer out of llm_int8_skip_modules, if it is there. {RESTORE}"
            yield Finding("config-mismatch", name, message, fix)
        elif shape != needed.shape:
            yield wrong_shape(key, shape, needed.shape)
    for name, layer in quantized_layers(model):
        if f"{name}.weight" not in missing:
            yield from _quantized_layer(name, layer)

    yield from find_bypasses(model)


def _is_packed(loaded: torch.Tensor, shape: torch.Size, needed: torch.Tensor) -> bool:
    """Of a weight that it refused for its shape, transformers tells only that shape."""
    if shape != needed.shape and shape[1:] == (1,):
        return needed.numel() in (2 * shape[0], 4 * shape[0], 8 * shape[0])
    return needed.is_floating_point() and not loaded.is_floating_point()


def _unused(key: str, model: PreTrainedModel) -> Finding:
    """A head or an old buffer is harmless. A part of one of the model's own layers is not."""
    *path, attribute = key.split(".")
    owner: Any = model
    if path[:1] == [model.base_model_prefix] and model.base_model is model:
        path = path[1:]  # a bare model, from a checkpoint with a head
    elif path and not hasattr(model, path[0]):
        owner = model.base_model  # or the reverse
    inside = False
    for name in path:
        if name.isdigit() and owner is not None:
            if _predicts_ahead(int(name), model.config):
                owner = None
                break
            inside = True
        owner = getattr(owner, name, None)
    inside |= isinstance(owner, nn.Linear)
    if inside and (attribute == "weight" or (attribute == "bias" and isinstance(owner, nn.Linear))):
        message = f"The config leaves no place for it, so {type(model).__name__} runs without it."
        return Finding("unused-tensor", key, message, RESTORE)
    message = f"{type(model).__name__} does not use this tensor."
    return Finding("unused-tensor", key, message, "None, unless it should be used.", "warning")


def _predicts_ahead(block: int, config: PreTrainedConfig) -> bool:
    """DeepSeek's family saves its draft layers after the model's own."""
    text = config.get_text_config()
    drafts = getattr(text, "num_nextn_predict_layers", None)
    return isinstance(drafts, int) and 0 <= block - text.num_hidden_layers < drafts


def _quantized_layer(name: str, layer: Any) -> Iterator[Finding]:
    shape, needed = saved_shape(layer), (layer.out_features, layer.in_features)
    if shape is None:
        message = "transformers builds a quantized layer, but the weight comes without scales."
        fix = (
            f"If the weight is dense on purpose, add the layer to llm_int8_skip_modules. {RESTORE}"
        )
        yield Finding("config-mismatch", name, message, fix)
    elif tuple(shape) != needed:
        yield wrong_shape(f"{name}.weight", shape, needed)
