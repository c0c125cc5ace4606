"""What the subcommands share: exit codes, and the way that one is declared."""

import argparse
from typing import Protocol

SOUND, FAULTY, REFUSED, ONLY_FOR_SAFEQ, INTERRUPTED = 0, 1, 2, 3, 130


class AddCommand(Protocol):
    def __call__(
        self, name: str, run: object, purpose: str, epilog: str = ""
    ) -> argparse.ArgumentParser:
        """Declare a subcommand. `run` takes the parsed options and returns the exit code."""
