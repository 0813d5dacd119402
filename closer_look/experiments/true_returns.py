"""Training-sized batches whose every state carries its true discounted return."""

import math
from contextlib import ExitStack
from dataclasses import replace

import torch

from closer_look.trained import Trained
from common import Batch, RunError, gae

ENVS = 32  # side by side
NEGLIGIBLE = 0.01  # a return counts as whole once the discount has fallen to this
LONGEST = 2_000  # steps that a return is followed for, at most
NO_LIMIT = 1_000  # stands in for the time limit of an env that has none


def horizon(gamma: float) -> int:
    """Steps until rewards stop mattering."""
    return 1 if gamma == 0 else LONGEST if gamma == 1 else min(math.ceil(math.log(NEGLIGIBLE, gamma)), LONGEST)


class Episodes:
    """Whole episodes of a checkpoint's policy, run for a horizon past the env's time limit.

    A state near the limit then has a whole return. Keeping just the states whose episodes end in time
    would not do: those are the ones about to fail.
    """

    def __init__(self, trained: Trained, workers: int, cleanup: ExitStack) -> None:
        self.trained, self.horizon = trained, horizon(trained.args.gamma)
        self.time_limit = trained.time_limit or NO_LIMIT
        self.rollout = cleanup.enter_context(trained.rollout(ENVS, workers, self.time_limit + self.horizon))
        self.have_returns: bool | None = None  # False if the env itself cuts episodes off within a horizon

    def collect(self) -> Batch:
        """The states that training could meet, with their true `returns` if `have_returns`."""
        self.rollout.episodes.clear()
        batch = self.rollout.collect(self.trained.agent, 256, whole_episodes=True)
        zeros = torch.zeros_like(batch.rewards)
        returns = gae(batch, zeros, zeros, self.trained.args.gamma, 1)

        rows, ends = torch.arange(len(returns)), torch.where(batch.last)[0]
        starts = torch.cat([ends.new_zeros(1), ends + 1])
        time = rows - starts[torch.searchsorted(ends, rows)]
        # If the env truncates episodes itself, only the states a horizon before the earliest cut are safe.
        cuts = time[batch.last & ~batch.terminated] + 1
        safe = min([self.time_limit, *(cuts - self.horizon).tolist()])
        if self.have_returns is None:
            self.have_returns = safe > 0
        if self.have_returns and safe <= 0:
            raise RunError(f"true returns need {self.horizon} steps, but the env cuts some episodes off sooner")
        keep = time < (safe if self.have_returns else self.time_limit)
        return replace(batch, returns=returns, last=batch.last | ~keep.roll(-1))[rows[keep]]

    def batches(self) -> list[Batch]:
        """Fresh episodes, cut into batches of N stretches of T steps. No two calls share an episode."""
        args, parts = self.trained.args, [self.collect()]
        size = args.num_envs * args.num_steps
        while sum(len(part.obs) for part in parts) < size:
            parts.append(self.collect())
        names = [name for name, x in vars(parts[0]).items() if isinstance(x, torch.Tensor)]
        steps = replace(parts[0], **{name: torch.cat([getattr(part, name) for part in parts]) for name in names})

        stretches = torch.arange(len(steps.obs)).unfold(0, args.num_steps, args.num_steps)
        steps.last[stretches[:, -1]] = True
        shuffled = stretches[torch.randperm(len(stretches))].flatten()
        return [steps[rows] for rows in shuffled.unfold(0, size, size)]
