"""Run one program in timed turns, pausing between them so that other programs can have theirs.

    python -m closer_look.benchmark.timed PROGRAM ENV WORK

WORK is JSON with num_envs, num_steps, num_minibatches and update_epochs, or {} for the program's defaults.
After its first iteration, the program prints 0 and waits. For each line of its input, it then runs whole
iterations for a second or more, and prints their steps a second. When the input ends, it prints its peak memory in MB.
"""

import importlib
import json
import resource
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from io import StringIO
from typing import Any
from unittest import mock

import common

# On the same work, the scripts take the peers' values of every other setting that changes what a step costs.
LIKE_PEERS: dict[str, Any] = {"actor_size": 64, "critic_size": 64, "norm_critic": False, "init_log_std": 0}
LIKE_PEERS |= {"recompute_adv": False, "max_kl": 0.01, "cg_damping": 0.1, "scale_kl": False}
TURN_SECONDS = 1


class TimeIsUp(Exception):
    pass


class Stopwatch:
    def __init__(self) -> None:
        self.output = sys.stdout
        self.start: tuple[int, float] | None = None  # the steps and the time at the start of this turn

    def lap(self, steps: int) -> None:
        """Call this between iterations."""
        rate = 0.0
        if self.start:
            if (seconds := time.perf_counter() - self.start[1]) < TURN_SECONDS:
                return
            rate = (steps - self.start[0]) / seconds
        print(rate, file=self.output, flush=True)
        if not sys.stdin.readline():
            raise TimeIsUp
        self.start = steps, time.perf_counter()


def bare(_: str, env_id: str, watch: Stopwatch, work: dict[str, Any]) -> None:
    """One env with random actions, and nothing else."""
    env = common.make_env(env_id)
    actions = [env.action_space.sample() for _ in range(200)]
    env.reset(seed=0)
    for steps in range(0, sys.maxsize, len(actions)):
        watch.lap(steps)
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()


def ours(script: str, env: str, watch: Stopwatch, work: dict[str, Any]) -> None:
    module, log = importlib.import_module(script), common.Run.log

    def log_and_lap(run: common.Run, stats: dict) -> None:
        log(run, stats)
        before = time.monotonic()
        watch.lap(run.rollout.steps)
        run.saved_at += time.monotonic() - before  # or the wait for each turn would make a checkpoint due

    if work:
        work = work | {name: value for name, value in LIKE_PEERS.items() if hasattr(module.Args, name)}
    with tempfile.TemporaryDirectory() as run_dir, mock.patch.object(common.Run, "log", log_and_lap):
        module.train(module.Args(env=env, run_dir=run_dir, total_timesteps=10**9, **work))


def peer(name: str, env: str, watch: Stopwatch, work: dict[str, Any]) -> None:
    from sb3_contrib import TRPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    class Lap(BaseCallback):
        def _on_rollout_start(self) -> None:
            if self.model.num_timesteps:
                watch.lap(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return True

    envs: Any = make_vec_env(lambda: common.make_env(env), work.get("num_envs", 1))
    settings: dict[str, Any] = {}
    if work:  # its networks are two tanh layers of 64 already
        envs, batch = VecNormalize(envs), work["num_envs"] * work["num_steps"]
        settings = {"n_steps": work["num_steps"], "batch_size": batch // work["num_minibatches"]}
        epochs = work["update_epochs"]
        settings |= {"n_epochs": epochs} if name == "sb3_ppo" else {"n_critic_updates": epochs, "cg_max_steps": 10}
    algorithm = PPO if name == "sb3_ppo" else TRPO
    algorithm("MlpPolicy", envs, device="cpu", seed=1, **settings).learn(10**9, callback=Lap())


def main(program: str, env: str, work: dict[str, Any]) -> None:
    run = {"bare": bare, "sb3_ppo": peer, "sb3_trpo": peer}.get(program, ours)
    watch = Stopwatch()
    with suppress(TimeIsUp), redirect_stdout(StringIO()):
        run(program, env, watch, work)
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(peak / (2**20 if sys.platform == "darwin" else 2**10))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
