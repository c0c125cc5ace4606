"""Reading adapter_config.json, and refusing what peft would ignore or stumble over later."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import peft

from safeq.checkpoints import dry_run
from safeq.checkpoints.dry_run import LoadFailure
from safeq.loading.limits import MOST_LAYERS
from safeq.report import Finding

CONFIG = "adapter_config.json"
RESTORE = f"Restore the {CONFIG} that was saved with these weights."
_BY_PATTERN = ("rank_pattern", "alpha_pattern")


def parse_config(saved: dict[str, Any]) -> Any:
    with dry_run.attempt():
        if saved.get("peft_type") not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
            raise ValueError(f"the installed peft has no type {saved.get('peft_type')!r}")
        for problem in _problems(saved):
            raise ValueError(problem)
        return peft.PeftConfig.from_peft_type(**saved)


def load_failed(failure: LoadFailure, alternative: str = "") -> Finding:
    message = f"peft cannot load this adapter. {failure}"
    fix = f"{RESTORE} {alternative}".strip()
    if "distributed_operation" in str(failure):  # peft 0.19 passes what transformers has dropped
        fix = "peft 0.19 cannot load adapters on this architecture. Upgrade to peft 0.20 or later."
    return Finding("load-failed", CONFIG, message, fix)


def unknown_options(saved: dict[str, Any], config: Any) -> Iterator[Finding]:
    """peft saves every option that it has, so those that are switched off do not count."""
    known = {field.name for field in dataclasses.fields(config)}
    for name, value in saved.items():
        if name not in known and value is not False and value not in (None, "", [], {}):
            message = (
                f"It sets {name} to {value!r:.80}. peft {peft.__version__} does not know that "
                "option, and would apply the adapter without it."
            )
            fix = "Upgrade peft. If the option does not affect the result, delete it from the file."
            yield Finding("unknown-option", CONFIG, message, fix)


def _problems(saved: dict[str, Any]) -> Iterator[str]:
    for name, value in saved.items():
        if not _is_finite(value):
            yield f"{name} is {value!r:.80}, and every number must be finite"
    for name in *_BY_PATTERN, "auto_mapping":
        if not isinstance(saved.get(name) or {}, dict):
            yield f"{name} is {saved[name]!r:.80}, and must be a JSON object"
    if saved["peft_type"] == "LORA":  # other methods keep lists under these names
        yield from _wrong_numbers(saved)
    ranges = saved.get("layer_replication") or ()
    if (layers := sum(stop - start for start, stop in ranges)) > MOST_LAYERS:
        yield f"layer_replication makes {layers:,} layers, and the limit is {MOST_LAYERS:,}"
    for name, pattern in _regular_expressions(saved):
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            yield f"{name} holds {pattern!r:.80}, which is not a regular expression: {error}"


def _wrong_numbers(saved: dict[str, Any]) -> Iterator[str]:
    for name in saved.keys() & {"r", "lora_alpha", "lora_dropout", *_BY_PATTERN}:
        whole = name in ("r", "rank_pattern")
        kind = "an integer" if whole else "a number"
        for value in (saved[name] or {}).values() if name in _BY_PATTERN else [saved[name]]:
            if type(value) is not int and (whole or type(value) is not float):
                yield f"{name} holds {value!r:.80}, which is not {kind}"


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _regular_expressions(saved: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name in "target_modules", "exclude_modules":  # a list of these holds plain names
        if isinstance(saved.get(name), str):
            yield name, saved[name]
    for name in *_BY_PATTERN, "modules_to_save", "layers_pattern":
        value = saved.get(name)
        for pattern in value if isinstance(value, dict | list) else [value]:
            if isinstance(pattern, str):
                yield name, pattern
