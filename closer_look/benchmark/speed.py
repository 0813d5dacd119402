"""Time the scripts, their Stable-Baselines3 peers and the bare simulator, in turns."""

import argparse
import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from closer_look.benchmark.entries import require_peers
from closer_look.benchmark.report import report
from closer_look.benchmark.turns import Timed
from closer_look.cli import progress_bar
from closer_look.script import SCRIPTS
from closer_look.tables import write_csv
from common import WORKERS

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
# On the same work, a script takes its peer's value of every other setting that changes what a step costs.
TANH = "--no-norm-actor --no-norm-critic --critic-size 64 --init-log-std 0"
LIKE_PEER = {
    "sb3_ppo": TANH,
    "sb3_trpo": f"{TANH} --max-kl 0.01 --cg-damping 0.1 --max-grad-norm 0",
}


def in_peers_terms(peer: str, work: dict) -> dict:
    """Its networks are two tanh layers of 64 already."""
    envs, steps, epochs = work["num_envs"], work["num_steps"], work["update_epochs"]
    batch = {"normalize": True, "n_envs": envs, "n_steps": steps, "batch_size": envs * steps // work["num_minibatches"]}
    return batch | ({"n_epochs": epochs} if peer == "sb3_ppo" else {"n_critic_updates": epochs, "cg_max_steps": 10})


def command(program: str, env: str, work: dict) -> list[str]:
    """The module and flags that run `program` without end."""
    if program == "bare":
        return ["closer_look.benchmark.bare", "--env", env]
    if program not in SCRIPTS:
        settings = json.dumps(in_peers_terms(program, work) if work else {})
        return ["closer_look.benchmark.peers", program, "--env", env, "--settings", settings]
    same = [f"--{name.replace('_', '-')}={value}" for name, value in work.items()] + LIKE_PEER[PEERS[program]].split()
    return [program, "--env", env, "--total-timesteps", "1e9", *(same if work else [])]


def time_case(case: str, turns: int, after_turn: Callable[[], object]) -> dict[str, dict]:
    """Each program's rate in each turn, and its peak memory.

    A shared machine's speed drifts from second to second. Short turns in rotation give each program the same drift.
    """
    teams: dict[str, list[Timed]] = {program: [] for program in PROGRAMS}
    rates: dict[str, list[float]] = {program: [] for program in PROGRAMS}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        for program, team in teams.items():
            for number in range(WORKERS if program == "bare" else 1):
                timed = Timed(Path(folder, f"{program}{number}"), *command(program, *CASES[case]))
                team.append(cleanup.enter_context(closing(timed)))
                timed.start_up()
        for _ in range(turns):
            for program, team in teams.items():
                for timed in team:
                    timed.begin_turn()
                rates[program].append(sum(timed.end_turn() for timed in team))
            after_turn()
    return {name: {"rates": rates[name], "peak_mb": max(x.peak_mb for x in team)} for name, team in teams.items()}


def main(options: argparse.Namespace) -> None:
    require_peers()
    out, turns = options.out, options.turns
    out.mkdir(parents=True, exist_ok=True)
    rows, table = [], []
    with progress_bar(len(options.cases) * turns, "speed", "turn") as bar:
        for case in options.cases:
            saved = out / f"{case}-{turns}-turns.json"
            if saved.exists():
                print(f"Reusing the timings in {saved}")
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
    report(out / "speed.md", f"The median of {turns} turns of a second or more, without start-up.", [header, *table])
