"""The subcommand that starts an unchanged program on safeq."""

from safeq.cli.commands import AddCommand


def add_commands(command: AddCommand) -> None:
    pass
