"""The subcommands that read and write checkpoints."""

import argparse
import contextlib
import gc
import signal
import sys
from collections.abc import Iterator
from typing import Any

from safeq.cli.commands import FAULTY, ONLY_FOR_SAFEQ, SOUND, AddCommand

_DTYPES = ["bfloat16", "float16", "float32"]


def add_commands(command: AddCommand) -> None:
    checkpoint = "a folder, a .safetensors or .bin file, or a name on the Hugging Face hub"

    check = command(
        "check",
        _check,
        "Check that a quantized checkpoint or an adapter loads and runs.",
        "Exit code: 0 sound, 1 faults found, 2 unreadable, 3 sound but only safeq.load reads it.",
    )
    check.add_argument("path", metavar="PATH", help=checkpoint)
    check.add_argument("--base", help="an adapter's base model, in place of the one that it names")
    check.add_argument("--json", action="store_true", help="print the report as JSON")

    convert = command(
        "convert",
        _convert,
        "Write a copy of a checkpoint that stock transformers loads correctly.",
        "Exit code: 0 written, 1 damaged beyond repair, 2 unreadable or not writable.",
    )
    convert.add_argument("source", metavar="SRC", help=checkpoint)
    convert.add_argument("destination", metavar="DST", help="where to write; it must not exist")

    merge = command(
        "merge",
        _merge,
        "Merge a LoRA adapter into its base model, from disk and without a GPU.",
        "Exit code: 0 written, 1 damaged or not mergeable, 2 unreadable or not writable.",
    )
    saved = "a folder, or a name on the Hugging Face hub"
    merge.add_argument("base", metavar="BASE", help=f"the model, quantized or dense: {saved}")
    merge.add_argument("adapter", metavar="ADAPTER", help=saved)
    merge.add_argument("destination", metavar="DST", help="the folder to write; it must not exist")
    merge.add_argument(
        "--quantized", action="store_true", help="keep the base's format, by unbiased rounding"
    )
    merge.add_argument(
        "--dtype",
        choices=_DTYPES,
        help="of the result's dense weights (default: the base's, or training's with --trained-on)",
    )
    merge.add_argument(
        "--trained-on",
        choices=["nf4", "nf4-double", "fp4", "fp4-double", "int8"],
        help="for a dense BASE: the quantization that it had in training, which is applied first",
    )
    merge.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="MODULE",
        help="with --trained-on: an entry of llm_int8_skip_modules, such as experts; repeatable",
    )
    merge.add_argument(
        "--trained-in",
        choices=_DTYPES,
        help="with --trained-on: the dtype that training loaded BASE in (default: the loader's)",
    )
    merge.add_argument(
        "--stock",
        action="store_true",
        help="with --trained-on: from_pretrained loaded BASE for training, and not safeq.load",
    )

    for reader in convert, merge:
        reader.add_argument(
            "--layout",
            choices=["col32", "col_turing", "col_ampere"],
            help="the layout of tiled int8 weights that lost their label, if the data cannot tell",
        )


def _check(options: argparse.Namespace) -> int:
    with _importing_quickly():
        from safeq.checkpoints import check_checkpoint
        from safeq.checkpoints.architecture import NEEDS_SAFEQ_LOAD

    report = check_checkpoint(options.path, options.base)
    print(report.to_json() if options.json else report)
    if not report.ok:
        return FAULTY
    return ONLY_FOR_SAFEQ if any(f.code == NEEDS_SAFEQ_LOAD for f in report.findings) else SOUND


def _convert(options: argparse.Namespace) -> int:
    with _importing_quickly():
        from safeq.checkpoints import convert

    with _exiting_on_termination():
        print(convert(options.source, options.destination, layout=options.layout))
    print(f"Wrote {options.destination}")
    return SOUND


def _merge(options: argparse.Namespace) -> int:
    with _importing_quickly():
        import torch

        from safeq.checkpoints.merging import merge_checkpoint

    with _exiting_on_termination():
        outcome = merge_checkpoint(
            options.base,
            options.adapter,
            options.destination,
            quantized=options.quantized,
            dtype=options.dtype and getattr(torch, options.dtype),
            trained_on=options.trained_on,
            skip=options.skip,
            trained_in=options.trained_in and getattr(torch, options.trained_in),
            stock=options.stock,
            layout=options.layout,
        )
    print(f"{outcome}\nWrote {options.destination}")
    return SOUND


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    """The garbage collector would take a third of the time, searching the libraries' objects."""
    if "torch" in sys.modules:  # called from a program, whose collector is its own affair
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _exiting_on_termination() -> Iterator[None]:
    """By default these signals end Python at once, and it cleans nothing up."""
    signals = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]
    signals = [s for s in signals if signal.getsignal(s) == signal.SIG_DFL]  # nohup ignores one

    def handle_with(handler: Any) -> None:
        for number in signals:
            signal.signal(number, handler)

    def leave(number: int, frame: object) -> None:
        handle_with(signal.SIG_IGN)  # a second signal must not cut the cleaning short
        sys.exit(128 + number)

    handle_with(leave)
    try:
        yield
    finally:
        handle_with(signal.SIG_DFL)
