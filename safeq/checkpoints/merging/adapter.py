"""A saved adapter, and what it needs of the model that it was trained on."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor

from safeq import ops
from safeq.checkpoints import adapters
from safeq.checkpoints.adapter_config import CONFIG, load_failed, parse_config, unknown_options
from safeq.checkpoints.adapter_fit import PREFIX, WRAPPING
from safeq.checkpoints.contents import Contents
from safeq.checkpoints.dry_run import LoadFailure
from safeq.checkpoints.files import ADAPTER_FILES, Files, read_json
from safeq.checkpoints.merging.refusal import IN_MEMORY, refusal, refusal_of, refuse_errors
from safeq.errors import CheckpointError
from safeq.loading.routes import Routes
from safeq.report import Finding
from safeq.weights import QuantizedWeight

_CHANGE_THE_BASE = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")
_FROM_DATA = ("eva", "orthogonal")  # initializations that leave no trace but the saved factors
_LORA_KEY = re.compile(rf"{re.escape(PREFIX)}(?P<layer>.+?)\.lora_.+")


def _find_files(source: Path) -> Files:
    """`source` is an adapter's folder, or a file in it."""
    if source.is_file() and source.name != CONFIG:
        return Files.at(source)
    folder = source if source.is_dir() else source.parent
    for name in ADAPTER_FILES:
        if (folder / name).exists():
            return Files.at(folder / name)
    if (folder / "config.json").exists():
        raise CheckpointError(f"{folder} holds no adapter. BASE comes first, and then ADAPTER.")
    inner = sorted(str(path.parent) for path in folder.glob(f"*/{CONFIG}"))
    fix = f"one of these: {', '.join(inner)}" if inner else "the folder that save_pretrained wrote"
    raise CheckpointError(f"{folder} has no {' or '.join(ADAPTER_FILES)}. Name {fix}.")


@dataclass
class SavedAdapter:
    contents: Contents
    config: Any
    tensors: dict[str, Tensor]  # mapped from the file
    warnings: list[Finding]
    peft_version: str | None  # as saved: `config` has the installed one in place of None
    parts: tuple[str, ...] = ()  # the modules that training loaded, if not the whole model

    @property
    def folder(self) -> Path:
        return self.contents.files.folder

    @classmethod
    def read(cls, source: Path) -> "SavedAdapter":
        """Refuses all that shows without the base, which may be a long download."""
        contents = Contents(_find_files(source))
        saved = read_json(contents.files.folder / CONFIG)
        try:
            config = parse_config(saved)
        except LoadFailure as failure:
            raise refusal_of([load_failed(failure, "Or upgrade peft.")]) from failure
        refuse_errors(unknown_options(saved, config))
        _refuse_unsupported(config)
        if contents.damage:
            raise contents.damage[0]
        findings = [*contents.findings, *adapters.factor_findings(contents)]
        refuse_errors(finding for finding in findings if finding.code != "untrained-adapter")
        if config.init_lora_weights in _FROM_DATA:
            config.init_lora_weights = True
        tensors = {key: contents.tensors[key].detach() for key in contents.dense_outline()}
        for prefix in contents.formats:  # unpatched peft saves `modules_to_save` as they are
            weight = QuantizedWeight.of(contents.read(prefix).weight)
            values = ops.decode(weight, torch.float32).view(contents.shape_of(prefix))
            tensors[contents.keys_of(prefix)[0]] = values
        warnings = [replace(finding, severity="warning") for finding in findings]
        return cls(contents, config, tensors, warnings, saved.get("peft_version"))

    def variants(self, model: Any) -> Iterator["SavedAdapter"]:
        """The adapter as saved, and then under the names that its modules have in `model`.

        transformers may have renamed them since, or training loaded only the language model.
        peft renames the keys of some architectures itself, and never the config's patterns.
        """
        routes, config = Routes(model), copy.deepcopy(self.config)
        modules = {_module_of(key) for key in self.tensors if key.startswith(PREFIX)}
        moved = {old: new for old in modules if (new := _renamed(old, routes)) != old}
        parts = {} if moved else _language_model(model, modules)
        for old in modules if parts else ():
            first = old.partition(".")[0]
            moved[old] = parts[first] + old.removeprefix(first)
        for pattern in config.rank_pattern, config.alpha_pattern:
            keys = {old: get_pattern_key(list(pattern or ()), old) for old in moved}
            for old, key in keys.items():
                if pattern and key in pattern:
                    pattern[re.escape(moved[old])] = pattern[key]
        yield replace(self, config=copy.deepcopy(config))
        if not moved:
            return
        tensors = {}
        for key, tensor in self.tensors.items():
            old = _module_of(key)
            tensors[key.replace(PREFIX + old, PREFIX + moved.get(old, old), 1)] = tensor
        if not config.target_parameters:
            layers = {match["layer"] for match in map(_LORA_KEY.fullmatch, tensors) if match}
            config.target_modules = "|".join(map(re.escape, sorted(layers)))
            config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
        yield replace(self, config=config, tensors=tensors, parts=tuple(parts.values()))

    def labels(self, model: Any) -> int | None:
        """The number of labels of the adapter's head, if that is not the model's."""
        if "Classification" not in type(model).__name__:
            return None
        for name, needed in model.state_dict().items():
            saved = self.tensors.get(PREFIX + name, needed)
            if saved.ndim and needed.shape[:1] == (model.config.num_labels,) != saved.shape[:1]:
                return len(saved)
        return None

    def vocabulary(self, model: Any) -> int | None:
        """The number of tokens that the adapter was trained with, if that is not the model's."""
        try:
            embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        except NotImplementedError:  # a model without tokens
            return None
        if not isinstance(embedding, torch.nn.Embedding):
            return None
        modules = dict(model.named_modules())
        for key, tensor in self.tensors.items():
            module = modules.get(name := _module_of(key))
            role = re.sub(WRAPPING, "", key).removeprefix(f"{PREFIX}{name}.")
            axis = {"weight": 0, "lora_B.weight": 0, "lora_embedding_A": 1}.get(role)
            if (
                module is not None
                and module in (embedding, head)
                and axis is not None
                and tensor.ndim == 2
            ):
                return tensor.shape[axis] if tensor.shape[axis] != len(module.weight) else None
        needed = 1 + max(_trained_tokens(self.config), default=0)
        return needed if needed > embedding.num_embeddings else None


def _module_of(key: str) -> str:
    """The name that the key's module has in the model without peft."""
    name = re.split(rf"{WRAPPING}|\.lora_", key.removeprefix(PREFIX), maxsplit=1)
    return name[0] if len(name) > 1 else name[0].rpartition(".")[0]


def _renamed(module: str, routes: Routes) -> str:
    route = routes.of(f"{module}.weight")
    if route is None or route.converter or not route.names[0].endswith(".weight"):
        return module
    return route.names[0].removesuffix(".weight")


def _language_model(model: Any, modules: set[str]) -> dict[str, str]:
    """Where a multimodal model keeps the two parts of a causal one, if `modules` are from that."""
    names = {module: name for name, module in model.named_modules()}
    if model.config.get_text_config() is model.config or modules <= {*names.values()}:
        return {}
    parts: dict[str, Any] = {
        "model": names.get(model.get_decoder()),
        "lm_head": names.get(model.get_output_embeddings()),
    }
    fits = all(parts.values()) and all(name.partition(".")[0] in parts for name in modules)
    return parts if fits else {}


def _refuse_unsupported(config: Any) -> None:
    if config.is_prompt_learning:
        raise refusal(CONFIG, "A prompt-learning adapter has no weights that could be merged.")
    if config.peft_type != "LORA":
        problem = f"safeq merge takes LoRA adapters, and this is {config.peft_type.value}."
        raise refusal(CONFIG, problem, IN_MEMORY)
    if config.layer_replication:
        raise refusal(CONFIG, "layer_replication adds blocks to the model.", IN_MEMORY)
    if str(config.init_lora_weights).lower().startswith(_CHANGE_THE_BASE):
        raise refusal(
            CONFIG,
            f"init_lora_weights={config.init_lora_weights!r} changed the base before training.",
            "If BASE is that changed model, set init_lora_weights to true. Otherwise save the "
            "adapter again, with path_initial_model_for_weight_conversion.",
        )
    if not all(type(index) is int and 0 <= index < 2**31 for index in _trained_tokens(config)):
        raise refusal(CONFIG, "trainable_token_indices holds something that is no token's id.")


def _trained_tokens(config: Any) -> list[Any]:
    tokens = config.trainable_token_indices or []
    lists = tokens.values() if isinstance(tokens, dict) else [tokens]
    return [index for ids in lists for index in (ids if isinstance(ids, list) else [ids])]
