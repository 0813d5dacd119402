"""A checkpoint, opened: the agent, the script that made it, and rollouts of it with frozen statistics."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch

from closer_look.checkpoints import last_progress, load_checkpoint
from closer_look.script import Script, load_script
from common import WORKERS, Normalizer, Rollout, action_mapper, blame, make_env, require

CAP = 10_000  # steps in an episode of an env that has no time limit


class Trained:
    """An agent from a checkpoint. `agent` is the script's own `Agent`, and takes normalised observations.

    The agent is built for the spaces of the first env that is opened, so `evaluate` needs no env to spare.
    """

    def __init__(self, run: str | Path, env: str | None, script: str | Path | None, needs: type = Script) -> None:
        self.saved = saved = load_checkpoint(Path(run) if Path(run).is_file() else Path(run, "checkpoint.pt"))
        safe = env or ":" not in saved["args"]["env"] + saved["env_id"]
        require(safe, f"the run's env, {saved['args']['env']!r}, imports a module: if you trust it, name it with --env")
        if env and ":" in env:
            sys.path.append(os.getcwd())  # where the module of "module:Id-v0" usually is
        self.script = load_script(saved["script"], script, needs)
        with blame("the run's settings do not fit the script: name the right one with --script", TypeError):
            self.args = self.script.Args(**saved["args"] | {"env": env or saved["env_id"], "device": "cpu"})
        self.step: int = saved["global_step"]
        self.progress = last_progress(saved)
        self.normalize, self.return_stats = (Normalizer(**stats) for stats in saved["normalizers"])

    def fit_to(self, env: gym.Env) -> None:
        """Build the agent for the spaces of `env`."""
        self.obs_space, self.action_space = env.observation_space, env.action_space
        self.to_env = action_mapper(self.action_space)
        with torch.random.fork_rng(devices=[]):
            self.agent: Any = self.script.Agent(gym.spaces.flatdim(self.obs_space), self.action_space, self.args)
        with blame("the checkpoint does not fit this script's Agent on this env", RuntimeError):
            self.agent.eval().load_state_dict(self.saved["agent"])

    @cached_property
    def time_limit(self) -> int | None:
        """The one that the run trained with. The env's id is known to Gymnasium once an env has been opened."""
        limit = (self.args.env_kwargs or {}).get("max_episode_steps") or self.spec.max_episode_steps
        return None if limit == -1 else limit

    def cap(self, max_steps: int | None = None) -> int:
        """The length at which the tools cut an episode off."""
        return max_steps or self.time_limit or CAP

    def opened(self, env: Any) -> None:
        self.spec = gym.spec(env.unwrapped.spec.id)
        if not hasattr(self, "agent"):
            self.fit_to(env.env)

    def open_env(self, cleanup: ExitStack, **kwargs: Any) -> gym.Env:
        """One env, with observations as it gives them."""
        self.opened(env := make_env(self.args.env, (self.args.env_kwargs or {}) | kwargs, cleanup))
        return env.env

    def probe(self) -> Self:
        """Open and close one env, so that the agent exists."""
        with ExitStack() as cleanup:
            self.open_env(cleanup)
        return self

    @contextmanager
    def rollout(self, num_envs: int, workers: int = WORKERS, time_limit: int | None = None) -> Iterator[Rollout]:
        """Fresh envs, seen through the checkpoint's normalisers, which stay as they are."""
        kwargs = (self.args.env_kwargs or {}) | ({"max_episode_steps": time_limit} if time_limit else {})
        args = replace(self.args, num_envs=num_envs, num_steps=1, env_kwargs=kwargs, seed=new_seed())
        with ExitStack() as cleanup:
            rollout = Rollout(cleanup, args.env, args, range(num_envs), workers)
            rollout.normalize, rollout.return_stats, rollout.frozen = self.normalize, self.return_stats, True
            rollout.largest_rewards += np.inf  # a study takes every reward for real
            self.opened(rollout.envs[0])
            yield rollout

    @torch.no_grad()
    def act(self, obs: Any, sample: bool = False) -> Any:
        """An action for `env.step`, from an observation as the env gave it: the likeliest, or a draw."""
        flat = np.array([gym.spaces.flatten(self.obs_space, obs)], float)
        size = gym.spaces.flatdim(self.obs_space)
        require(flat.shape == (1, size), f"act takes one observation of {size} numbers, not {flat.size}")
        require(np.isfinite(flat).all(), "cannot act on a non-finite observation")
        pi = self.agent(self.normalize(flat))
        return self.to_env((pi.sample() if sample else pi.mode).numpy())[0]


def new_seed() -> int:
    return int(torch.randint(2**32, ()))


def load(run: str | Path, env: str | gym.Env | None = None, script: str | Path | None = None) -> Trained:
    """Open a run directory's latest checkpoint, or a checkpoint file.

    A run may come from anyone, so nothing in it chooses code to import. Name your own copy of a script with `script`,
    and repeat a `module:Id-v0` id with `env`. Or give the env itself, and no other is made.
    """
    if isinstance(env, gym.Env):
        trained = Trained(run, getattr(env.unwrapped.spec, "id", type(env).__name__), script)
        trained.fit_to(env)
        return trained
    return Trained(run, env, script).probe()
