"""Score trained agents on fresh episodes, with their statistics frozen, and watch one if you like."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from closer_look import watch
from closer_look.cli import Parser, integer
from closer_look.episodes import Greedy, play
from closer_look.tables import markdown, number
from closer_look.trained import CAP, Trained
from common import WORKERS, require

MOST_ENVS = 32


def evaluate(
    trained: Trained, episodes: int, max_steps: int | None, sample: bool, workers: int = WORKERS
) -> np.ndarray:
    """Rows of (return, length). It opens no more envs than the run did, since some cannot exist twice."""
    num_envs = min(episodes, trained.args.num_envs, MOST_ENVS)
    with trained.rollout(num_envs, workers, max_steps) as rollout:
        policy = trained.agent if sample else Greedy(trained.agent)
        return play(policy, rollout, episodes, trained.cap(max_steps))[:episodes]


def score(trained: Trained, options: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(options.seed)
    if options.video or options.render:
        played = watch.watch(trained, options.episodes or 1, options.max_steps, options.sample, options.video)
    else:
        played = evaluate(trained, options.episodes or 30, options.max_steps, options.sample, options.workers)
    returns, lengths = played.T
    cap = trained.cap(options.max_steps)
    return {
        "mean_return": returns.mean(),
        "std_return": returns.std(),
        "episodes": len(returns),
        "mean_length": lengths.mean(),
        "max_steps": cap,
        "capped_episodes": int((lengths == cap).sum()) if cap != trained.time_limit else 0,
        "sample": options.sample,
        "global_step": trained.step,
        "returns": returns.tolist(),
    }


def main(options: argparse.Namespace) -> None:
    require(len(options.run) == 1 or not (options.video or options.render), "only one run can be watched at a time")
    if options.video:
        options.video = options.video.absolute()  # an env may change the working directory
        watch.prepare_video(options.video)
    agents = [Trained(run, options.env, options.script) for run in options.run]
    how, rows, notes = "sampling" if options.sample else "taking the mode", [], []
    for run, trained in zip(options.run, agents, strict=True):
        result = score(trained, options)
        if options.json:
            print(json.dumps(result | ({"run": str(run)} if len(agents) > 1 else {})))
            continue
        spread = f"{number(result['mean_return'])} +- {number(result['std_return'])}"
        extremes = f"{number(min(result['returns']))} to {number(max(result['returns']))}"
        length = f"{result['mean_length']:.0f}"
        rows.append([str(run), trained.spec.id, f"{trained.step:,}", spread, extremes, length])
        about = f"(mean +- deviation, {result['episodes']} episodes)"
        if capped := result["capped_episodes"]:
            cap = f"the cap of {result['max_steps']} steps"
            notes.append(f"{run}: {capped} episodes were cut off at {cap}; --max-steps sets it.")

    if len(rows) == 1:
        _, env, step, spread, extremes, length = rows[0]
        print(f"{env} after {step} steps, {how}: return {spread} {about}, from {extremes}, mean length {length}")
    elif rows:
        print(markdown(["Run", "Env", "Steps", "Return", "Range", "Length"], rows), f"\n\nReturns {about}, {how}.")
    for note in notes:
        print(note)
    if options.video and not options.json:
        print(f"The video is in {options.video}")


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_run_arguments(nargs="+")
    parser.add_rollout_arguments()
    parser.add_argument("--episodes", type=integer(1), help="how many; if not given, 30, or 1 when watching")
    parser.add_argument("--sample", action="store_true", help="draw actions, as in training, and not take the mode")
    parser.add_argument("--max-steps", type=integer(1, 10**6), help=f"per episode; else the env's limit, or {CAP}")
    parser.add_argument("--json", action="store_true", help="print each run's result as a line of JSON")
    watching = parser.add_mutually_exclusive_group()
    watching.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or .gif; needs no display")
    watching.add_argument("--render", action="store_true", help="open the env's viewer")
    parser.run(main)
