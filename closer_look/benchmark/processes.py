"""Run this project's modules as a user would, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import common


def python(module: str, *arguments: object) -> str:
    """What `python -m module ...` prints."""
    # The module is found wherever the benchmark itself was, whatever the working directory.
    path = os.pathsep.join(filter(None, [str(Path(common.__file__).parent), os.getenv("PYTHONPATH")]))
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise common.RunError(f"{' '.join(command[2:])} failed: {cause.removeprefix('error: ')}")
    return done.stdout
