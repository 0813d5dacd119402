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


def spread(values: list[float]) -> str:
    """The mean over seeds, and their range."""
    if not values:
        return ""
    mean, low, high = (number(x, 0 if abs(x) >= 100 else 1) for x in (fmean(values), min(values), max(values)))
    return mean if len(values) == 1 else f"{mean} ({low} to {high})"


def summary(rows: list[dict], envs: list[str]) -> list[str]:
    """One script's score, if it has run on all the envs, and its count of failed runs."""
    by_env, failures = scores.shares(rows, envs), f"{sum(map(scores.failed, rows))} of {len(rows)}"
    if not all(map(len, by_env)):
        return ["", failures]
    error = scores.standard_error(by_env)
    return [f"{scores.score(by_env):.2f}" + ("" if error is None else f" +- {error:.2f}"), failures]


def write_curves(out: Path, rows: list[dict]) -> None:
    rows = [row for row in rows if row["curve"]["return"]]  # there is none if no training episode ended
    if not rows:
        return
    points = [
        {key: row[key] for key in ("script", "env", "seed")} | dict(zip(row["curve"], point, strict=True))
        for row in rows
        for point in zip(*row["curve"].values(), strict=True)
    ]
    write_csv(out / "curves.csv", points)
    for name, key, column in ("curves", "global_step", "global_step"), ("seconds", "seconds", plot.TIME):
        curves = [plot.Curve(x["env"], x["script"], *np.array([x["curve"][key], x["curve"]["return"]])) for x in rows]
        plot.draw(curves, column).savefig(out / f"{name}.png")


def main(options: argparse.Namespace) -> None:
    rows = record.results(read_entries(options.scripts, options.labels), options)
    columns = "script", "env", "seed", "training_return", "mode_return"
    write_csv(options.out / "returns.csv", [{key: row[key] for key in columns} for row in rows])
    write_curves(options.out, rows)

    envs, labels = list(dict.fromkeys(options.envs)), dict.fromkeys(row["script"] for row in rows)
    scored = set(envs) <= SAC.keys()
    modes, training = [["Mode", *envs, *["Score", "Failed"] * scored]], [["Training", *envs, "Seeds"]]
    for label in labels:
        own = pick(rows, script=label)
        cells = {key: [spread([row[key] for row in pick(own, env=env)]) for env in envs] for key in columns[3:]}
        modes.append([label, *cells["mode_return"], *(summary(own, envs) if scored else [])])
        training.append([label, *cells["training_return"], " ".join(dict.fromkeys(str(row["seed"]) for row in own))])
    caption = (
        f"After {options.total_timesteps:,} steps: the final policy's mode over {record.EPISODES} fresh episodes, and "
        "the last 100 training episodes. A cell is the mean over seeds, with the lowest and highest."
    )
    caption += " The score is the mode's mean share of SAC's published return, +- its standard error." * scored
    report(options.out / "returns.md", caption, modes, training)
