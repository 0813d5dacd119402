"""Bring a run directory to the present format, so that --resume and --init-from can use it."""

import argparse
import io
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from closer_look import checkpoints
from closer_look.cli import Parser
from common import blame

ORIGINALS = "format-1"


def upgraded_files(run: Path) -> dict[str, bytes]:
    """The new contents of each file that changes. The checkpoint is last, since it says whether the job is done."""
    saved = checkpoints.load_checkpoint(run / "checkpoint.pt")
    config = json.loads((run / "config.json").read_bytes())
    config = saved["args"] | {key: config[key] for key in ("script", "env_id", "versions")}
    files = {"config.json": json.dumps(config, indent=2).encode()}

    # The log gains a column for an annealed δ or d_targ. A last line with no end was cut off in mid-write.
    if lines := (run / "progress.csv").read_text("utf-8-sig").split("\n")[:-1]:
        columns = lines[0].split(",")
        added = [tag for name in ("max_kl", "kl_target") if name in config and (tag := f"charts/{name}") not in columns]
        saved["columns"] = columns + added
        lines = [",".join(saved["columns"]), *(line + ",nan" * len(added) for line in lines[1:])]
        files["progress.csv"] = "".join(line + "\n" for line in lines).encode()

    torch.save(saved, checkpoint := io.BytesIO())
    return files | {"checkpoint.pt": checkpoint.getvalue()}


def write(path: Path, contents: bytes) -> None:
    """All or nothing."""
    draft = path.with_suffix(".tmp")
    try:
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def upgrade(run: Path) -> None:
    files = upgraded_files(run)
    originals = {name: (run / name).read_bytes() for name in files}
    (run / ORIGINALS).mkdir(exist_ok=True)
    for name, contents in originals.items():
        if not (run / ORIGINALS / name).exists():  # or else an earlier try was killed, and that is the original
            write(run / ORIGINALS / name, contents)
    try:
        for name, contents in files.items():
            write(run / name, contents)
    except BaseException:
        for name, contents in originals.items():
            if (run / name).read_bytes() != contents:
                write(run / name, contents)
        raise


def main(options: argparse.Namespace) -> None:
    run = options.run
    if checkpoints.read(run / "checkpoint.pt")["format"] == checkpoints.FORMAT:
        print(f"{run} is already in format {checkpoints.FORMAT}")
        return
    with blame(f"cannot upgrade {run}"), (run / "progress.csv").open("r+b") as log:
        if sys.platform == "win32":
            log.close()  # there were no locks, and an open file cannot be replaced
        else:
            import fcntl

            with suppress(OSError), blame("another process is training there", BlockingIOError):
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # format 1's lock
        upgrade(run)
    print(f"{run} is now in format {checkpoints.FORMAT}. The files that changed are kept in {run / ORIGINALS}")


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN_DIR")
    parser.run(main)
