"""Run a peer, or the bare simulator, without end, and log its steps and seconds as the scripts do."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from closer_look.cli import Parser
from common import make_env


def bare(env_id: str, log: Callable[[int], None]) -> None:
    """One env with random actions, and nothing else."""
    env = make_env(env_id, {}, ExitStack()).env
    actions = [env.action_space.sample() for _ in range(2000)]
    env.reset(seed=0)
    for steps in range(0, sys.maxsize, len(actions)):
        log(steps)
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()


def peer(name: str, env_id: str, work: dict[str, Any], log: Callable[[int], None]) -> None:
    from sb3_contrib import TRPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    class Log(BaseCallback):
        def _on_rollout_start(self) -> None:
            if self.model.num_timesteps:
                log(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return True

    envs: Any = make_vec_env(lambda: make_env(env_id, {}, ExitStack()).env, work.get("num_envs", 1))
    settings: dict[str, Any] = {}
    if work:  # its networks are two tanh layers of 64 already
        envs, batch = VecNormalize(envs), work["num_envs"] * work["num_steps"]
        settings = {"n_steps": work["num_steps"], "batch_size": batch // work["num_minibatches"]}
        epochs = work["update_epochs"]
        settings |= {"n_epochs": epochs} if name == "sb3_ppo" else {"n_critic_updates": epochs, "cg_max_steps": 10}
    algorithm = PPO if name == "sb3_ppo" else TRPO
    algorithm("MlpPolicy", envs, device="cpu", seed=1, **settings).learn(10**9, callback=Log())


def main(options: argparse.Namespace) -> None:
    options.run_dir.mkdir()
    with (options.run_dir / "progress.csv").open("w", buffering=1) as file:
        print("global_step,charts/wall_time", file=file)

        def log(steps: int) -> None:
            file.write(f"{steps},{time.monotonic()}\n")

        if options.program == "bare":
            bare(options.env, log)
        else:
            peer(options.program, options.env, options.work, log)


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("program", choices=["bare", "sb3_ppo", "sb3_trpo"])
    parser.add_argument("--env", required=True)
    parser.add_argument("--work", type=json.loads, default={}, help="the batch and epochs; else the peer's defaults")
    parser.add_argument("--run-dir", type=Path, required=True)
    main(parser.parse_args())  # not `parser.run`, which would change torch's settings from those that the peers ship
