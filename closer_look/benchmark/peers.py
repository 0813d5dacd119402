"""Train Stable-Baselines3's PPO or sb3-contrib's TRPO into a run directory that our own tools can score and plot."""

import argparse
import json
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from closer_look.checkpoints import FORMAT
from closer_look.cli import Parser, integer
from common import action_mapper, make_env


@dataclass
class Args:
    """What `evaluate` reads of a run."""

    env: str = ""
    seed: int = 1
    total_timesteps: int = 1
    env_kwargs: None = None
    device: str = "cpu"
    num_envs: int = 16  # not the peer's: with as many as our scripts have, it is scored from the same first states
    num_steps: int = 1


class Agent(nn.Module):
    """The peer's policy, in the units of ours, for which a bounded action's range is [-1, 1]."""

    def __init__(self, obs_size: int, space: Space, args: Args) -> None:
        super().__init__()
        self.space, self.policy = space, ActorCriticPolicy(Box(-np.inf, np.inf, (obs_size,)), space, lambda _: 0)

    def forward(self, obs: Tensor) -> Distribution:
        pi: Any = self.policy.get_distribution(obs).distribution
        if not isinstance(self.space, Box):
            return pi
        middle, top = torch.tensor(np.array(action_mapper(self.space)(np.outer([0, 1], np.ones(self.space.shape)))))
        return Independent(Normal((pi.mean - middle) / (top - middle), pi.stddev / (top - middle)), 1)


class Log(BaseCallback):
    """A row of progress.csv after each update."""

    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self.file, self.started = file, time.monotonic()
        file.write("global_step,charts/episodic_return,charts/wall_time\n")

    def _on_rollout_start(self) -> None:
        if steps := self.model.num_timesteps:
            returns = [episode["r"] for episode in self.model.ep_info_buffer or []]  # the last 100
            self.file.write(f"{steps},{np.mean(returns or np.nan)},{time.monotonic() - self.started}\n")

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return True


def tuned(peer: str, env: str) -> dict[str, Any]:
    """PPO's defaults with normalisation, and RL Baselines3 Zoo's settings of TRPO for MuJoCo."""
    if peer == "sb3_ppo":
        return {"normalize": True}
    zoo = {"normalize": True, "n_envs": 2, "n_steps": 1024, "gamma": 0.99, "gae_lambda": 0.95, "cg_max_steps": 25}
    zoo |= {"cg_damping": 0.1, "n_critic_updates": 20, "batch_size": 128, "learning_rate": 1e-3}
    return zoo | {"HalfCheetah": {"target_kl": 0.04}, "Swimmer": {"gamma": 0.9999}}.get(env.split("-")[0], {})


def flat_env(name: str) -> Any:
    """Without our wrapper where it does nothing, so that a peer is not timed with it."""
    env = make_env(name, {}, ExitStack())
    return env.env if env.env.observation_space == env.observation_space else env


def train(options: argparse.Namespace) -> Any:
    """Returns the trained model. A peer cannot resume, so an unfinished run starts again."""
    args, run = Args(options.env, options.seed, options.total_timesteps), options.run_dir
    settings = tuned(options.peer, args.env) if options.settings is None else dict(options.settings)
    if options.workers:
        torch.set_num_threads(options.workers)
    about = {"script": options.peer, "env_id": args.env}
    config = json.dumps(asdict(args) | about | {"exp_name": options.peer} | settings, indent=2)

    envs: Any = make_vec_env(lambda: flat_env(args.env), settings.pop("n_envs", 1))
    if normalize := settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99))
    model = (PPO if options.peer == "sb3_ppo" else TRPO)("MlpPolicy", envs, device="cpu", seed=args.seed, **settings)
    run.mkdir(parents=True, exist_ok=True)
    (run / "config.json").write_text(config)
    with (run / "progress.csv").open("w", buffering=1) as file:
        model.learn(args.total_timesteps, callback=Log(file))

    # VecNormalize clips to ±10, as we do.
    obs = {"mean": envs.obs_rms.mean.tolist(), "var": (envs.obs_rms.var + envs.epsilon).tolist()} if normalize else {}
    saved = about | {"format": FORMAT, "args": asdict(args), "global_step": model.num_timesteps, "optimizer": {}}
    saved |= {"agent": model.policy.state_dict(prefix="policy."), "normalizers": [obs | {"count": int(normalize)}, {}]}
    torch.save(saved, run / "checkpoint.pt")
    return model


parser = Parser(__doc__)
parser.add_argument("peer", choices=["sb3_ppo", "sb3_trpo"])
parser.add_argument("--env", required=True)
parser.add_argument("--seed", type=integer(0), default=1)
parser.add_argument("--total-timesteps", type=integer(1), default=10**9)
parser.add_argument("--settings", type=json.loads, help="its keywords, n_envs and normalize; else the tuned ones")
parser.add_argument("--workers", type=integer(1), help="torch's threads; else torch's own choice")
parser.add_argument("--run-dir", type=Path, required=True)

if __name__ == "__main__":
    train(parser.parse_args())  # not `parser.run`, which would change torch's settings from those that the peers ship
