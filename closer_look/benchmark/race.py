"""Time each script and peer from the start of its process until its last 100 episodes average a given return."""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from closer_look.benchmark import record
from closer_look.benchmark.entries import Entry, read_entries
from closer_look.benchmark.report import report
from closer_look.benchmark.turns import Timed
from closer_look.cli import progress_bar
from closer_look.plot import RETURN
from closer_look.tables import write_csv


def race(entry: Entry, seed: int, options: argparse.Namespace) -> dict[str, float]:
    """The seconds and steps to the goal, which are infinite if the run ends short of it."""
    flags = "--env", options.env, "--seed", seed, "--total-timesteps", options.total_timesteps
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        with closing(Timed(Path(folder, "race"), *entry.command, *flags)) as timed:
            while True:
                ended, rows = timed.process.poll() == 0, timed.rows("global_step", RETURN)
                if steps := next((steps for steps, mean in rows if mean >= options.goal), None):
                    return {"seconds": round(time.monotonic() - started, 1), "steps": steps}
                if ended:
                    return {"seconds": np.inf, "steps": np.inf}
                time.sleep(0.5)


def main(options: argparse.Namespace) -> None:
    entries, seeds = read_entries(options.scripts, options.labels), list(dict.fromkeys(options.seeds))
    path, rows = options.record or options.out / "record.jsonl", []
    with progress_bar(len(entries) * len(seeds), "race", "run") as bar:
        for seed in seeds:  # in rotation, so that a shared machine's slow spells fall on all alike
            for entry in entries:
                name = f"{entry.run_name(options.env, seed, options.total_timesteps)}__to_{options.goal:g}"
                if name in record.read(path):
                    print(f"Reusing the timing of {name}")
                else:
                    record.add(path, {"run": name} | race(entry, seed, options))
                result = record.read(path)[name]
                rows.append({"script": entry.label, "seed": seed} | {key: result[key] for key in ("seconds", "steps")})
                bar.update()
    options.out.mkdir(parents=True, exist_ok=True)
    write_csv(options.out / "race.csv", rows)

    def shown(x: float) -> str:
        return f"{x:,.0f}" if np.isfinite(x) else "never"

    def of(entry: Entry, key: str) -> list[float]:
        return [row[key] for row in rows if row["script"] == entry.label]

    table = [["", "Seconds", "Each seed's", "Steps", f"Times as fast as {entries[-1].label}"]]
    for entry in entries:
        seconds, last = (float(np.median(of(each, "seconds"))) for each in (entry, entries[-1]))
        each, steps = ", ".join(map(shown, of(entry, "seconds"))), shown(np.median(of(entry, "steps")))
        table.append([entry.label, shown(seconds), each, steps, f"{last / seconds:.1f}" * (last + seconds < np.inf)])
    caption = (
        f"From the command's start until the last 100 episodes of {options.env} average {options.goal:g}, alone on "
        f"all cores. Medians over seeds {', '.join(map(str, seeds))}, in runs of {options.total_timesteps:,} steps."
    )
    report(options.out / "race.md", caption, table)
