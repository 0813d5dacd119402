"""Does a step up the surrogate raise the true return? (Ilyas et al., figs. 5 to 7)"""

import argparse
import copy
import math
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby, product
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from closer_look.cli import Parser, integer, positive, progress_bar
from closer_look.episodes import play
from closer_look.experiments.batches import ENVS, TrainingBatches, estimator
from closer_look.experiments.maths import policy_parameters, standard_error, t_95, updated
from closer_look.experiments.study import run_study
from closer_look.figures import Figure, panels
from closer_look.tables import number
from closer_look.trained import Trained, new_seed
from common import Batch, Rollout, kl

REACH = 3  # both axes run from 0 to 3, as in the paper
GRID_STEPS, UPDATE_STEPS = 30_000, 100_000  # in the episodes of one policy, unless flags say otherwise
MOST_EPISODES, MOST_ENVS = 1024, 128


def moved(trained: Trained, obs: Tensor, shift: Tensor) -> nn.Module:
    agent = copy.deepcopy(trained.agent)
    theta = policy_parameters(agent, obs)
    vector_to_parameters(parameters_to_vector(theta).detach() + shift, theta)
    return agent


def random_direction(trained: Trained, obs: Tensor, step: Tensor, norm: float | None) -> Tensor:
    """Of length `norm`. Without one, it changes the policy as much as `step` does, so that neither drowns the other."""
    direction = nn.functional.normalize(torch.randn_like(step), dim=0)
    if norm:
        return norm * direction
    origin = trained.agent(obs)

    def kl_after(shift: Tensor) -> float:
        return kl(origin, moved(trained, obs, shift)(obs)).mean().item()

    wanted = kl_after(step)
    direction *= step.norm()
    for _ in range(3):  # the KL is nearly quadratic in the length
        found = kl_after(direction)
        direction *= math.sqrt(wanted / found) if min(wanted, found) > 0 else 1
    return direction


class Judge:
    """Plays a policy's episodes. With one seed, any two policies meet the same first states and the same noise."""

    def __init__(self, trained: Trained, episodes: int, workers: int, cleanup: ExitStack) -> None:
        self.episodes, self.cap = episodes, trained.cap()
        num_envs = math.ceil(episodes / math.ceil(episodes / MOST_ENVS))
        self.rollout: Rollout = cleanup.enter_context(trained.rollout(num_envs, workers))

    @torch.random.fork_rng(devices=[])
    def returns(self, agent: nn.Module, seed: int) -> np.ndarray:
        """Undiscounted, and with sampled actions."""
        torch.manual_seed(seed)
        return play(agent, self.rollout, self.episodes, self.cap)[:, 0]


def summary(name: str, values: np.ndarray) -> dict[str, float]:
    return {name: float(values.mean()), f"{name}_error": standard_error(values), "episodes": len(values)}


@torch.no_grad()
def surrogate_gain(trained: Trained, agent: nn.Module, batch: Batch) -> float:
    """How much the script's own surrogate prefers `agent` to the checkpoint, on the batch of an update."""
    batch = trained.script.estimate_advantages(trained.agent, batch, trained.args)
    after, before = (trained.script.surrogate(a(batch.obs), batch, trained.args) for a in (agent, trained.agent))
    return (after - before).item()


def survey(trained: Trained, batch: Batch, judge: Judge, options: argparse.Namespace, bar: Any) -> list[dict]:
    """The grid over one real update and a random direction. All its points are played with one seed."""
    start = parameters_to_vector(policy_parameters(trained.agent, batch.obs)).detach()
    step = parameters_to_vector(policy_parameters(updated(trained, batch), batch.obs)).detach() - start
    direction, seed, rows = random_direction(trained, batch.obs, step, options.random_norm), new_seed(), []
    for along, across in product(np.linspace(0, REACH, options.grid).tolist(), repeat=2):
        agent = moved(trained, batch.obs, along * step + across * direction)
        row = {"measure": "grid", "step": along, "random": across, "random_norm": direction.norm().item()}
        row["surrogate"] = surrogate_gain(trained, agent, batch)
        rows.append(row | summary("return", judge.returns(agent, seed)))
        bar.update()
    return rows


def judge_update(trained: Trained, batch: Batch, judge: Judge) -> dict:
    """One real update, against an estimate of the origin that is its own and has its seed."""
    agent, seed = updated(trained, batch), new_seed()
    before, after = judge.returns(trained.agent, seed), judge.returns(agent, seed)
    row = {"measure": "update", "surrogate": surrogate_gain(trained, agent, batch)}
    return row | summary("origin", before) | summary("return", after) | summary("change", after - before)


def resized(args: Any, samples: int) -> Any:
    """Settings for a batch of so many env steps. Those of vine are its trunks', which branch as often as before."""
    steps = math.ceil(samples / args.num_envs)
    if estimator(args) != "vine":
        return replace(args, num_steps=steps)
    states = math.ceil(args.vine_states * steps / args.num_steps)
    return replace(args, num_steps=max(steps, states + 1), vine_states=states)


def measure(trained: Trained, options: argparse.Namespace) -> Generator[list[dict]]:
    args = resized(trained.args, options.step_samples) if options.step_samples else trained.args
    if trained.progress > 0.99:
        print("At the end of a run an annealed update is close to 0, so its effect will not show: see --at.")
    with trained.rollout(ENVS, options.workers) as pilot:
        length = play(trained.agent, pilot, 1, trained.cap())[:, 1].mean()
    per_point, per_update = (int(np.clip(steps / length, 2, MOST_EPISODES)) for steps in (GRID_STEPS, UPDATE_STEPS))
    per_point, per_update = options.episodes or per_point, options.update_episodes or options.episodes or per_update

    bar = progress_bar(options.grid**2 + options.updates, f"step {trained.step:,}", "policy")
    with bar, ExitStack() as cleanup:
        batches = TrainingBatches(trained, options.workers, cleanup, args)

        def fresh() -> Batch:
            batches.restart()
            return batches.next()[0]

        grid = survey(trained, fresh(), Judge(trained, per_point, options.workers, cleanup), options, bar)
        judge, updates = Judge(trained, per_update, options.workers, cleanup), []
        for _ in range(options.updates):
            updates.append(judge_update(trained, fresh(), judge))
            bar.update()
            yield grid + updates if len(updates) == 1 else updates[-1:]  # the figure needs both kinds of row
    print(f"After {trained.step:,} steps: {verdict(updates)}".replace("\n", " "))


def interval(update: dict) -> float:
    """The half-width of the 95% interval of an update's change in return."""
    return t_95(update["episodes"]) * update["change_error"]


def count_clear(updates: list[dict], sign: int) -> int:
    """Updates that improved the surrogate, and changed the return with this sign all through their interval."""
    return sum(row["surrogate"] > 0 and sign * row["change"] > interval(row) for row in updates)


def verdict(updates: list[dict]) -> str:
    origins, changes = (np.array([row[key] for row in updates]) for key in ("origin", "change"))
    margin = t_95(len(updates)) * standard_error(changes) if len(updates) > 1 else interval(updates[0])
    return (
        f"{sum(row['surrogate'] > 0 for row in updates)} of {len(updates)} updates improved the surrogate.\n"
        f"Of those, {count_clear(updates, -1)} clearly lowered the return,\n"
        f"and {count_clear(updates, 1)} clearly raised it.\n"
        f"Mean change: {number(changes.mean(), 0)} +- {number(margin, 0)}, from {number(origins.mean(), 0)}."
    )


def draw_grid(ax: Any, grid: list[dict], column: str, title: str) -> None:
    side = math.isqrt(len(grid))
    ticks, values = np.linspace(0, REACH, side), np.reshape([row[column] for row in grid], (side, side)).T
    ax.figure.colorbar(ax.pcolormesh(ticks, ticks, values), ax=ax, label=column)
    ax.plot([0, 1], [0, 0], "o-", color="red", markevery=[1])
    ax.set(xlabel="multiples of a real update (red)", title=title)
    ax.set_ylabel(f"multiples of a random step\nof norm {grid[0]['random_norm']:.2g}")
    ax.grid(False)


def draw(rows: list[dict], name: str) -> Figure:
    steps = [(step, list(group)) for step, group in groupby(rows, itemgetter("global_step"))]
    judged = [row for row in rows if row["measure"] == "update"]
    harmful = f"{count_clear(judged, -1)} of {len(judged)} updates raised the surrogate and clearly lowered the return"
    maps = "The maps, around one other update, would look alike if the surrogate followed the true return."
    figure, axes = panels(len(steps), 3, f"{name}: {harmful} (right).\n{maps}")
    figure.set_size_inches(figure.get_size_inches() * [1.15, 1.1])  # room for the colour bars and the verdict
    figure.set_layout_engine("constrained", wspace=0.06)
    for (step, at_step), (left, middle, right) in zip(steps, axes, strict=True):
        grid, updates = ([row for row in at_step if row["measure"] == kind] for kind in ("grid", "update"))
        draw_grid(left, grid, "surrogate", f"Surrogate gain after {step:,} steps")
        noise = number(np.median([t_95(row["episodes"]) * row["return_error"] for row in grid]), 0)
        draw_grid(middle, grid, "return", f"True return, each to about +- {noise}")
        gain, change, margin = np.array([[r["surrogate"], r["change"], interval(r)] for r in updates]).T
        right.errorbar(gain, change, margin, fmt="o", markersize=3, linewidth=0.8)
        right.axhline(0, color="grey", linewidth=0.8)
        right.set(xlabel="surrogate gain of an independent update", ylabel="change in true return, 95% interval")
        right.locator_params(axis="x", nbins=4)  # the gains are close together, so their labels are long
        right.set_title(verdict(updates), fontsize="small")
    return figure


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("--grid", type=integer(2, 101), default=7, help="points along each axis")
    parser.add_argument("--random-norm", type=positive, help="the paper's is 2; else the one with the update's KL")
    parser.add_argument("--episodes", type=integer(2), help=f"per policy; else enough for {GRID_STEPS} steps")
    parser.add_argument("--updates", type=integer(1), default=8, help="independent updates to judge")
    about = f"before and after each of those; else --episodes, or enough for {UPDATE_STEPS} steps"
    parser.add_argument("--update-episodes", type=integer(2), help=about)
    parser.add_argument("--step-samples", type=integer(1), help="env steps behind each update; else as in training")
    run_study(parser, "landscape", measure, draw, checkpoints=1)
