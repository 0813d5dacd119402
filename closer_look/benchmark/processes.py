"""Run this project's modules as a user would, each in a process of its own."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryFile

import common


class Process(Popen):
    """`python -m module ...`, to talk to line by line."""

    def __init__(self, module: str, *arguments: object) -> None:
        # The module is found wherever the benchmark itself was, whatever the working directory.
        path = os.pathsep.join(filter(None, [str(Path(common.__file__).parent), os.getenv("PYTHONPATH")]))
        self.words = [module, *map(str, arguments)]
        self.complaints = TemporaryFile("w+")  # noqa: SIM115  # a pipe could fill up, and block the process
        command, environment = [sys.executable, "-m", *self.words], os.environ | {"PYTHONPATH": path}
        super().__init__(command, stdin=PIPE, stdout=PIPE, stderr=self.complaints, text=True, env=environment)

    def tell(self) -> None:
        """Send it an empty line."""
        assert self.stdin
        with suppress(BrokenPipeError):  # `listen` then says why it died
            os.write(self.stdin.fileno(), b"\n")

    def listen(self) -> str:
        """Its next line."""
        assert self.stdout
        return self.stdout.readline() or self.finish()

    def finish(self) -> str:
        """End its input, and return the rest of what it prints."""
        printed, _ = self.communicate()
        with self.complaints as file:
            file.seek(0)
            cause = (file.read().strip().splitlines() or [f"exit status {self.returncode}"])[-1]
        if self.returncode:
            raise common.RunError(f"{' '.join(self.words)} failed: {cause.removeprefix('error: ')}")
        return printed


def python(module: str, *arguments: object) -> str:
    """What `python -m module ...` prints."""
    with Process(module, *arguments) as process:
        return process.finish()
