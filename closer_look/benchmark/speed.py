"""Time the scripts, their Stable-Baselines3 peers and the bare simulator, in turns."""

import argparse
import json
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np

from closer_look.benchmark.processes import Process
from closer_look.benchmark.report import report
from closer_look.figures import progress_bar, write_csv
from closer_look.trained import SCRIPTS
from common import CORES, RunError

SAME = {"num_envs": 16, "num_steps": 128, "num_minibatches": 4, "update_epochs": 8}
PAPER = {"num_envs": 1, "num_steps": 2048, "num_minibatches": 32, "update_epochs": 10}
CASES: dict[str, tuple[str, dict]] = {
    "defaults": ("Walker2d-v4", {}),
    "same-work": ("Walker2d-v4", SAME),
    "paper": ("Walker2d-v4", PAPER),
    "large-batch": ("Walker2d-v4", SAME | {"num_steps": 1280}),
    "cartpole": ("CartPole-v1", SAME),
    "halfcheetah": ("HalfCheetah-v4", SAME),
    "humanoid": ("Humanoid-v4", SAME),
}
PEERS = {"ppo_clip": "sb3_ppo", "ppo_penalty": "sb3_ppo", "trpo": "sb3_trpo"}
PROGRAMS = ["bare", *SCRIPTS, "sb3_ppo", "sb3_trpo"]


def time_case(case: str, turns: int, after_turn: Callable[[], object]) -> dict[str, dict]:
    """Each program's rate in each turn, and its peak memory.

    A shared machine's speed drifts from second to second. Short turns in rotation give each program the same drift.
    """
    env, work = CASES[case]
    with ExitStack() as stack:

        def start(program: str) -> Process:
            return stack.enter_context(Process("closer_look.benchmark.timed", program, env, json.dumps(work)))

        teams = {program: [start(program) for _ in range(CORES if program == "bare" else 1)] for program in PROGRAMS}
        for process in (process for team in teams.values() for process in team):
            process.listen()  # no turn begins until all have started up

        rates: dict[str, list[float]] = {program: [] for program in teams}
        for _ in range(turns):
            for program, team in teams.items():
                for process in team:
                    process.tell()
                rates[program].append(sum(float(process.listen()) for process in team))
            after_turn()
        peaks = {program: max(float(process.finish()) for process in team) for program, team in teams.items()}
    return {program: {"rates": rates[program], "peak_mb": peaks[program]} for program in teams}


def main(options: argparse.Namespace) -> None:
    if not find_spec("sb3_contrib"):
        raise RunError("the peers are not installed: in the checkout, run pip install '.[benchmark]'")
    out, turns = options.out, options.turns
    out.mkdir(parents=True, exist_ok=True)
    rows, table = [], []
    with progress_bar(len(options.cases) * turns, "speed", "turn") as bar:
        for case in options.cases:
            saved = out / f"{case}-{turns}-turns.json"
            if saved.exists():
                bar.update(turns)
            else:
                saved.with_suffix(".tmp").write_text(json.dumps(time_case(case, turns, bar.update)))
                saved.with_suffix(".tmp").replace(saved)

            timings = json.loads(saved.read_text())
            rate = {program: np.median(timing["rates"]) for program, timing in timings.items()}
            rows += [
                {
                    "case": case,
                    "program": program,
                    "steps_per_second": rate[program],
                    "slowest": min(timing["rates"]),
                    "fastest": max(timing["rates"]),
                    "peak_mb": timing["peak_mb"],
                }
                for program, timing in timings.items()
            ]
            for script, peer in PEERS.items():
                rates = f"{rate[script]:,.0f}", f"{rate[peer]:,.0f}", f"{rate[script] / rate[peer]:.2f}x"
                memory = f"{timings[script]['peak_mb']:.0f}", f"{timings[peer]['peak_mb']:.0f}"
                table.append([case, script, *rates, f"{rate[script] / rate['bare']:.0%}", *memory])
    write_csv(out / "speed.csv", rows)
    header = ["Case", "Script", "Steps/s", "Peer's", "Ratio", "Of bare simulator", "Largest process, MB", "Peer's"]
    report(out / "speed.md", f"The median of {turns} turns of a second or more, without start-up.", header, table)
