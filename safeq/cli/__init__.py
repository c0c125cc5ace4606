"""The `safeq` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from safeq import __version__
from safeq.errors import BackendError, QuantStateError
from safeq.options import Matmul, Options, take_options

OK, FAULTY, REFUSED, ONLY_FOR_SAFEQ, INTERRUPTED = 0, 1, 2, 3, 130  # exit codes
_DTYPES = ["bfloat16", "float16", "float32"]

AddCommand = Callable[..., argparse.ArgumentParser]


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
    demo.add_argument("--steps", type=_positive, default=40, help="default: %(default)s")

    command("info", _info, "Show which backend runs on each device, and why.")
    _add_checkpoint_commands(command)
    _add_run(command)
    return parser


def _add_checkpoint_commands(command: AddCommand) -> None:
    checkpoint = "a folder, a .safetensors or .bin file, or a name on the Hugging Face hub"

    check = command(
        "check",
        _check,
        "Check that a quantized checkpoint or an adapter loads and runs.",
        "Exit code: 0 valid, 1 faults found, 2 unreadable, 3 valid but only safeq.load reads it.",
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
        "--quantized", action="store_true", help="keep the base's format, by stochastic rounding"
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


def _add_run(command: AddCommand) -> None:
    parser = command(
        "run",
        _run,
        "Run an unchanged program, and load its bitsandbytes models as safeq.load does.",
        "Examples: safeq run train.py; safeq run trl sft --config sft.yaml; "
        "safeq run accelerate launch train.py. The exit code is the program's.",
    )
    parser.usage = "%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) ..."
    parser.allow_abbrev = False  # or the program's own `--m` would be an ambiguous option
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    for option, job in {
        "dedup": "compute each distinct token of a batch once (default: on)",
        "fuse": "compute the loss without the logits, and fuse operations (default: on)",
        "graphs": "replay blocks and decoding steps as CUDA graphs (default: where that pays)",
    }.items():
        parser.add_argument(f"--{option}", action=argparse.BooleanOptionalAction, help=job)
    parser.add_argument(
        "--matmul",
        choices=get_args(Matmul),
        help="run the frozen matmul on 8-bit tensor cores: in the backward pass, or in both",
    )
    parser.add_argument(
        "--memory",
        type=_share,
        metavar="SHARE",
        help="recompute only what does not fit in this share of the device's memory, such as 0.9",
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="what to run, followed by its own arguments"
    )
    parser.set_defaults(refuse=parser.error)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _share(text: str) -> float | None:
    try:
        return Options(memory=float(text)).memory
    except ValueError:
        message = f"{text!r} is not a share above 0 and at most 1, like 0.9"
        raise argparse.ArgumentTypeError(message) from None


def _demo(options: argparse.Namespace) -> int:
    from safeq.cli import demo

    _refuse_unknown_backend()
    demo.run(options.model, options.quant, options.steps)
    return OK


def _info(options: argparse.Namespace) -> int:
    from safeq.cli.info import describe

    _refuse_unknown_backend()
    for line in describe():
        print(line, flush=True)
    return OK


def _check(options: argparse.Namespace) -> int:
    with _importing_quickly():
        from safeq.checkpoints import check_checkpoint
        from safeq.checkpoints.architecture import NEEDS_SAFEQ_LOAD

    report = check_checkpoint(options.path, options.base)
    print(report.to_json() if options.json else report)
    if not report.ok:
        return FAULTY
    return ONLY_FOR_SAFEQ if any(f.code == NEEDS_SAFEQ_LOAD for f in report.findings) else OK


def _convert(options: argparse.Namespace) -> int:
    with _importing_quickly():
        from safeq.checkpoints import convert

    with _exiting_on_termination():
        print(convert(options.source, options.destination, layout=options.layout))
    print(f"Wrote {options.destination}")
    return OK


def _merge(options: argparse.Namespace) -> int:
    with _importing_quickly():
        import torch

        from safeq.merging.offline import merge_checkpoint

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
    return OK


def _run(options: argparse.Namespace) -> int:
    from safeq.cli.run import launch

    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        options.refuse("name a script, a command, or with -m a module")
    given = take_options({key: value for key, value in vars(options).items() if value is not None})
    return launch(program[0], program[1:], module=options.module, options=given)


def _refuse_unknown_backend() -> None:
    from safeq.backends import NAMES

    if (forced := os.environ.get("SAFEQ_BACKEND")) and forced not in NAMES:
        raise BackendError(f"SAFEQ_BACKEND is {forced!r}, but must be one of {', '.join(NAMES)}")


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
