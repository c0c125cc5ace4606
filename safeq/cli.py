"""The `safeq` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from safeq import __version__
from safeq.errors import BackendError, QuantStateError

SOUND, FAULTY, REFUSED, ONLY_FOR_SAFEQ, INTERRUPTED = 0, 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    # It warns about optional CPU kernels on import, and about a cast in every int8 call.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    try:
        return int(options.run(options))
    except (QuantStateError, OSError, BackendError) as error:
        print(f"safeq {options.command}: {error}", file=sys.stderr)
        return FAULTY if isinstance(error, QuantStateError) else REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED


def _demo(options: argparse.Namespace) -> int:
    from safeq.demo import run

    _refuse_unknown_backend()
    run(options.model, options.quant, options.steps)
    return SOUND


def _info(options: argparse.Namespace) -> int:
    from safeq.info import describe

    _refuse_unknown_backend()
    for line in describe():
        print(line, flush=True)
    return SOUND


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


def _refuse_unknown_backend() -> None:
    from safeq.backends import NAMES

    if (forced := os.environ.get("SAFEQ_BACKEND")) and forced not in NAMES:
        raise BackendError(f"SAFEQ_BACKEND is {forced!r}, but must be one of {', '.join(NAMES)}")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="safeq", description="Fast, validated LoRA on bitsandbytes-quantized weights."
    )
    parser.add_argument("--version", action="version", version=f"safeq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: object, purpose: str, epilog: str = "") -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog)
        subparser.set_defaults(run=run)
        return subparser

    checkpoint = "a folder, a .safetensors or .bin file, or a name on the Hugging Face hub"

    demo = command("demo", _demo, "Fine-tune a small model on a short text, and generate.")
    demo.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a causal language model: a hub name or a folder (default: %(default)s)",
    )
    demo.add_argument(
        "--quant", choices=["nf4", "fp4", "int8"], default="nf4", help="default: %(default)s"
    )
    demo.add_argument("--steps", type=_positive, default=60, help="default: %(default)s")

    command("info", _info, "Show which backend runs on each device, and why.")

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
    return parser
