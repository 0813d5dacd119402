"""Fresh batches like those that a run trained on."""

from contextlib import ExitStack
from typing import Any

import torch

from closer_look.trained import Trained, new_seed
from common import Batch, require

ENVS = 32  # side by side, wherever the training batch does not dictate a number
SIDE_BY_SIDE = 2**16  # steps, at most, in batches that are gathered together


def estimator(args: Any) -> str:
    return getattr(args, "estimator", "gae")


class TrainingBatches:
    """From the policy as it stood at the checkpoint."""

    def __init__(self, trained: Trained, workers: int, cleanup: ExitStack, args: Any = None) -> None:
        self.trained, self.args = trained, args or trained.args
        # A run with few envs would keep few cores busy, so several of its batches are gathered side by side.
        few = min(ENVS // self.args.num_envs, SIDE_BY_SIDE // (self.args.num_envs * self.args.num_steps))
        self.copies = max(few, 1) if estimator(self.args) == "gae" else 1
        self.num_envs = self.args.num_envs * self.copies
        self.rollout = cleanup.enter_context(trained.rollout(self.num_envs, workers))
        require(
            self.args.num_steps <= self.rollout.max_steps,
            f"a batch can have {self.rollout.max_steps} steps of each env",
        )
        self.ready: list[Batch] = []

    def restart(self, longest: int) -> None:
        """Begin new episodes, so that later batches are independent of earlier ones.

        Training meets envs at any point of an episode, so they are first run for a random time, up to `longest` steps.
        """
        self.ready, seed = [], new_seed()
        self.rollout.map(lambda share: share.reset(seed))
        longest = min(longest, self.trained.time_limit or longest, self.rollout.max_steps)
        self.rollout.collect(self.trained.agent, int(torch.randint(longest, ())) + 1)

    def next(self) -> tuple[Batch, int]:
        """A batch, and the number of env steps that it cost."""
        rollout, agent, before = self.rollout, self.trained.agent, self.rollout.steps
        rollout.episodes.clear()
        if estimator(self.args) != "gae":
            return self.trained.script.collect(agent, rollout, self.args), rollout.steps - before
        if not self.ready:
            batch = rollout.collect(agent, self.args.num_steps)
            self.ready = [batch[rows] for rows in torch.arange(len(batch.obs)).chunk(self.copies)]
        return self.ready.pop(), self.args.num_envs * self.args.num_steps
