"""A checkpoint, opened: the agent, the script that made it, and rollouts of it with frozen statistics."""

import importlib
import runpy
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from common import (
    WORKERS,
    Normalizer,
    Rollout,
    RunError,
    action_mapper,
    annealed,
    load_checkpoint,
    load_weights,
    make_env,
    registered,
)

SCRIPTS = ["ppo_clip", "ppo_penalty", "trpo"]


@dataclass
class Trained:
    """An agent from a checkpoint. `agent` is the script's own `Agent`, and takes normalised observations."""

    script: Any
    args: Any
    saved: dict[str, Any]

    def __post_init__(self) -> None:
        with make_env(self.args.env) as env:
            self.spec = registered(env)
            self.obs_space, self.action_space = env.observation_space, env.action_space
        self.step: int = self.saved["global_step"]
        # A finished run has annealed its steps to 0, so it counts as being at its last update.
        total, size = self.args.total_timesteps, self.args.num_envs * self.args.num_steps
        self.progress = min(self.step, (total - 1) // size * size) / total
        # The critic has learned the values of the discount that the run had reached.
        if self.saved["args"].get("anneal_gamma") and self.saved["args"].get("estimator") != "vine":
            self.args = replace(self.args, gamma=annealed(self.args.gamma, self.progress), anneal_gamma=False)
        self.normalize, self.return_stats = (Normalizer(**stats) for stats in self.saved["normalizers"])
        self.to_env = action_mapper(self.action_space)
        with torch.random.fork_rng(devices=[]):
            self.agent = self.script.Agent(gym.spaces.flatdim(self.obs_space), self.action_space, self.args)
        load_weights(self.agent, self.saved)

    @torch.no_grad()
    def act(self, obs: Any, sample: bool = False) -> Any:
        """An action for `env.step`, from an observation as the env gave it: the likeliest, or a draw."""
        pi = self.agent(self.normalize(np.array([gym.spaces.flatten(self.obs_space, obs)], float)))
        return self.to_env((pi.sample() if sample else pi.mode).numpy())[0]

    def rollout(self, num_envs: int, workers: int = WORKERS, time_limit: int = 0, num_steps: int = 1) -> Rollout:
        """Fresh envs, seen through the checkpoint's normalisers, which stay as they are."""
        spec = replace(self.spec, max_episode_steps=time_limit or self.spec.max_episode_steps)
        frozen = replace(self.args, norm_obs=False, norm_reward=False)
        rollout = Rollout(replace(frozen, env=spec, num_envs=num_envs, num_steps=num_steps, workers=workers))
        rollout.normalize, rollout.return_stats = self.normalize, self.return_stats
        rollout.reset()
        return rollout


def load(run: str | Path, env: str | None = None, script: str | Path | None = None) -> Trained:
    """Open a run directory's latest checkpoint, or a checkpoint file.

    A run may come from anyone, so nothing in it chooses code to import. Name your own copy of a script
    with `script`, and repeat a `module:Id-v0` id with `env`.
    """
    saved = load_checkpoint(Path(run) if Path(run).is_file() else Path(run, "checkpoint.pt"))
    if env is None and ":" in saved["args"]["env"] + saved["env_id"]:
        raise RunError(
            f"the run's env, {saved['args']['env']!r}, imports a module: if you trust it, name it with --env"
        )
    module: Any
    if script is not None:
        module = load_script(Path(script))
    elif saved["script"] in SCRIPTS:
        module = importlib.import_module(saved["script"])
    else:
        raise RunError(f"the run was trained by {saved['script']!r}: if you trust that file, name it with --script")
    try:
        args = module.Args(**saved["args"] | {"env": env or saved["env_id"], "device": "cpu"})
    except TypeError as error:
        raise RunError(
            f"the run's settings do not fit the script: name the right one with --script ({error})"
        ) from None
    return Trained(module, args, saved)


def load_script(path: Path) -> SimpleNamespace:
    try:
        module = SimpleNamespace(**runpy.run_path(str(path)))
    except Exception as error:
        raise RunError(f"cannot load --script {path}: {error!r}") from error
    if not (hasattr(module, "Args") and hasattr(module, "Agent")):
        raise RunError(f"--script {path} does not define Args and Agent")
    return module
