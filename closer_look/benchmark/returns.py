"""Train every script on every env with every seed, and tabulate what they score."""

import argparse
import hashlib
import importlib.util
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

import common
from closer_look import plot
from closer_look.benchmark.processes import python
from closer_look.benchmark.report import report
from closer_look.checkpoints import load_checkpoint
from closer_look.cli import progress_bar
from closer_look.script import SCRIPTS
from closer_look.tables import number, write_csv
from common import RunError, blame, require

EPISODES = 30
OWN_FLAGS = {"--env", "--env-id", "--seed", "--total-timesteps", "--run-dir", "--resume", "--workers"}


class Entry:
    """One of --scripts: a script and its flags."""

    def __init__(self, text: str, label: str) -> None:
        require(text.strip(), "--scripts has an empty entry")
        with blame(f"cannot read the entry {text!r}", ValueError):
            name, *self.flags = shlex.split(text)
        for taken in OWN_FLAGS & {word.split("=")[0] for word in self.flags}:
            raise RunError(f"the benchmark sets {taken} itself: drop it from --scripts {text!r}")
        self.label, name = label, name.removesuffix(".py")
        ours = importlib.util.find_spec(name) if name in SCRIPTS else None
        self.path = Path(str(ours.origin) if ours else f"{name}.py")
        require(self.path.is_file(), f"--scripts has {text!r}, but there is no file {self.path}")

        # Other code or flags make another run, so that no score outlives what earned it.
        beside = self.path.with_name("common.py")
        code = self.path.read_bytes() + (beside if beside.exists() else Path(common.__file__)).read_bytes()
        self.digest = hashlib.sha256(code + repr(self.flags).encode()).hexdigest()[:10]

    def run_dir(self, out: Path, env: str, seed: int, steps: int) -> Path:
        return out / re.sub(r"[^\w.-]+", "_", f"run__{env}__{self.path.stem}-{self.digest}__{steps}__{seed}")


def score(out: Path, entry: Entry, env: str, seed: int, steps: int) -> dict:
    """Train one run, or what is left of it, and evaluate it."""
    run = entry.run_dir(out, env, seed, steps)
    if not (run / "score.json").exists():
        own = "--env", env, "--workers", 1
        python(str(entry.path), *entry.flags, *own, "--seed", seed, "--total-timesteps", steps, "--run-dir", run)
        mode = python("closer_look.evaluate", run, *own, "--script", entry.path, "--episodes", EPISODES, "--json")
        (run / "score.tmp").write_text(mode.splitlines()[-1])
        (run / "score.tmp").replace(run / "score.json")
    training = [total for _, total, _ in load_checkpoint(run / "checkpoint.pt")["recent"]]
    return {
        "script": entry.label,
        "env": env,
        "seed": seed,
        "training_return": float(np.mean(training or np.nan)),
        "mode_return": json.loads((run / "score.json").read_text())["mean_return"],
    }


def spread(values: list[float]) -> str:
    mean = float(np.mean(values))
    decimals = 0 if abs(mean) >= 100 else 1
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return number(mean, decimals) + ("" if deviation is None else f" +- {number(deviation, decimals)}")


def write_curves(out: Path, runs: list[tuple[Entry, str, int]], steps: int) -> None:
    curves, points = [], []
    for entry, env, seed in runs:
        for curve in plot.read_curves(
            [entry.run_dir(out, env, seed, steps)], "global_step", plot.RETURN, [entry.label]
        ):
            grid, (values,) = plot.summarise([curve], points=50)
            curves.append(replace(curve, x=grid, y=values))
            about = {"script": entry.label, "env": env, "seed": seed}
            points += [about | {"global_step": round(x), "return": y} for x, y in zip(grid, values, strict=True)]
    if curves:  # there are none if no training episode ended
        write_csv(out / "curves.csv", points)
        plot.draw(curves).savefig(out / "curves.png")


def main(options: argparse.Namespace) -> None:
    out, steps, labels = options.out, options.total_timesteps, options.labels or options.scripts
    require(len(labels) == len(options.scripts), "--labels needs one label for each of --scripts")
    entries = [Entry(text, label) for text, label in dict(zip(options.scripts, labels, strict=True)).items()]
    require(len({entry.label for entry in entries}) == len(entries), "--labels must differ")
    require(len({entry.digest for entry in entries}) == len(entries), "--scripts has the same code and flags twice")
    envs, seeds = list(dict.fromkeys(options.envs)), list(dict.fromkeys(options.seeds))
    runs = list(product(entries, envs, seeds))
    reused = [path for entry, env, seed in runs if (path := entry.run_dir(out, env, seed, steps)).exists()]
    print(f"Reusing {len(reused)} of {len(runs)} runs, whose code and flags have not changed", *reused, sep="\n  ")

    pool = ThreadPoolExecutor(options.jobs)
    try:
        futures = [pool.submit(score, out, entry, env, seed, steps) for entry, env, seed in runs]
        with progress_bar(len(runs), "returns", "run") as bar:
            for _ in as_completed(futures):
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)

    # A run that fails does not stop the others, but no table is made without it.
    if failures := [future.exception() for future in futures if future.exception()]:
        raise RunError(f"{len(failures)} of {len(runs)} runs failed. The first: {failures[0]}")
    scores = [future.result() for future in futures]
    write_csv(out / "returns.csv", scores)
    write_curves(out, runs, steps)

    def cell(label: str, env: str) -> str:
        alike = [row for row in scores if (row["script"], row["env"]) == (label, env)]
        return "{} ({})".format(*(spread([row[key] for row in alike]) for key in ("mode_return", "training_return")))

    over = "Mean +- deviation over seeds" if len(seeds) > 1 else "Seed"
    caption = (
        f"After {steps:,} steps: the final policy's mode over {EPISODES} fresh episodes and, in brackets, the last "
        f"100 training episodes. {over} {', '.join(map(str, seeds))}."
    )
    table = [[entry.label, *(cell(entry.label, env) for env in envs)] for entry in entries]
    report(out / "returns.md", caption, ["", *envs], table)
