"""Play whole episodes for their returns alone, in memory that does not grow with their length."""

import copy
from functools import partial

import numpy as np
from torch import Tensor, nn
from torch.distributions import Distribution

from closer_look.trained import new_seed
from common import Normalizer, Rollout, require

STRETCH = 50  # steps that are held at a time


class Likeliest(Distribution):
    """All the probability, on the mode of `pi`."""

    def __init__(self, pi: Distribution) -> None:
        super().__init__(pi.batch_shape, pi.event_shape, validate_args=False)
        self.pi = pi

    def sample(self, sample_shape: object = ()) -> Tensor:
        return self.pi.mode


class Greedy(nn.Module):
    """A policy that always takes `agent`'s likeliest action."""

    def __init__(self, agent: nn.Module) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, obs: Tensor) -> Distribution:
        return Likeliest(self.agent(obs))


def one_each(share: Rollout, policy: nn.Module, normalize: Normalizer, seed: int, cap: int) -> list[np.ndarray]:
    """The return and length of one new episode in each env of `share`. The return is NaN if anything was not finite."""
    share.reset(seed)
    unfinished, tallies, rng = copy.copy(share), {}, np.random.default_rng(seed)
    unfinished.envs = dict(share.envs)
    for start in range(0, cap, STRETCH):
        seeds = rng.integers(2**32, size=min(STRETCH, cap - start)).tolist()
        t, obs, *_, ended, tally = unfinished.play(policy, normalize, seeds, at_least=1)
        if not np.isfinite(obs).all():
            return [np.full(2, np.nan)]
        last_rows = np.flatnonzero(np.append(t[1:] == 1, True))
        for i, row in zip(list(unfinished.envs), last_rows, strict=True):
            tallies[i] = tally[row]
            if ended[row]:
                del unfinished.envs[i]
        if not unfinished.envs:
            break
    return list(tallies.values())


def play(policy: nn.Module, rollout: Rollout, episodes: int, cap: int) -> np.ndarray:
    """Rows of (return, length). Every env plays the same number, so that short episodes are not favoured."""
    job = partial(one_each, policy=copy.deepcopy(policy).requires_grad_(False), normalize=rollout.normalize, cap=cap)
    played = np.empty((0, 2))
    while len(played) < episodes:
        played = np.concatenate([played, *rollout.map(partial(job, seed=new_seed()))])
        require(np.isfinite(played).all(), "the env returned a non-finite observation or reward")
    return played
