"""Score a trained agent on fresh episodes, with its statistics frozen, and watch it if you like."""

import argparse
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from closer_look import watch
from closer_look.cli import Parser, integer
from closer_look.trained import Trained, load
from common import WORKERS, Rollout

CAP = 10_000  # steps in an episode of an env that has no time limit
MOST_ENVS = 32


class Mode(nn.Module):
    """A policy whose every sample is `agent`'s likeliest action."""

    def __init__(self, agent: nn.Module) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, obs: Tensor) -> Any:
        pi = self.agent(obs)
        return SimpleNamespace(sample=lambda: pi.mode, log_prob=pi.log_prob)


def play(policy: nn.Module, rollout: Rollout, episodes: int) -> np.ndarray:
    """Rows of (return, length). Every env plays the same number, so that short episodes are not favoured."""
    rollout.episodes.clear()
    while len(rollout.episodes) < episodes:
        rollout.collect(policy, 1, whole_episodes=True)
    return np.array(rollout.episodes)[:, 1:]


def evaluate(trained: Trained, episodes: int, time_limit: int, sample: bool, workers: int = WORKERS) -> np.ndarray:
    num_envs = max(n for n in range(1, MOST_ENVS + 1) if episodes % n == 0)
    with trained.rollout(num_envs, workers, time_limit) as rollout:
        return play(trained.agent if sample else Mode(trained.agent), rollout, episodes)


def main(options: argparse.Namespace) -> None:
    if options.video:
        watch.prepare_video(options.video)
    trained = load(options.run, options.env, options.script)
    time_limit = options.max_steps or trained.spec.max_episode_steps or CAP
    torch.manual_seed(options.seed)
    if options.video or options.render:
        played = watch.watch(trained, options.episodes or 1, time_limit, options.sample, options.video)
    else:
        played = evaluate(trained, options.episodes or 30, time_limit, options.sample, options.workers)

    returns, lengths = played.T
    capped = int((lengths == time_limit).sum()) if time_limit != trained.spec.max_episode_steps else 0
    if options.json:
        result = {"mean_return": returns.mean(), "std_return": returns.std(), "episodes": len(returns)}
        result |= {"mean_length": lengths.mean(), "max_steps": time_limit, "capped_episodes": capped}
        print(json.dumps(result | {"sample": options.sample, "global_step": trained.step, "returns": list(returns)}))
        return
    print(
        f"{trained.spec.id} after {trained.step:,} steps, {'sampling' if options.sample else 'taking the mode'}:",
        f"return {returns.mean():.1f} +- {returns.std():.1f} (mean +- deviation, {len(returns)} episodes),",
        f"from {returns.min():.1f} to {returns.max():.1f}, mean length {lengths.mean():.0f}",
    )
    if capped:
        print(f"{capped} episodes were cut off at the cap of {time_limit} steps; --max-steps sets it.")
    if options.video:
        print(f"The video is in {options.video}")


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_run_arguments()
    parser.add_argument("--episodes", type=integer(1), help="how many; if not given, 30, or 1 when watching")
    parser.add_argument("--sample", action="store_true", help="draw actions, as in training, and not take the mode")
    parser.add_argument("--max-steps", type=integer(1, 10**6), help=f"per episode; else the env's limit, or {CAP}")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    watching = parser.add_mutually_exclusive_group()
    watching.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or .gif; needs no display")
    watching.add_argument("--render", action="store_true", help="open the env's viewer")
    parser.run(main)
