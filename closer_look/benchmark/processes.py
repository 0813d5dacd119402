"""Run the project's programs as a user would, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import common


def how(program: str, *arguments: object) -> dict:
    """What `subprocess` needs in order to start `program`, a module or a file."""
    words = [program] if program.endswith(".py") else ["-m", program]
    # The project is found wherever the benchmark itself was, whatever the working directory.
    path = os.pathsep.join(filter(None, [str(Path(common.__file__).parent), os.getenv("PYTHONPATH")]))
    return {"args": [sys.executable, *words, *map(str, arguments)], "env": os.environ | {"PYTHONPATH": path}}


def failure(words: list[str], status: int | None, complaints: str) -> common.RunError:
    cause = (complaints.strip().splitlines() or [f"exit status {status}"])[-1]
    return common.RunError(f"python {' '.join(words[1:])} failed: {cause.removeprefix('error: ')}")


def python(program: str, *arguments: object) -> str:
    """What the program prints."""
    done = subprocess.run(**how(program, *arguments), capture_output=True, text=True)
    if done.returncode:
        raise failure(done.args, done.returncode, done.stderr)
    return done.stdout
