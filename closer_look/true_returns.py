"""Training-sized batches whose every state carries its true discounted return."""

import math
from dataclasses import replace

import torch

from closer_look.trained import Trained
from common import Batch, Rollout, RunError, gae

NEGLIGIBLE = 0.01  # a return counts as whole once the discount has fallen to this
LONGEST = 2_000  # steps that a return is followed for, at most
NO_LIMIT = 1_000  # stands in for the time limit of an env that has none


def horizon(gamma: float) -> int:
    """Steps until rewards stop mattering."""
    return 1 if gamma == 0 else LONGEST if gamma == 1 else min(math.ceil(math.log(NEGLIGIBLE, gamma)), LONGEST)


def time_limit(trained: Trained) -> int:
    return trained.spec.max_episode_steps or NO_LIMIT


def with_true_returns(trained: Trained, rollout: Rollout) -> Batch:
    """Whole episodes, less the states that training never meets, and those whose return was cut off.

    `rollout` must run a horizon past the time limit. Dropping the states near the limit would not do:
    those that remained would be the ones about to fail.
    """
    args = trained.args
    rollout.episodes.clear()
    batch = rollout.collect(trained.agent, 256, whole_episodes=True)
    zeros = torch.zeros_like(batch.rewards)
    returns = gae(batch, zeros, zeros, args.gamma, 1)

    rows, ends = torch.arange(len(returns)), torch.where(batch.last)[0]
    episode = torch.searchsorted(ends, rows)
    start, end = torch.cat([torch.zeros(1, dtype=torch.long), ends + 1])[episode], ends[episode]
    whole = batch.terminated[end] | (end - rows >= horizon(args.gamma))
    keep = whole & (rows - start < time_limit(trained))
    if not keep.any():
        raise RunError(f"no true return can be seen: the env cuts its episodes off within {horizon(args.gamma)} steps")
    return replace(batch, returns=returns, last=batch.last | ~keep.roll(-1))[rows[keep]]


def training_batches(trained: Trained, rollout: Rollout) -> list[Batch]:
    """Fresh episodes, cut into batches of N stretches of T steps. No two calls share an episode."""
    size, parts = trained.args.num_envs * trained.args.num_steps, [with_true_returns(trained, rollout)]
    while sum(len(part.obs) for part in parts) < size:
        parts.append(with_true_returns(trained, rollout))
    columns = zip(*(list(vars(part).values())[1:] for part in parts), strict=True)
    steps = Batch(parts[0].old_agent, *map(torch.cat, columns))

    stretches = torch.arange(len(steps.obs)).unfold(0, trained.args.num_steps, trained.args.num_steps)
    steps.last[stretches[:, -1]] = True
    shuffled = stretches[torch.randperm(len(stretches))].flatten()
    return [steps[rows] for rows in shuffled.unfold(0, size, size)]
