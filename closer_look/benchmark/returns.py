"""Train every script on every env with every seed, and tabulate what they score."""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np

from closer_look import plot
from closer_look.benchmark import record, scores
from closer_look.benchmark.entries import read_entries
from closer_look.benchmark.report import report
from closer_look.benchmark.scores import SAC, pick
from closer_look.tables import number, write_csv

KINDS = "mode_return", "training_return"


def spread(values: list[float]) -> str:
    """The mean over seeds, and their range."""
    if not values:
        return ""
    mean, low, high = (number(x, 0 if abs(x) >= 100 else 1) for x in (fmean(values), min(values), max(values)))
    return mean if len(values) == 1 else f"{mean} ({low} to {high})"


def summary(rows: list[dict], envs: list[str]) -> list[str]:
    """One script's score, if it has run on all the envs, and its count of failed runs."""
    return [scores.with_error(scores.shares(rows, envs)), f"{sum(map(scores.failed, rows))} of {len(rows)}"]


def typical_seconds(row: dict, rows: list[dict]) -> list[float]:
    """A run's clock, scaled to end with its median seed's. Otherwise a mean curve would jump as each seed finishes."""
    ends = [other["curve"]["seconds"][-1] for other in pick(rows, script=row["script"], env=row["env"])]
    return np.interp(row["curve"]["seconds"], [0, row["curve"]["seconds"][-1]], [0, np.median(ends)]).tolist()


def write_runs(out: Path, rows: list[dict], title: str) -> None:
    """Each run's scores and curve, as CSV and as figures."""
    columns = "script", "env", "seed", "training_return", "mode_return"
    write_csv(out / "returns.csv", [{key: row[key] for key in columns} for row in rows])
    rows = [row for row in rows if row["curve"]["return"]]  # there is none if no training episode ended
    if not rows:
        return
    points = [
        {key: row[key] for key in ("script", "env", "seed")} | dict(zip(row["curve"], point, strict=True))
        for row in rows
        for point in zip(*row["curve"].values(), strict=True)
    ]
    write_csv(out / "curves.csv", points)
    steps, seconds = [row["curve"]["global_step"] for row in rows], [typical_seconds(row, rows) for row in rows]
    for name, xs, column in ("curves", steps, "global_step"), ("seconds", seconds, plot.TIME):
        pairs = zip(rows, xs, strict=True)
        curves = [plot.Curve(row["env"], row["script"], *np.array([x, row["curve"]["return"]])) for row, x in pairs]
        plot.draw(curves, column, title=title).savefig(out / f"{name}.png")


def main(options: argparse.Namespace) -> None:
    rows = record.results(read_entries(options.scripts, options.labels), options)
    write_runs(options.out, rows, options.title)

    envs, labels = list(dict.fromkeys(options.envs)), dict.fromkeys(row["script"] for row in rows)
    scored = set(envs) <= SAC.keys()
    modes, training = [["Mode", *envs, *["Score", "Failed"] * scored]], [["Training", *envs, "Seeds"]]
    for label in labels:
        own = pick(rows, script=label)
        mode, last = ([spread([row[key] for row in pick(own, env=env)]) for env in envs] for key in KINDS)
        modes.append([label, *mode, *(summary(own, envs) if scored else [])])
        training.append([label, *last, " ".join(dict.fromkeys(str(row["seed"]) for row in own))])
    caption = (
        f"After {options.total_timesteps:,} steps: the final policy's mode over {record.EPISODES} fresh episodes, and "
        "the last 100 training episodes. A cell is the mean over seeds, with the lowest and highest."
    )
    caption += " The score is the mode's mean share of SAC's published return, +- its standard error." * scored
    report(options.out / "returns.md", caption + record.divergence_note(rows), modes, training)
