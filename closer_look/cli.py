"""What the commands' command lines have in common."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from common import WORKERS, RunError, one_line_errors, set_up_torch


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None = None, **kwargs: Any) -> None:
        super().__init__(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter, **kwargs)

    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")

    def add_run_arguments(self) -> None:
        self.add_argument("run", type=Path, metavar="RUN_DIR", help="a run directory, or one checkpoint file")
        self.add_argument("--env", help="the env's id; needed if it has the form module:Id-v0")
        self.add_argument("--script", type=Path, help="your own copy of a script, if that trained the run")
        self.add_argument("--seed", type=integer(0, 2**32 - 1), default=0, help="decides every random draw")
        self.add_argument("--workers", type=integer(1, 1024), default=WORKERS, help="processes that step envs")

    def run(self, command: Callable[[argparse.Namespace], object]) -> None:
        options = self.parse_args()
        set_up_torch()
        with one_line_errors():
            try:
                command(options)
            except OSError as error:
                raise RunError(error) from error


def integer(low: int, high: int = 10**9) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be in [{low}, {high}], not {text}")
        return int(text)

    return whole_number
