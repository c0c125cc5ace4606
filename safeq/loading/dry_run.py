"""transformers' own `from_pretrained`, on shapes without values.

Its renamings, conversions, tied weights and skip lists thus apply exactly as in a real load.
"""

import contextlib
import copy
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from safeq.configs import refuse_oversized, remove_quantization
from safeq.errors import let_interrupts_through


class LoadFailure(Exception):
    """What transformers or peft raised, in one line."""


def read_architecture(
    config: dict[str, Any], folder: Path, keys: Iterable[str] | None = None
) -> PreTrainedConfig | None:
    """None if transformers has no such model type. Code in the folder is never run."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        return None
    refuse_oversized(config, folder, keys)
    with tempfile.TemporaryDirectory() as alone:
        Path(alone, "config.json").write_text(json.dumps(config))
        with attempt():  # another attention implementation may be a kernel from the Hub
            return transformers.AutoConfig.from_pretrained(
                alone, trust_remote_code=False, attn_implementation="eager"
            )


def model_classes(config: PreTrainedConfig, names: list[Any]) -> list[type[PreTrainedModel]]:
    """Those of the named classes that transformers has for this config."""
    with attempt():
        found = [getattr(transformers, name, None) for name in names if isinstance(name, str)]
    return [cls for cls in found if cls and getattr(cls, "config_class", None) is type(config)]


def usual_classes(config: PreTrainedConfig, *tasks: str) -> list[type[PreTrainedModel]]:
    """What the Auto classes choose for the tasks, such as "CAUSAL_LM", and for the bare model."""
    names = [*(f"MODEL_FOR_{task}_MAPPING" for task in tasks), "MODEL_MAPPING"]
    with attempt():
        found = [getattr(transformers, name).get(type(config), None) for name in names]
    return [cls for cls in found if isinstance(cls, type)]


def load(
    cls: type[PreTrainedModel], config: PreTrainedConfig, outline: Mapping[str, torch.Tensor]
) -> tuple[Any, dict[str, Any]]:
    """The model on the meta device, and its missing, unexpected and mismatched keys."""
    tensors = {key: t if t.is_meta else t.as_subclass(_Readable) for key, t in outline.items()}
    with attempt():
        if cls.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()  # as the Auto classes load a language model alone
        # Drawing values for a missing quantized weight would raise before its name is reported.
        members = {"initialize_weights": lambda self: None, "__module__": cls.__module__}
        uninitialized: Any = type(cls.__name__, (cls,), members)
        return uninitialized.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            device_map={"": "meta"},
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,
        )


def unquantized(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    remove_quantization(config)
    return config


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """Silence the libraries, and turn whatever they raise into a `LoadFailure`."""
    logger, log = logging.getLogger("transformers"), BufferingHandler(capacity=1000)
    handlers, level = logger.handlers, logger.level
    bars = transformers.logging.is_progress_bar_enabled()
    logger.handlers = [log]
    logger.setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:
        let_interrupts_through(error)
        # A failed conversion names its tensors only in the log.
        logged = "\n".join(record.getMessage() for record in log.buffer)
        failed = re.findall(r"on tensors destined for (\S+)\. ", logged)
        text = f"the saved tensors cannot be converted to {failed[0]}" if failed else str(error)
        raise LoadFailure(f"{type(error).__name__}: {' '.join(text.split())[:400]}") from error
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        if bars:
            transformers.logging.enable_progress_bar()


class _Readable(torch.Tensor):
    """Keeps its values when it is sent to the meta device: bitsandbytes parses them as JSON."""

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)
