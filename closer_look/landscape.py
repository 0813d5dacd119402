"""Does a step up the surrogate raise the true return? (Ilyas et al., figs. 5 to 7)"""

import argparse
import copy
import math
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby, product
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from closer_look.cli import Parser, integer, progress_bar
from closer_look.episodes import play
from closer_look.experiments.batches import ENVS, TrainingBatches
from closer_look.experiments.maths import policy_parameters, updated
from closer_look.experiments.study import run_study
from closer_look.figures import Figure, panels
from closer_look.trained import Trained
from common import Batch, Rollout

REACH, RANDOM_NORM = 3, 2  # both axes run from 0 to 3, and the random direction has norm 2, as in the paper
DEFAULT_STEPS, MOST_EPISODES = 24_000, 512  # for each point, unless --episodes says otherwise
LONGEST_WAIT = 1000  # an update's batch starts this many steps into its episodes, at most


def moved(trained: Trained, obs: Tensor, shift: Tensor) -> nn.Module:
    agent = copy.deepcopy(trained.agent)
    theta = policy_parameters(agent, obs)
    vector_to_parameters(parameters_to_vector(theta).detach() + shift, theta)
    return agent


def true_return(agent: nn.Module, rollout: Rollout, episodes: int, cap: int) -> dict[str, float]:
    """The mean undiscounted return of the sampling policy, and its standard error."""
    returns = play(agent, rollout, episodes, cap)[:, 0]
    error = returns.std(ddof=1) / math.sqrt(len(returns))
    return {"return": float(returns.mean()), "return_error": float(error), "episodes": len(returns)}


@torch.no_grad()
def surrogate_gain(trained: Trained, agent: nn.Module, batch: Batch) -> float:
    """How much the script's own surrogate prefers `agent` to the checkpoint, on the batch of an update."""
    batch = trained.script.estimate_advantages(trained.agent, batch, trained.args)
    after, before = (trained.script.surrogate(a(batch.obs), batch, trained.args) for a in (agent, trained.agent))
    return (after - before).item()


def measure(trained: Trained, options: argparse.Namespace) -> list[dict]:
    args = trained.args
    if options.step_samples:
        args = replace(args, num_steps=math.ceil(options.step_samples / args.num_envs))
    bar = progress_bar(options.grid**2 + options.updates, f"step {trained.step:,}", "policy")
    cap = trained.cap()
    with bar, trained.rollout(ENVS, options.workers) as judge, ExitStack() as cleanup:
        batches = TrainingBatches(trained, options.workers, cleanup, args)
        length = play(trained.agent, judge, 1, cap)[:, 1].mean()
        episodes = options.episodes or min(math.ceil(DEFAULT_STEPS / length), MOST_EPISODES)

        # Every update is compared with the origin, so that gets four times the episodes.
        origin = true_return(trained.agent, judge, 4 * max(episodes, ENVS), cap)
        batches.restart(LONGEST_WAIT)
        batch, _ = batches.next()
        start = parameters_to_vector(policy_parameters(trained.agent, batch.obs)).detach()
        step = parameters_to_vector(policy_parameters(updated(trained, batch), batch.obs)).detach() - start
        direction = RANDOM_NORM * nn.functional.normalize(torch.randn_like(step), dim=0)

        rows: list[dict] = []
        for along, across in product(np.linspace(0, REACH, options.grid).tolist(), repeat=2):
            agent = moved(trained, batch.obs, along * step + across * direction)
            row = {
                "measure": "grid",
                "step": along,
                "random": across,
                "surrogate": surrogate_gain(trained, agent, batch),
            }
            rows.append(row | (true_return(agent, judge, episodes, cap) if along or across else origin))
            bar.update()

        for _ in range(options.updates):
            batches.restart(LONGEST_WAIT)
            batch, _ = batches.next()
            agent = updated(trained, batch)
            true = true_return(agent, judge, episodes, cap)
            change = {"change": true["return"] - origin["return"]}
            change["change_error"] = math.hypot(true["return_error"], origin["return_error"])
            rows.append({"measure": "update", "surrogate": surrogate_gain(trained, agent, batch)} | true | change)
            bar.update()
    print(f"After {trained.step:,} steps: {verdict(rows[options.grid**2 :])}".replace("\n", " "))
    return rows


def count_harmful(updates: list[dict], errors: int) -> int:
    """Updates that improved the surrogate, yet lowered the return by more than so many standard errors."""
    return sum(row["surrogate"] > 0 and row["change"] < -errors * row["change_error"] for row in updates)


def verdict(updates: list[dict]) -> str:
    return (
        f"{sum(row['surrogate'] > 0 for row in updates)} of {len(updates)} updates improved the surrogate;\n"
        f"{count_harmful(updates, 1)} of them lowered the return by over 1 s.e.\n"
        f"and {count_harmful(updates, 2)} by over 2 (noise alone averages 16% and 2%)"
    )


def draw_grid(ax: Any, grid: list[dict], column: str, labels: list[str]) -> None:
    side = math.isqrt(len(grid))
    values = np.array([row[column] for row in grid])
    # Blue is better than the origin and red is worse. The scale ignores the few worst corners.
    change = values - values[0]
    reach = np.quantile(abs(change), 0.8) or 1
    ticks = np.linspace(0, REACH, side)
    ax.pcolormesh(ticks, ticks, change.reshape(side, side).T, cmap="RdBu", vmin=-1.5 * reach, vmax=1.5 * reach)
    for row, label, shade in zip(grid, labels, abs(change), strict=True):
        style = {"fontsize": min(32 / side, 9), "color": "white" if shade > reach else "black"}
        ax.text(row["step"], row["random"], label, ha="center", va="center", **style)
    ax.set(xlabel="multiples of a real update", ylabel=f"multiples of a random direction of norm {RANDOM_NORM}")
    ax.yaxis.label.set_fontsize("small")
    ax.grid(False)


def draw(rows: list[dict], name: str) -> Figure:
    steps = [(step, list(group)) for step, group in groupby(rows, itemgetter("global_step"))]
    figure, axes = panels(len(steps), 3, f"{name}: blue is better than the agent itself at (0, 0), and red is worse")
    for (step, at_step), (left, middle, right) in zip(steps, axes, strict=True):
        grid, updates = ([row for row in at_step if row["measure"] == kind] for kind in ("grid", "update"))
        draw_grid(left, grid, "surrogate", [f"{row['surrogate']:+.2g}" for row in grid])
        draw_grid(middle, grid, "return", [f"{row['return']:.4g}\n± {row['return_error']:.3g}" for row in grid])
        left.set_title(f"Surrogate gain after {step:,} steps")
        middle.set_title("True return ± standard error")
        gain, change, error = np.array([[r["surrogate"], r["change"], r["change_error"]] for r in updates]).T
        right.errorbar(gain, change, error, fmt="o", markersize=3, linewidth=0.8)
        right.axhline(0, color="grey", linewidth=0.8)
        right.set(xlabel="surrogate gain of an independent update", ylabel="change in true return")
        right.set_title(verdict(updates), fontsize="small")
    return figure


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("--grid", type=integer(2, 101), default=4, help="points along each axis")
    parser.add_argument("--updates", type=integer(1), default=24, help="independent updates to judge")
    parser.add_argument("--episodes", type=integer(2), help=f"per policy; else enough for {DEFAULT_STEPS} steps")
    parser.add_argument("--step-samples", type=integer(1), help="env steps behind each update; else as in training")
    run_study(parser, "landscape", measure, draw, checkpoints=1)
