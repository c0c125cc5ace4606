"""Reading a saved adapter's keys and config, and refusing what peft would ignore or fail on."""

import dataclasses
import json
import math
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import peft

from safeq.configs import MOST_LAYERS
from safeq.loading import dry_run
from safeq.loading.dry_run import LoadFailure
from safeq.report import Finding

CONFIG = "adapter_config.json"
RESTORE = f"Restore the {CONFIG} that was saved with these weights."
_BY_PATTERN = ("rank_pattern", "alpha_pattern")
PREFIX = "base_model.model."
# What peft puts between a module's name and the name of one of its tensors.
WRAPPING = r"\.(?:base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)"

# How peft matches each option's regular expressions against a module's name.
_MATCHED_AS = {
    "target_modules": "{}",
    "exclude_modules": "{}",
    "rank_pattern": r"(.*\.)?({})",
    "alpha_pattern": r"(.*\.)?({})",
    "modules_to_save": r"(^|.*\.){}($|\..*)",
    "layers_pattern": r"(^|.*?\.){}\.\d+\..*",
}
_SECONDS_A_PATTERN = 2  # and a millisecond for each name
# Prints the number of each pattern before it tries it, and exits in one that takes too long.
_MATCHER = """
import contextlib, faulthandler, json, re, sys
patterns, names, seconds = json.load(sys.stdin)
for number, pattern in enumerate(patterns):
    print(number, flush=True)
    faulthandler.dump_traceback_later(seconds, exit=True)
    with contextlib.suppress(re.error):
        list(map(re.compile(pattern).fullmatch, names))
"""


class AdapterKey(NamedTuple):
    """The key of one of an adapter's tensors, without what peft puts around a module."""

    module: str  # its name in the model without peft
    role: str  # such as "weight", "lora_B.weight" or "lora_embedding_A"

    @classmethod
    def parse(cls, key: str) -> "AdapterKey":
        key = key.removeprefix(PREFIX)
        end = re.search(rf"{WRAPPING}|\.lora_", key)
        module = key[: end.start()] if end else key.rpartition(".")[0]
        return cls(module, re.sub(WRAPPING, "", key[len(module) :]).removeprefix("."))

    @property
    def name(self) -> str:
        return f"{self.module}.{self.role}".removeprefix(".")

    @property
    def is_lora(self) -> bool:
        return self.role.startswith("lora_")


def parse_config(saved: dict[str, Any], keys: Iterable[str]) -> Any:
    """`keys` are those of the adapter's tensors."""
    with dry_run.attempt():
        if saved.get("peft_type") not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
            raise ValueError(f"the installed peft has no type {saved.get('peft_type')!r}")
        for problem in _problems(saved):
            raise ValueError(problem)
        refuse_backtracking(saved, {AdapterKey.parse(key).module for key in keys})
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


def refuse_backtracking(options: dict[str, Any], names: Iterable[str]) -> None:
    """Raises `ValueError` for a regular expression on which peft would hang, for these modules.

    Only another process can be stopped on time. The `regex` package has a timeout, but is quick on
    most of the patterns on which `re`, which peft uses, never ends.
    """
    # Without a group or a repeat, matching takes linear time.
    risky = [found for found in _regular_expressions(options) if re.search(r"[(*+?{]", found[1])]
    if not risky:
        return
    names = list(names)
    patterns = [_MATCHED_AS[option].format(pattern) for option, pattern in risky]
    job = json.dumps([patterns, names, _SECONDS_A_PATTERN + len(names) / 1000])
    command = [sys.executable, "-I", "-S", "-c", _MATCHER]
    done = subprocess.run(command, input=job, capture_output=True, text=True)
    if done.stderr.startswith("Timeout"):
        option, pattern = risky[int(done.stdout.split()[-1])]
        raise ValueError(
            f"{option} holds {pattern!r:.80}, which backtracks for too long on the modules' names. "
            "Write it without a repeat inside a repeat."
        )
    done.check_returncode()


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
