"""Train and score runs, and keep each one's results as a line of JSON, so that a long job can carry on anywhere."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from closer_look import plot
from closer_look.benchmark.entries import Entry
from closer_look.benchmark.processes import python
from closer_look.cli import progress_bar
from common import RunError, blame, require

EPISODES = 30
POINTS = 50


def read(record: Path) -> dict[str, dict]:
    """Each finished run's results, by its name."""
    with blame(f"cannot read the record {record}", (ValueError, KeyError, TypeError)):
        rows = map(json.loads, filter(str.strip, record.read_bytes().decode().splitlines())) if record.exists() else []
        return {row["run"]: row for row in rows}


def add(record: Path, row: dict) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    with record.open("a") as file:
        file.write(json.dumps(row, separators=(",", ":")) + "\n")


def measure(out: Path, entry: Entry, env: str, seed: int, steps: int) -> dict[str, Any]:
    """Train one run, or what is left of it, and evaluate it."""
    run, own = out / entry.run_name(env, seed, steps), ("--env", env, "--workers", 1)
    diverged = {}
    try:
        python(*entry.command, *own, "--seed", seed, "--total-timesteps", steps, "--run-dir", run)
    except RunError as error:  # divergence is a result, and would only recur
        if "made the agent non-finite" not in str(error) or not (run / "progress.csv").exists():
            raise
        diverged = {"diverged": True}
    mode = python("closer_look.evaluate", run, *own, "--script", entry.path, "--episodes", EPISODES, "--json")
    by_step, by_time = (plot.read_run(run, x, plot.RETURN)[1] for x in ("global_step", plot.TIME))
    curve = np.vstack([by_step, by_time[0]])
    kept = np.unique(np.linspace(0, curve.shape[1] - 1, min(POINTS, curve.shape[1]), dtype=int))
    at, returns, seconds = ([float(f"{x:.7g}") for x in row] for row in curve[:, kept])
    return {
        "run": run.name,
        "mode_return": json.loads(mode.splitlines()[-1])["mean_return"],
        "training_return": returns[-1] if returns else np.nan,
        "curve": {"global_step": list(map(int, at)), "return": returns, "seconds": [round(x, 2) for x in seconds]},
    } | diverged


def divergence_note(rows: list[dict]) -> str:
    """For a table's caption."""
    runs = "; ".join("{script} on {env} with seed {seed}".format(**row) for row in rows if row.get("diverged"))
    return runs and f" These runs became non-finite, and count as they stood before that: {runs}."


def results(entries: list[Entry], options: argparse.Namespace) -> list[dict]:
    """A row for each entry, env and seed. What the record lacks is trained first or, with --no-train, left out."""
    out, steps, record = options.out, options.total_timesteps, options.record or options.out / "record.jsonl"
    envs, seeds, done = dict.fromkeys(options.envs), dict.fromkeys(options.seeds), read(record)
    runs = {entry.run_name(env, seed, steps): (entry, env, seed) for entry, env, seed in product(entries, envs, seeds)}
    reused = [name for name in runs if name in done or (options.train and (out / name).exists())]
    print(f"Reusing {len(reused)} of {len(runs)} runs, whose code and flags have not changed", *reused, sep="\n  ")

    # Seed by seed, so that a job which is cut short has whole seeds to show.
    missing = [run for name, run in runs.items() if name not in done] if options.train else []
    to_do = sorted(missing, key=lambda run: options.seeds.index(run[2]))
    pool, failures = ThreadPoolExecutor(options.jobs), []
    try:
        with progress_bar(len(to_do), "returns", "run") as bar:
            for future in as_completed([pool.submit(measure, out, *run, steps) for run in to_do]):
                if future.exception():
                    failures.append(future.exception())
                else:
                    add(record, future.result())
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)
    # A run that fails does not stop the others, but no table is made without it.
    if failures:
        raise RunError(f"{len(failures)} of {len(runs)} runs failed. The first: {failures[0]}")

    done = read(record)
    require(runs.keys() & done, f"{record} has none of these runs, with this code and these flags")
    out.mkdir(parents=True, exist_ok=True)
    found = ((name, *run) for name, run in runs.items() if name in done)
    return [{"script": entry.label, "env": env, "seed": seed} | done[name] for name, entry, env, seed in found]
