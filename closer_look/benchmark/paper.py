"""Table 1 of the PPO paper: four of its objectives on its seven tasks, normalised as there."""

import argparse
from contextlib import ExitStack

import numpy as np

from closer_look.benchmark import record, scores
from closer_look.benchmark.entries import Entry
from closer_look.benchmark.report import report
from closer_look.benchmark.returns import spread, write_runs
from closer_look.benchmark.scores import pick
from common import make_env

# Each objective's command, and its score in the paper.
OBJECTIVES = {
    "No clipping or penalty": ("ppo_clip --paper --clip-coef 1e30", -0.39),
    "Clipping, eps 0.2": ("ppo_clip --paper", 0.82),
    "Adaptive KL, d_targ 0.01": ("ppo_penalty --paper", 0.74),
    "Fixed KL, beta 3": ("ppo_penalty --paper --beta 3 --no-adapt-beta", 0.72),
}
# The published returns of ppo2 in OpenAI's Baselines (benchmarks_mujoco1M.htm), on an earlier version of each task.
BASELINES = {
    "HalfCheetah-v4": 1669,
    "Hopper-v4": 2316,
    "InvertedDoublePendulum-v4": 7103,
    "InvertedPendulum-v4": 809,
    "Reacher-v4": -6.7,
    "Swimmer-v4": 111,
    "Walker2d-v4": 3425,
}


def random_return(name: str, episodes: int = 100) -> float:
    """The mean return of uniformly random actions."""
    with ExitStack() as cleanup:
        env, total = make_env(name, {}, cleanup), 0.0
        env.action_space.seed(0)
        for seed in range(episodes):
            env.reset(seed=seed)
            ended = False
            while not ended:
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                total, ended = total + reward, terminated or truncated
    return float(total / episodes)


def main(options: argparse.Namespace) -> None:
    rows = record.results([Entry(command, label) for label, (command, _) in OBJECTIVES.items()], options)
    write_runs(options.out, rows, "PPO's objectives with the paper's settings")

    def returns(**wanted: str) -> list[float]:
        return [row["training_return"] for row in pick(rows, **wanted)]

    # Section 6.1: on each task, the random policy scores 0 and the best run 1.
    envs = [env for env in dict.fromkeys(options.envs) if returns(env=env)]
    zero, one = {env: random_return(env) for env in envs}, {env: max(returns(env=env)) for env in envs}
    normalised = [["Objective", "Score", "The paper's", "Runs"]]
    raw = [["Return", *envs], ["Random actions", *(spread([zero[env]]) for env in envs)]]
    for label, (_, published) in OBJECTIVES.items():
        by_env = [(np.array(returns(script=label, env=env)) - zero[env]) / (one[env] - zero[env]) for env in envs]
        normalised.append([label, scores.with_error(by_env), f"{published:.2f}", str(len(returns(script=label)))])
        raw.append([label, *(spread(returns(script=label, env=env)) for env in envs)])
    raw.append(["Baselines' clipped PPO, published", *(str(BASELINES[env]) for env in envs)])
    caption = (
        f"The last 100 training episodes after {options.total_timesteps:,} steps. A score is their mean over the "
        "tasks, +- its standard error, where random actions have 0 and each task's best run 1. A return is the mean "
        "over seeds, with the lowest and highest. The paper's best run is among more settings, which lowers its "
        "scores, and its envs charge for actions out of bounds, which we clip."
    )
    report(options.out / "paper.md", caption + record.divergence_note(rows), normalised, raw)
