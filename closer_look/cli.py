"""What the commands' command lines have in common."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.distributions import Distribution

from common import WORKERS, RunError


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None = None, **kwargs: Any) -> None:
        super().__init__(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter, **kwargs)

    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {' '.join(message.split())}")

    def add_run_arguments(self, **how_many: Any) -> None:
        self.add_argument("run", type=Path, metavar="RUN_DIR", help="a run directory or a checkpoint file", **how_many)
        self.add_argument("--env", help="the env's id; needed if it has the form module:Id-v0")
        self.add_argument("--script", type=Path, help="your own copy of a script, if that trained the run")

    def add_rollout_arguments(self) -> None:
        self.add_argument("--seed", type=integer(0, 2**32 - 1), default=0, help="decides every random draw")
        self.add_argument("--workers", type=integer(1, 1024), default=WORKERS, help="processes that step envs")

    def run(self, command: Callable[[argparse.Namespace], object]) -> None:
        options = self.parse_args()
        torch.set_num_threads(1)
        Distribution.set_default_validate_args(False)
        try:
            command(options)
        except (RunError, OSError) as error:
            self.error(str(error))
        except KeyboardInterrupt:
            sys.exit(130)


def integer(low: int, high: int = 10**9) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not (low <= float(text) <= high and float(text).is_integer()):
            raise argparse.ArgumentTypeError(f"must be a whole number in [{low}, {high}], not {text}")
        return int(float(text))

    return whole_number


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number over 0, not {text}")
    return float(text)


@contextmanager
def needing_extra() -> Iterator[None]:
    """Around the import of a library that training can do without."""
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f"error: this command needs {error.name}: in the checkout, run pip install '.[closer-look]'")


def progress_bar(total: int, name: str, unit: str) -> Any:
    """In a log file, it adds a line only now and then."""
    with needing_extra():
        from tqdm import tqdm
    return tqdm(total=total, desc=name, unit=unit, mininterval=0.2 if sys.stderr.isatty() else 15)
