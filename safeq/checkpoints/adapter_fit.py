"""A LoRA adapter's tensors against its base model's architecture, as peft would load them."""

import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import try_to_load_from_cache

from safeq.checkpoints import dry_run
from safeq.checkpoints.adapter_config import (
    RESTORE,
)
from safeq.checkpoints.architecture import badness, not_compared, wrong_shape
from safeq.checkpoints.contents import Contents
from safeq.checkpoints.dry_run import LoadFailure
from safeq.checkpoints.files import loaded_sets, read_config
from safeq.checkpoints.tensors import Tensors
from safeq.errors import CheckpointError
from safeq.experts import peft_layouts
from safeq.loading.routes import Routes
from safeq.report import Finding, Severity

PREFIX = "base_model.model."
NAME = "default"  # what peft calls the adapter
OLD_LAYOUT = "old-expert-layout"
# What peft puts between a module's name and the name of one of its tensors.
WRAPPING = r"\.(?:base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)"
_TASKS = {
    "CAUSAL_LM": "CAUSAL_LM",
    "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}


def against_base(
    contents: Contents, config: peft.LoraConfig, base: Any, version: str | None
) -> list[Finding]:
    folder = _config_folder(str(base or ""))
    saved = read_config(folder) if folder else None
    if folder is None or saved is None:
        reason = f"its base model, {base or 'which it does not name'}, is not on this machine"
        return [not_compared(reason, "Name its folder or Hub name with --base.")]
    architecture = dry_run.read_architecture(saved, folder)
    classes = [] if architecture is None else likely_classes(architecture, config)
    if architecture is None or not classes:
        return [not_compared(f"transformers does not know the base model {base}")]
    architecture, config = dry_run.unquantized(architecture), copy.deepcopy(config)
    config.init_lora_weights = True  # PiSSA and its kin read the base's values
    results: dict[Any, list[Finding]] = {}
    failure = None
    for cls in classes:
        try:
            model, keys = dry_run.load(cls, architecture, {})
            needed = _needed(model, keys["missing_keys"], folder, architecture)
            adapted, offered = offer(model, copy.deepcopy(config), contents.outline)
        except LoadFailure as error:
            failure = failure or error
            continue
        layouts = reorient_experts(adapted, offered, contents, version)
        if not (faults := list(misfits(adapted, offered))):
            others = _other_classes(results, model, config)
            return [*layouts, *others, *_unsaved(model, needed, offered)]
        results[cls] = faults
    if failure and not results:
        raise failure
    best = min(results.values(), key=badness)
    model, _ = dry_run.load(classes[0], architecture, {})
    if any(f.code == "unused-tensor" for f in best) and _loads_directly(model, config, contents):
        message = "peft's PeftModel would drop some of its keys, which transformers renamed."
        fix = "Load it with transformers: model.load_adapter(PATH)."
        return [Finding("unused-tensor", "", message, fix, "warning")]
    return best


def _other_classes(
    tried: dict[Any, list[Finding]], model: Any, config: peft.LoraConfig
) -> Iterator[Finding]:
    """The likelier classes than that of `model`, on which peft would drop the adapter's keys."""
    names = [c.__name__ for c, fs in tried.items() if any(f.code == "unused-tensor" for f in fs)]
    # That task names the bare model, and the causal class is the one that `safeq.load` builds.
    causal = type(model).__name__.endswith("ForCausalLM")
    if names and not causal and config.task_type != "FEATURE_EXTRACTION":
        fitting = type(model).__name__
        message = (
            f"Its keys are those of a {fitting}. On a {' or a '.join(names)}, peft would not "
            "recognize them, and the adapter would load as nothing."
        )
        fix = f"Load the base as a {fitting}, or merge the adapter with safeq merge."
        yield Finding("other-class", "", message, fix, "warning")


def _needed(model: Any, missing: Iterable[str], folder: Path, architecture: Any) -> list[str]:
    """The parameters that `model` adds to the base, as far as the files in `folder` show."""
    if type(model).__name__ in (architecture.architectures or ()):
        return []
    try:
        keys = Tensors(loaded_sets(folder)[0])
    except CheckpointError:  # only the config is on this machine
        return []
    routes, parameters = Routes(model), dict(model.named_parameters(remove_duplicate=False))
    held = {name for key in keys if (route := routes.of(key)) for name in route.names}
    ties = model.all_tied_weights_keys
    held |= {name for tie in ties.items() if not held.isdisjoint(tie) for name in tie}
    return sorted(parameters.keys() & set(missing) - held) if held else []


def _unsaved(model: Any, needed: list[str], offered: Iterable[str]) -> Iterator[Finding]:
    saved = {re.sub(WRAPPING, "", key).removeprefix(PREFIX) for key in offered}
    fix = "Put the layer in modules_to_save. Save again from the live model, or train again."
    # A bare model's pooler is often never used.
    severity: Severity = "warning" if model.base_model is model else "error"
    for layer in dict.fromkeys(name.rpartition(".")[0] for name in needed if name not in saved):
        message = (
            f"A {type(model).__name__} needs {layer}, and neither the base's files nor the adapter "
            "hold it. Each load draws other random values."
        )
        yield Finding("random-layer", layer, message, fix, severity)


def reorient_experts(
    model: Any, offered: dict[str, torch.Tensor], contents: Contents, version: str | None
) -> list[Finding]:
    """Brings `offered` into the installed peft's layout, if the shapes show an older one."""
    if is_by_expert(contents.outline):
        return []  # peft has just converted those
    if undecided := peft_layouts.undecided_stacks(model, NAME, version):
        message, fix = peft_layouts.describe_undecided(version), peft_layouts.UNDECIDED_FIX
        return [Finding(OLD_LAYOUT, layer, message, fix) for layer in undecided]
    message = "peft before 0.19.1 saved these factors transposed, and later ones cannot load them."
    fix = "Merge the adapter with safeq merge, which reads them rightly."
    layers = peft_layouts.reorient(model, NAME, version, offered)
    return [Finding(OLD_LAYOUT, layer, message, fix, "warning") for layer in layers]


def is_by_expert(keys: Iterable[str]) -> bool:
    """Whether each expert has factors of its own, as under transformers 4."""
    return any(re.search(r"experts\.\d+\..*lora_", key) for key in keys)


def _loads_directly(base: Any, config: peft.LoraConfig, contents: Contents) -> bool:
    """Through transformers' own adapter interface."""
    try:
        with dry_run.attempt():
            keys = base.load_adapter(peft_config=config, adapter_state_dict=dict(contents.outline))
    except LoadFailure:
        return False
    return not (keys.missing_keys or keys.unexpected_keys or keys.mismatched_keys)


def _config_folder(base: str) -> Path | None:
    """A folder, or a name in the Hub's cache. A local check makes no request."""
    if base and Path(base).expanduser().is_dir():
        return Path(base).expanduser()
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", base):
        return None
    cached = try_to_load_from_cache(base, "config.json")
    return Path(cached).parent if isinstance(cached, str) else None


def offer(
    base: Any, config: peft.LoraConfig, tensors: dict[str, torch.Tensor]
) -> tuple[Any, dict[str, torch.Tensor]]:
    """peft's model around `base`, and the tensors as it would load them, under its own names."""
    offered: dict[str, torch.Tensor] = {}

    def intercept(module: Any, tensors: dict[str, torch.Tensor], *_: Any) -> None:
        offered.update(tensors)
        tensors.clear()

    with dry_run.attempt():
        with torch.device("meta"):
            model = peft.get_peft_model(base, config)
        with model.register_load_state_dict_pre_hook(intercept):
            peft.set_peft_model_state_dict(model, tensors)
    return model, offered


def misfits(model: Any, offered: dict[str, torch.Tensor]) -> Iterator[Finding]:
    """Takes what `offer` returns."""
    base, needed = model.get_base_model(), model.state_dict()
    fix = f"Check that the base model is the one it was trained on. {RESTORE}"
    # A tied head's adapter shares its matrices with the embedding's, and is saved once.
    filled = {needed[key].untyped_storage() for key in offered if key in needed}
    for key, tensor in needed.items():
        if ".lora_" in key and tensor.untyped_storage() not in filled:
            message = "The config targets this layer, but the adapter has no matrix for it."
            yield Finding("missing-tensor", key, message, fix)
    vocabulary = getattr(base.config.get_text_config(), "vocab_size", None)
    for key, tensor in offered.items():
        # With resized embeddings, peft saves their trained tensors again under a second key.
        twin = re.sub(r"\.(modules_to_save|trainable_tokens_delta)\b", r"\g<0>.default", key)
        if twin in needed and needed[twin].untyped_storage() in filled and key not in needed:
            continue
        if key not in needed:
            message = "The base model has no place for it, so peft would drop it."
            yield Finding("unused-tensor", key, message, fix)
        elif tensor.shape != (shape := needed[key].shape):
            finding = wrong_shape(key, tensor.shape, shape, fix)
            sizes = {n for m, n in zip(tensor.shape, shape, strict=False) if m != n}
            if tensor.ndim == len(shape) and sizes in ({vocabulary}, {base.config.num_labels}):
                advice = "Resize the base model's embeddings, or set num_labels, before loading."
                finding = replace(finding, fix=advice, severity="warning")
            yield finding


def likely_classes(architecture: Any, config: peft.LoraConfig) -> list[Any]:
    """The same base loads under several heads, and the adapter need not say which."""
    named = [(config.auto_mapping or {}).get("base_model_class")]
    task = _TASKS.get(config.task_type or "", "CAUSAL_LM")
    saved = dry_run.model_classes(architecture, list(architecture.architectures or ()))
    usual = dry_run.usual_classes(architecture, task, "CAUSAL_LM")
    # Heads of different tasks can have one name. But multimodal models are tuned as CAUSAL_LM.
    likely = [*saved, *usual] if task.endswith("CAUSAL_LM") else [*usual[:1], *saved, *usual]
    classes = dry_run.model_classes(architecture, named) or likely
    return list(dict.fromkeys(classes))
