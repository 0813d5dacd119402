"""Time a program from outside: it is paused except in its turns, and its rate is read from its own progress.csv."""

import csv
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, Popen

from closer_look.benchmark.processes import failure, how

TURN_SECONDS = 1


def rate(rows: list[tuple[float, float]]) -> float | None:
    """Steps a second, from a turn's rows of (steps, seconds), once they span enough time.

    The first row ends the iteration that the pause fell in, so it only starts the clock.
    """
    if not rows or (seconds := rows[-1][1] - rows[0][1]) < TURN_SECONDS:
        return None
    return (rows[-1][0] - rows[0][0]) / seconds


class Timed:
    def __init__(self, folder: Path, program: str, *arguments: object) -> None:
        folder.mkdir()
        self.log, self.errors = folder / "run" / "progress.csv", folder / "errors"
        with self.errors.open("w") as errors:
            self.command = how(program, *arguments, "--run-dir", folder / "run")
            self.process = Popen(**self.command, stdout=DEVNULL, stderr=errors, process_group=0)
        self.seen = 0

    def rows(self, x: str = "global_step", y: str = "charts/wall_time") -> list[tuple[float, float]]:
        if self.process.poll():
            raise failure(self.command["args"], self.process.returncode, self.errors.read_text())
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [(float(row[x]), float(row[y])) for row in csv.DictReader(lines)]

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):  # `rows` says why it died
            os.killpg(self.process.pid, number)

    def start_up(self) -> None:
        """Wait for its first iteration, and pause it."""
        while not self.rows():
            time.sleep(0.05)
        self.signal(signal.SIGSTOP)

    def begin_turn(self) -> None:
        self.seen = len(self.rows())
        self.signal(signal.SIGCONT)

    def end_turn(self) -> float:
        """Wait for whole iterations that last a second or more, and pause it. Returns their steps a second."""
        time.sleep(0 if rate(self.rows()[self.seen :]) else TURN_SECONDS)
        while not (found := rate(self.rows()[self.seen :])):
            time.sleep(0.1)
        self.signal(signal.SIGSTOP)
        return found

    def close(self) -> None:
        """End it, and note in `peak_mb` the most memory that any one of its processes held."""
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)
        if self.process.returncode is None:
            _, self.process.returncode, usage = os.wait4(self.process.pid, 0)
            self.peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
