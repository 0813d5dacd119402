"""A benchmark's table, and the note of what it ran on."""

import platform
from importlib import metadata
from pathlib import Path

from closer_look.tables import markdown
from common import WORKERS


def report(path: Path, caption: str, *tables: list[list[str]]) -> None:
    """Print Markdown tables, each a header and then rows, and write them to `path`."""
    table = "\n\n".join(markdown(header, rows) for header, *rows in tables)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "gymnasium", "mujoco"))
    machine = f"{WORKERS} {platform.machine()} cores, Python {platform.python_version()}, {versions}"
    text = f"{caption}\n\n{table}\n\n{machine}\n"
    path.write_text(text)
    print(f"{text}\nThe results are in {path.parent}")
