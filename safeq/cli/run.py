"""The subcommand that starts an unchanged program on safeq."""

import argparse
import math

from safeq.cli.commands import AddCommand

_PATCH_OPTIONS = ("graphs", "matmul", "memory")


def add_commands(command: AddCommand) -> None:
    parser = command(
        "run",
        _run,
        "Run an unchanged program, and load its bitsandbytes models as safeq.load does.",
        "Examples: safeq run --graphs train.py; safeq run trl sft --config sft.yaml; "
        "safeq run accelerate launch train.py. The exit code is the program's.",
    )
    parser.usage = "%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) ..."
    parser.allow_abbrev = False  # or the program's own `--m` would be an ambiguous option
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument(
        "--graphs",
        action="store_const",
        const=True,
        help="replay training blocks and decoding steps as CUDA graphs",
    )
    parser.add_argument(
        "--matmul",
        choices=["int8-backward", "int8"],
        help="run the frozen product on 8-bit tensor cores: in the backward pass, or in both",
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


def _run(options: argparse.Namespace) -> int:
    from safeq.running.launch import launch

    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        options.refuse("name a script, a command, or with -m a module")
    given = {key: vars(options)[key] for key in _PATCH_OPTIONS if vars(options)[key] is not None}
    return launch(program[0], program[1:], module=options.module, options=given)


def _share(text: str) -> float:
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and at most 1, like 0.9")
    return share
