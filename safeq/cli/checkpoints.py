"""The subcommands that read and write checkpoints."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

from safeq.cli.commands import FAULTY, ONLY_FOR_SAFEQ, SOUND, AddCommand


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
    convert.add_argument(
        "--layout",
        choices=["col32", "col_turing", "col_ampere"],
        help="the layout of tiled int8 weights whose label was lost, where the data cannot tell",
    )


def _check(options: argparse.Namespace) -> int:
    from safeq.checkpoints import check_checkpoint
    from safeq.checkpoints.architecture import NEEDS_SAFEQ_LOAD

    report = check_checkpoint(options.path, options.base)
    print(report.to_json() if options.json else report)
    if not report.ok:
        return FAULTY
    return ONLY_FOR_SAFEQ if any(f.code == NEEDS_SAFEQ_LOAD for f in report.findings) else SOUND


def _convert(options: argparse.Namespace) -> int:
    from safeq.checkpoints import convert

    with _exiting_on_termination():
        print(convert(options.source, options.destination, layout=options.layout))
    print(f"Wrote {options.destination}")
    return SOUND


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
