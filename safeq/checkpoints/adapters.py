"""An adapter's tensors against each other and against its config."""

import re
from collections.abc import Iterator

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from safeq.checkpoints.adapter_config import (
    PREFIX,
    RESTORE,
)
from safeq.checkpoints.architecture import wrong_shape
from safeq.checkpoints.contents import Contents
from safeq.checkpoints.files import ADAPTER_FILES
from safeq.loading import dry_run
from safeq.report import Finding

_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(embedding_)?(?P<side>[AB])(?P<rest>\..+)?")
RESAVE = "Save the adapter again, with save_pretrained on a model that peft wrapped once."

Factors = dict[str, dict[str, str]]  # layer -> "A" or "B" -> key


def is_adapter(contents: Contents) -> bool:
    return contents.files.entry.name in ADAPTER_FILES or bool(_factors(contents))


def factor_findings(contents: Contents) -> Iterator[Finding]:
    """What LoRA's matrices show by themselves."""
    untrained, layers = [], _factors(contents)
    for layer, keys in layers.items():
        if len(keys) == 1:
            message = f"lora_{next(iter(keys))} is saved without the other matrix."
            yield Finding("missing-tensor", layer, message, RESAVE)
            continue
        a, b = (contents.outline[keys[side]] for side in "AB")
        if min(a.ndim, b.ndim) < 2 or not a.numel() or (a.ndim == 2 and len(a) != b.shape[1]):
            message = f"A is {list(a.shape)} and B is {list(b.shape)}, which do not multiply."
            fix = "Under FSDP or ZeRO-3, gather the parameters before saving."
            yield Finding("wrong-shape", layer, message, fix)
        elif not all(contents.tensors[key].any() for key in keys.values()):
            untrained.append(layer)
    fix = "Check that gradients reach it, with safeq.check(model, batch), and train again."
    if untrained and len(untrained) == len(layers):
        message = "Every layer's B (or A) is all zero, so the adapter's LoRA changes nothing."
        yield Finding("untrained-adapter", "", message, fix)
    else:  # such as a vision tower, after training on text
        message = "B (or A) is all zero, so the adapter does not change this layer."
        yield from (Finding("untrained-adapter", at, message, fix, "warning") for at in untrained)


def against_config(contents: Contents, config: peft.LoraConfig) -> list[Finding]:
    with dry_run.attempt():
        return list(_config_findings(contents, config))


def _factors(contents: Contents) -> Factors:
    layers: Factors = {}
    for key in contents.outline:
        if (match := _FACTOR.fullmatch(key)) and match["rest"] != ".bias":
            layers.setdefault(match["layer"], {})[match["side"]] = key
    return layers


def _config_findings(contents: Contents, config: peft.LoraConfig) -> Iterator[Finding]:
    with torch.device("meta"):  # peft validates these only when it builds a layer
        alone = peft.LoraConfig(r=config.r, lora_dropout=config.lora_dropout, target_modules=["0"])
        peft.inject_adapter_in_model(alone, torch.nn.Sequential(torch.nn.Linear(1, 1)))
    layers = _factors(contents)
    if not layers:
        yield Finding("missing-tensor", "", "The adapter holds no LoRA matrices.", RESAVE)
    for layer, keys in layers.items():
        key, name = next(iter(keys.values())), layer.removeprefix(PREFIX)
        named = not key.endswith(("_A", "_B", "_A.weight", "_B.weight"))
        if re.search(r"\b_orig_mod\.", key):
            message = (
                "It was saved from a model under torch.compile, which put _orig_mod. in the key. "
                "peft would load the adapter without it."
            )
            fix = "Remove _orig_mod. from every key, or save the model that was not compiled."
            yield Finding("unused-tensor", key, message, fix)
        elif named or name == layer or name.startswith(PREFIX):
            message = "peft would not recognize this key, and would load the adapter without it."
            yield Finding("unused-tensor", key, message, RESAVE)
        elif config.target_parameters or len(keys) == 1:
            continue  # the key does not tell the parameter, nor the shape how many experts it has
        elif not _is_targeted(name, config):
            message = "target_modules leaves this layer out, so peft would drop its matrices."
            yield Finding("unused-tensor", layer, message, RESTORE)
        else:
            ranks = config.rank_pattern or {}
            rank, a = ranks.get(get_pattern_key(list(ranks), name), config.r), keys["A"]
            shape = contents.outline[a].shape
            if len(shape) > 1 and shape[0] != rank:
                yield wrong_shape(a, shape, (rank, *shape[1:]), RESTORE)


def _is_targeted(name: str, config: peft.LoraConfig) -> bool:
    if config.target_modules in (None, "all-linear") or config.ensure_weight_tying:
        return True  # only the base model can tell
    return bool(check_target_module_exists(config, name))
