"""The `safeq` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from safeq import __version__
from safeq.cli import checkpoints, run
from safeq.cli.commands import FAULTY, INTERRUPTED, REFUSED, SOUND
from safeq.errors import BackendError, QuantStateError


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
    from safeq import demo

    _refuse_unknown_backend()
    demo.run(options.model, options.quant, options.steps)
    return SOUND


def _info(options: argparse.Namespace) -> int:
    from safeq.info import describe

    _refuse_unknown_backend()
    for line in describe():
        print(line, flush=True)
    return SOUND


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
    checkpoints.add_commands(command)
    run.add_commands(command)
    return parser
