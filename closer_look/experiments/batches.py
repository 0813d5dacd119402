"""Fresh batches like those that a run trained on."""

from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from closer_look.trained import Trained, new_seed
from common import Batch, Rollout, require

ENVS = 16  # side by side, if the training batch has fewer. Each costs up to two episodes at every restart.
SIDE_BY_SIDE = 2**16  # steps, at most, in batches that are gathered together
LONGEST_WAIT = 1000  # steps that an env is run for before its first batch: at most twice this


def estimator(args: Any) -> str:
    return getattr(args, "estimator", "gae")


def begin_episodes(share: Rollout, rows: list[int]) -> None:
    for i in share.envs.keys() & rows:
        share.obs[i], share.tally[i] = share.envs[i].reset()[0], (0.0, 0)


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

    def restart(self) -> None:
        """Begin new episodes, so that later batches are independent of earlier ones.

        Training meets an env at any point of an episode, so each is first run for a random time. They all get the same
        time only if the run's own envs were in step, as HalfCheetah's are, which never fall. That alone would favour
        the start of an episode, so all are then run for as long again as the longest.
        """
        rollout, self.ready, seed = self.rollout, [], new_seed()
        rollout.map(lambda share: share.reset(seed))
        if estimator(self.args) == "single-path":  # its batches are whole episodes
            return
        recent = self.trained.saved["recent"]
        longest = max((length for *_, length in recent), default=self.trained.cap())
        phases = {(ended - 1) // self.args.num_envs % longest for ended, *_ in recent}
        longest = min(longest, LONGEST_WAIT, rollout.max_steps)
        waits = 1 + torch.randint(longest, [self.num_envs if len(phases) > 1 else 1]).expand(self.num_envs)
        for wait, shorter in pairwise([*waits.unique().flip(0).tolist(), 0]):
            rollout.map(partial(begin_episodes, rows=torch.where(waits == wait)[0].tolist()))
            rollout.collect(self.trained.agent, wait - shorter)
        rollout.collect(self.trained.agent, longest)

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
