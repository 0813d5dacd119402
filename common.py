"""What the three scripts share: GAE, the rollout, and the record of a run.

For the algorithms, read the first section and `Rollout.collect`. The rest steps envs and keeps files.
"""

import argparse
import copy
import json
import math
import multiprocessing
import os
import pickle
import random
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import namedtuple
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime, timedelta
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, get_args

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, kl_divergence, register_kl

# ---------------------------------------- GAE and the batch ----------------------------------------


def gae(batch: "Batch", values: Tensor, next_values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Â_t = Σ_l (γλ)^l δ_{t+l}  (GAE eq. 16, PPO eq. 11), given V(s_t) and V(s_{t+1}). All [B]."""
    # δ_t = r_t + γ·V(s_{t+1}) − V(s_t)  (PPO eq. 12). Only a terminal state is worth 0: after a time
    # limit the agent would have gone on earning, so V(s_{t+1}) stays.
    deltas = batch.rewards + gamma * next_values * ~batch.terminated - values

    # Summed from the back, Â_t = δ_t + γλ·Â_{t+1}. The post sums to ∞, but the sum must stop where
    # the data does: at the end of each episode, and at step T.
    advantages = deltas.tolist()
    for t in reversed(torch.where(~batch.last)[0].tolist()):
        advantages[t] += gamma * gae_lambda * advantages[t + 1]
    return torch.from_numpy(np.array(advantages)).to(deltas)


def annealed(gamma: float, progress: float) -> float:
    """The discount once `progress` of the run is done. The horizon 1 / (1 − γ) grows fourfold: 0.99 → 0.9975."""
    return gamma + 0.75 * progress * (1 - gamma)


class Gaussian(Distribution):
    """N(μ, diag σ²), for μ [B, A] and log σ [A] or [B, A]. What we need of Independent(Normal), at half the cost."""

    def __init__(self, mu: Tensor, log_std: Tensor) -> None:
        super().__init__(mu.shape[:-1], mu.shape[-1:], validate_args=False)
        self.mu, self.log_std = mu, log_std.clone()  # a copy, or a later update would change this distribution

    arg_constraints = property(lambda self: {})
    mean = mode = property(lambda self: self.mu)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        noise = self.mu.new_empty((*sample_shape, *self.mu.shape)).normal_()
        return self.mu.addcmul(self.log_std.exp(), noise).detach()  # μ + σ·noise

    def log_prob(self, value: Tensor) -> Tensor:
        z = (value - self.mu) * (-self.log_std).exp()
        return -0.5 * (z * z).sum(-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).expand(self.batch_shape)


@register_kl(Gaussian, Gaussian)
def gaussian_kl(old: Gaussian, new: Gaussian) -> Tensor:
    """½·Σ [((μ_old − μ_new) / σ_new)² + e^u − 1 − u], where e^u = σ_old² / σ_new²."""
    z, u = (old.mu - new.mu) * (-new.log_std).exp(), 2 * (old.log_std - new.log_std)
    return 0.5 * ((z * z).sum(-1) + (u.expm1() - u).sum(-1))


def kl(old: Distribution, new: Distribution) -> Tensor:
    """KL(old ‖ new) = E_old[log old − log new] at each state, in closed form. [B]"""
    if isinstance(old, Categorical) and isinstance(new, Categorical):
        # torch's own formula returns inf as soon as one probability underflows to 0.
        return (old.probs * (old.logits - new.logits)).sum(-1)
    return kl_divergence(old, new)


@dataclass
class Batch:
    """B steps: all of the first env's in order, then all of the second's, and so on."""

    old_agent: Any  # a frozen copy of the agent that took the steps: θ_i
    obs: Tensor  # s_t, as the policy saw it                      [B, obs_size]
    actions: Tensor  # a_t, as the policy sampled it              [B, action_size], or [B] if discrete
    log_probs: Tensor  # log π_θi(a_t|s_t)                        [B], like those below
    rewards: Tensor  # r_t
    next_obs: Tensor  # s_{t+1}, from before any reset            [B, obs_size]
    terminated: Tensor  # s_{t+1} is a terminal state
    last: Tensor  # the next row does not follow from this one
    advantages: Tensor  # Â_t, and the critic's target for s_t:
    returns: Tensor  # both are 0 until a script estimates them

    def __getitem__(self, rows: Tensor) -> "Batch":
        return Batch(*(x.index_select(0, rows) if isinstance(x, Tensor) else x for x in vars(self).values()))

    def values(self, critic: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """V(s_t) and V(s_{t+1}). The second is mostly the first, moved up a row."""
        values = critic(self.obs)
        return values, values.roll(-1).masked_scatter(self.last, critic(self.next_obs[self.last]))

    def minibatches(self, count: int) -> Iterator["Batch"]:
        """One epoch: every row once, in random order, in `count` parts of nearly equal size."""
        return (self[rows] for rows in torch.randperm(len(self.obs)).to(self.obs.device).tensor_split(count))


def measure(pi: Distribution, values: Tensor | None, batch: Batch) -> dict[str, float]:
    """What an update did to the policy, and to the critic if there is one, under CleanRL's tags."""
    log_ratio = pi.log_prob(batch.actions) - batch.log_probs
    stats = {
        "kl": kl(batch.old_agent(batch.obs), pi).mean(),
        "approx_kl": (log_ratio.expm1() - log_ratio).mean(),
        "entropy": pi.entropy().mean(),
    }
    if values is not None:
        errors = batch.returns - values
        stats["value_loss"] = errors.square().mean()
        stats["explained_variance"] = 1 - errors.var(correction=0) / (batch.returns.var(correction=0) + 1e-8)
    return {f"losses/{name}": value.item() for name, value in stats.items()}


# ------------------------------------------- The rollout -------------------------------------------

MAX_ROLLOUT = 2**28  # steps × numbers in an observation, taken as 64 at least: about 8 GB at its peak
MAX_EPISODE = 50_000  # steps to wait for the end of a whole episode, in an env with no time limit
RANK, RANKS = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))  # torchrun sets these
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
WORKERS = max(CORES // int(os.getenv("LOCAL_WORLD_SIZE", "1")), 1)  # the ranks on a machine share its cores


class RunError(Exception):
    """A fault that its message explains, so the command line shows no traceback for it."""


def make_env(env: str | EnvSpec, **kwargs: Any) -> gym.Env:
    """`gym.make`, for envs whose spaces the scripts can learn on."""
    if isinstance(env, str) and ":" in env:
        sys.path.append(os.getcwd())  # where the module of "module:Id-v0" usually is
    try:
        with suppress(ImportError):
            import mujoco

            # Left alone, MuJoCo writes a log file to the working directory, and grumbles about HalfCheetah.
            mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print(text, file=sys.stderr))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # the published scores are on v4 or older
            made = gym.make(env, disable_env_checker=True, **kwargs)
    except Exception as error:
        raise RunError(f"cannot make env {getattr(env, 'id', env)!r}: {error!r}") from error
    space = made.action_space
    continuous = isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f"
    if not (continuous or isinstance(space, gym.spaces.Discrete)):
        raise RunError(f"unsupported action space {space}: use Discrete, or a Box of floats")
    try:
        gym.spaces.flatdim(made.observation_space)
    except (ValueError, NotImplementedError) as error:
        raise RunError(f"unsupported observation space {made.observation_space}: it does not flatten") from error
    return made


def registered(env: Any) -> EnvSpec:
    """The recipe for more of `env`. Not `env.spec`, which cannot remake wrappers that the entry point added."""
    return gym.spec(env.unwrapped.spec.id)


def action_mapper(space: Any) -> Callable[[np.ndarray], list]:
    """A function from a batch of the policy's actions to legal actions of `space`."""
    if isinstance(space, gym.spaces.Discrete):
        return lambda actions: (actions + space.start).tolist()
    # Not in the paper: [−1, 1] is stretched over each bounded range, so that one initial σ suits all envs.
    # An open range keeps its scale, and is entered as near to 0 as it allows. Actions are clipped to be legal.
    low, high = space.low.astype(float), space.high.astype(float)
    scale = np.where(high / 2 - low / 2 < 1e30, high / 2 - low / 2, 1)
    middle = np.clip(0, low + scale, high - scale)

    def to_env(actions: np.ndarray) -> list:
        legal = (middle + scale * actions.reshape(-1, *space.shape)).clip(low, high).astype(space.dtype)
        return list(map(np.asarray, legal))

    return to_env


@dataclass
class Normalizer:
    """The mean and variance of all rows so far (Chan et al.'s merge), and standardising by them."""

    mean: Any = 0.0
    var: Any = 1.0
    count: int = 0

    def __post_init__(self) -> None:
        self.mean, self.var = np.array(self.mean), np.array(self.var)  # a checkpoint holds them as lists

    def update(self, x: np.ndarray) -> None:
        self.count += len(x)
        share, shift = len(x) / self.count, x.mean(0) - self.mean
        self.mean = self.mean + share * shift
        self.var = (1 - share) * (self.var + share * shift**2) + share * x.var(0)

    def __call__(self, x: np.ndarray) -> Tensor:
        if self.count:
            # Not in the paper: outliers are clipped, and more than 32 inputs are shrunk to the norm of 32. Adam moves
            # each weight alike, so many inputs (Humanoid has 376) would otherwise need a smaller learning rate.
            x = ((x - self.mean) / np.sqrt(self.var + 1e-8)).clip(-10, 10) * (32 / max(x.shape[-1], 32)) ** 0.5
        return torch.from_numpy(x.astype(np.float32))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Act with the noise of `seed`, and leave the caller's random stream as it was."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode():
        torch.default_generator.manual_seed(seed)
        yield


def new_seed() -> int:
    return int(torch.randint(2**32, ()))


# One env step. `done` marks the env's last in the rollout. The last three are sums over its episode so far.
Step = namedtuple("Step", "t obs action reward next_obs terminated ended done total discounted length")


class Envs:
    """One process's share of the N envs.

    The policy always runs on all N rows, with noise that every process seeds alike, and each process
    keeps only its own rows. So the way the envs are shared out changes no bit of the result.
    """

    def __init__(self, spec: EnvSpec, rows: list[int], num_envs: int) -> None:
        self.envs = {i: make_env(spec) for i in rows}
        self.longest = spec.max_episode_steps or MAX_EPISODE
        self.obs_space: Any = self.envs[rows[0]].observation_space
        self.to_env = action_mapper(self.envs[rows[0]].action_space)
        self.obs = np.zeros((num_envs, gym.spaces.flatdim(self.obs_space)))
        self.tally = dict.fromkeys(rows, (0.0, 0.0, 0))  # each episode's return, discounted return, length

    def step(self, i: int, action: Any) -> tuple[np.ndarray, float, bool, bool]:
        """The flat observation, the reward, and whether the episode has terminated, and has ended either way."""
        obs, reward, terminated, truncated, _ = self.envs[i].step(action)
        flat: Any = gym.spaces.flatten(self.obs_space, obs)  # a copy, so the env may reuse its array
        return flat, np.asarray(reward, float).item(), bool(terminated), bool(terminated or truncated)

    def observe(self, i: int, obs: Any, reward: float = 0.0) -> None:
        if obs.shape != self.obs.shape[1:]:
            raise RunError(f"the env returned an observation of {obs.size} numbers for the space {self.obs_space}")
        self.obs[i] = obs
        if not math.isfinite(reward * reward + self.obs[i].dot(self.obs[i])):
            what = "observation" if math.isfinite(reward * reward) else "reward"
            raise RunError(f"the env returned a non-finite {what} at step {self.tally[i][2]} of an episode")

    def restart(self, i: int, seed: int | None = None) -> None:
        self.tally[i] = (0.0, 0.0, 0)
        self.observe(i, gym.spaces.flatten(self.obs_space, self.envs[i].reset(seed=seed)[0]))

    def reset(self, seed: int) -> None:
        for i, env in self.envs.items():
            # Hashed, not added: with seed + i, runs 1 and 2 would have all envs but one in common.
            env_seed = int(np.random.SeedSequence([seed, i]).generate_state(1)[0])
            for seed_stream in random.seed, np.random.seed, env.observation_space.seed:
                seed_stream(env_seed)  # for envs that draw from these, and not from their own np_random
            self.restart(i, env_seed)

    def run(self, policy: nn.Module, normalize: Normalizer, steps: int, whole: bool, gamma: float, seed: int) -> list:
        """Take `steps` steps in each env, and more to finish its episode if `whole`. Returns the columns of `Step`."""
        paths: dict[int, list[Step]] = {i: [] for i in self.envs}
        running = list(self.envs)
        with seeded(seed):
            for t in range(steps + self.longest):
                actions = policy(normalize(self.obs)).sample().numpy()
                legal = self.to_env(actions)
                # All the steps and then all the book-keeping: each loop stays in the processor's cache.
                for i, next_obs, reward, terminated, ended in [(i, *self.step(i, legal[i])) for i in running]:
                    total, discounted, length = self.tally[i]
                    self.tally[i] = tally = (total + reward, gamma * discounted + reward, length + 1)
                    done = t + 1 >= steps and (ended or not whole)
                    obs = self.obs[i].copy()
                    paths[i].append(Step(t, obs, actions[i], reward, next_obs, terminated, ended, done, *tally))
                    self.observe(i, next_obs, reward)
                    if ended:
                        self.restart(i)
                    if done:
                        running.remove(i)
                if not running:
                    rows = (row for path in paths.values() for row in path)
                    return [np.array(column) for column in zip(*rows, strict=True)]
        raise RunError(f"whole episodes are needed, but one has lasted {MAX_EPISODE} steps: give the env a time limit")

    def close(self) -> None:
        for env in self.envs.values():
            env.close()


def broadcast(value: Any) -> Any:
    """Rank 0's `value`."""
    box = [CloudpickleWrapper(value)]
    if RANKS > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0].fn


def set_up_torch() -> None:
    torch.set_num_threads(1)  # more threads gain nothing on small networks, and fight the workers for cores
    Distribution.set_default_validate_args(False)  # slow; `Run.log` checks each update instead


def work(pipe: Connection, make_envs: Callable[[], Envs]) -> None:
    """A worker process: run each job on its own envs, and send back the result or the error."""

    def die_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the learner's to handle
    multiprocessing.current_process().daemon = False  # so that an env may start processes of its own
    set_up_torch()
    envs = None
    with suppress(EOFError, ConnectionError):
        while message := pipe.recv_bytes():
            try:
                envs = envs or make_envs()
                result = pickle.loads(message).fn(envs)
            except RunError as error:
                result = error
            except Exception:
                result = RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
            pipe.send(result)


class Rollout:
    """N envs, spread over this process, its workers and, under torchrun, the other ranks.

    Ranks other than 0 only ever collect: they serve rank 0 from within the constructor, and then exit.
    """

    def __init__(self, args: Any) -> None:
        self.args, self.steps = args, 0
        self.episodes: list[tuple[int, float, int]] = []  # step, return and length of those not yet logged
        self.normalize, self.return_stats = Normalizer(), Normalizer()
        if RANKS > 1:
            dist.init_process_group("gloo", timeout=timedelta(minutes=5))
        env_id, num_envs, num_steps = broadcast((args.env, args.num_envs, args.num_steps))
        with make_env(env_id) as env:
            self.spec = env_id if isinstance(env_id, EnvSpec) else registered(env)
            self.obs_size, self.action_space = gym.spaces.flatdim(env.observation_space), env.action_space
        self.max_steps = MAX_ROLLOUT // max(self.obs_size, 64)
        if num_envs * num_steps > self.max_steps:
            raise RunError(f"--num-envs x --num-steps is over the limit of {self.max_steps} steps for this env")
        if num_envs < RANKS:
            raise RunError(f"--num-envs is {num_envs}, but each of the {RANKS} ranks needs an env")

        rows = np.array_split(range(num_envs), RANKS)[RANK]
        own, *others = (share.tolist() for share in np.array_split(rows, min(args.workers, len(rows))))
        self.envs = Envs(self.spec, own, num_envs)
        self.workers: dict[Connection, multiprocessing.Process] = {}
        for share in others:
            pipe, far_end = multiprocessing.Pipe()
            make_envs = CloudpickleWrapper[Any](partial(Envs, self.spec, share, num_envs))
            self.workers[pipe] = multiprocessing.Process(target=work, args=(far_end, make_envs), daemon=True)
            self.workers[pipe].start()
            far_end.close()

        if RANK > 0:
            with self:
                while job := broadcast(None):
                    self.map(job)
            sys.exit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if not error and RANK == 0:
            self.map(Envs.close)
            broadcast(None)
        for worker in self.workers.values():
            worker.kill()
            worker.join()
        if RANKS > 1:
            dist.destroy_process_group()

    def map(self, job: Callable) -> list:
        """Call `job` on every share of the envs at once. Returns the results in the envs' order."""
        if RANK == 0:
            broadcast(job)
        message = pickle.dumps(CloudpickleWrapper(job)) if self.workers else b""
        try:
            for pipe in self.workers:
                pipe.send_bytes(message)
            results = [job(self.envs), *(pipe.recv() for pipe in self.workers)]
        except (EOFError, ConnectionError) as error:
            raise RuntimeError("lost a worker process, or an env lost its connection") from error
        for result in results:
            if isinstance(result, Exception):
                raise result
        if RANKS > 1:
            gathered: list = [[]] * RANKS
            dist.gather_object(results, gathered if RANK == 0 else None)
            results = [result for of_rank in gathered for result in of_rank]
        return results

    def warm_up(self, agent: nn.Module) -> None:
        """Not in the paper: 16 steps in each env, not counted or trained on, give the normalisers a start."""
        self.reset()
        self.collect(agent, 16)
        self.steps, self.episodes = 0, []

    def reset(self) -> None:
        self.map(partial(Envs.reset, seed=new_seed()))

    def collect(self, agent: nn.Module, steps: int, whole_episodes: bool = False, adapt: bool = True) -> Batch:
        """Run `agent`, any module from observations to a distribution, for `steps` steps in each env."""
        args, old_agent = self.args, copy.deepcopy(agent).requires_grad_(False).cpu()
        job = partial(Envs.run, policy=old_agent, normalize=self.normalize, steps=steps, whole=whole_episodes)
        shares = self.map(partial(job, gamma=args.gamma, seed=new_seed()))
        raw = Step(*map(np.concatenate, zip(*shares, strict=True)))
        number = self.steps + 1 + raw.t.argsort(kind="stable").argsort()  # of each row, in order of time
        self.episodes += sorted(zip(*(x[raw.ended].tolist() for x in (number, raw.total, raw.length)), strict=True))
        self.steps += len(number)

        # Not in the paper: observations are standardised. The statistics stand still during a rollout,
        # so the batch holds exactly what the policy saw, and the ratio π_θ / π_θi starts at 1.
        obs, next_obs = self.normalize(raw.obs), self.normalize(raw.next_obs)
        if adapt and args.norm_obs:
            self.normalize.update(raw.obs)
        # Not in the paper: rewards are divided by the root mean square of the discounted return, which keeps
        # the critic's targets of order 1. They are not centred, since that would change what staying alive is worth.
        if adapt and args.norm_reward:
            self.return_stats.update(raw.discounted)
        rewards = raw.reward / (np.sqrt(self.return_stats.var + self.return_stats.mean**2) or 1)

        arrays = obs, raw.action, rewards.astype(np.float32), next_obs, raw.terminated, raw.ended | raw.done
        s, a, r, next_s, terminal, last = (torch.as_tensor(x).to(args.device) for x in arrays)
        log_probs, zeros = old_agent.to(args.device)(s).log_prob(a), torch.zeros_like(r)
        return Batch(old_agent, s, a, log_probs, r, next_s, terminal, last, zeros, zeros)


# ----------------------------------- Flags and the run's record -----------------------------------

FORMAT = 1  # of checkpoint.pt
CHECKPOINT_KEYS = {"format", "script", "env_id", "args", "global_step", "agent", "optimizer", "normalizers", "rng"}
SAVE_SECONDS = 5


def flag(default: Any, help: str, within: str = "[0, 1e30]") -> Any:
    """A field of `Args`. A number must lie `within` the interval."""
    return field(default=default, metadata={"help": help, "within": within})


def command_line(train: Callable[[Any], object], args_type: Any) -> None:
    """Make a flag of each field of `args_type`, and train with the ones given."""
    parser = argparse.ArgumentParser(description=args_type.__doc__, argument_default=argparse.SUPPRESS)
    parser.error = lambda message: sys.exit(f"error: {message}")  # type: ignore[method-assign]
    for f in fields(args_type):
        names = [dashed(f.name), *(["--env-id"] if f.name == "env" else [])]
        how: Any = {"type": type(f.default), "choices": get_args(f.type) or None}
        if f.type is bool:
            how = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(*names, help=f"{f.metadata['help']} (default: {f.default!r})", **how)
    given = vars(parser.parse_args())
    with one_line_errors():
        check_resume(given)
        train(args_type(**given))


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_resume(given: dict[str, Any]) -> None:
    if "resume" in given and (extra := sorted(given.keys() - {"resume", "workers", "device"})):
        raise RunError(f"--resume takes its settings from the saved run: drop {' '.join(map(dashed, extra))}")


def prepare(args: Any) -> Any:
    """Return `args`, or those of the run that they resume, checked. Seeds torch."""
    if args.resume and RANK == 0:
        check_resume({f.name: None for f in fields(args) if getattr(args, f.name) != f.default})
        saved = load_checkpoint(Path(args.resume) / "checkpoint.pt")
        if saved["args"].keys() != vars(args).keys():
            raise RunError(f"{args.resume} was trained by a script with other flags, {saved['script']}.py")
        args = replace(args, **saved["args"] | {key: getattr(args, key) for key in ("resume", "workers", "device")})
    # Plain values only, whatever the caller used (a Path, a NumPy number), or the checkpoint would not load.
    args = replace(args, **json.loads(json.dumps(asdict(args), default=lambda x: getattr(x, "item", x.__str__)())))
    for f in fields(args):
        value, within = getattr(args, f.name), f.metadata["within"]
        if f.type in (int, float):
            low, high = map(float, within[1:-1].split(","))
            closed_ends = [low] * (within[0] == "[") + [high] * (within[-1] == "]")
            if not (isinstance(value, f.type | int) and (low < value < high or value in closed_ends)):
                raise RunError(f"{dashed(f.name)} must be {f.type.__name__} in {within}, not {value!r}")
        elif get_args(f.type) and value not in get_args(f.type):
            raise RunError(f"{dashed(f.name)} must be one of {get_args(f.type)}, not {value!r}")
    if args.num_minibatches > args.num_envs * args.num_steps:
        raise RunError("--num-minibatches is more than the --num-envs x --num-steps samples of a batch")
    if args.tensorboard and not find_spec("tensorboard"):
        raise RunError("--tensorboard needs one more package: pip install tensorboard")
    try:
        torch.zeros(1, device=args.device).item()
    except Exception as error:
        raise RunError(f"cannot use --device {args.device}: {str(error).splitlines()[0]}") from error
    set_up_torch()
    torch.manual_seed(args.seed)
    return args


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = "it is cut short, or not a checkpoint" if path.exists() else "no such file"
        raise RunError(f"cannot load {path}: {cause}") from error
    if not (isinstance(saved, dict) and saved.keys() >= CHECKPOINT_KEYS and saved["format"] == FORMAT):
        raise RunError(f"cannot load {path}: it is not a checkpoint of these scripts, in format {FORMAT}")
    return saved


def load_weights(agent: nn.Module, saved: dict[str, Any]) -> None:
    try:
        agent.load_state_dict(saved["agent"])
    except RuntimeError as error:
        raise RunError(f"the checkpoint does not fit this script's Agent on this env: {error}") from error


class Run(ExitStack):
    """The run directory. Inside `with`, however training ends, the last whole iteration is saved."""

    def __init__(self, args: Any, script: str, agent: nn.Module, optimizer: Any, rollout: Rollout) -> None:
        super().__init__()
        self.args, self.agent, self.optimizer, self.rollout = args, agent, optimizer, rollout
        name = f"{args.env}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.resume or args.run_dir or Path("runs", re.sub(r"[^\w.-]", "_", name).lstrip(".")))
        if args.resume:
            self.state = load_checkpoint(self.dir / "checkpoint.pt")
            load_weights(agent, self.state)
            optimizer.load_state_dict(self.state["optimizer"])
            rollout.normalize, rollout.return_stats = (Normalizer(**stats) for stats in self.state["normalizers"])
            rollout.steps = self.state["global_step"]
            torch.set_rng_state(self.state["rng"])
        else:
            self.state = {"format": FORMAT, "script": Path(script).stem, "env_id": rollout.spec.id}
            self.state |= {"args": asdict(args), "iteration": 0, "seconds": 0.0, "recent": [], "log_sizes": [0, 0]}
            rollout.warm_up(agent)
        rollout.reset()  # envs are not saved, so a resumed run starts new episodes, from new seeds
        try:
            self.open_files()
        except OSError as error:
            self.close()
            cause = "another process is training there" if isinstance(error, BlockingIOError) else error
            raise RunError(f"cannot use the run directory {self.dir}: {cause}") from error
        self.started = time.monotonic() - self.state["seconds"]
        self.snapshot()
        self.save()
        if threading.current_thread() is threading.main_thread():  # SIGTERM then acts like Ctrl-C
            self.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        self.push(self.finish)

    def open_files(self) -> None:
        if not self.args.resume:
            self.dir.mkdir(parents=True, exist_ok=True)
            if any(self.dir.iterdir()):
                raise OSError("it is not empty. Choose another, or continue that run with --resume")
            versions = {name: metadata.version(name) for name in ("torch", "numpy", "gymnasium")}
            versions["mujoco"] = getattr(sys.modules.get("mujoco"), "__version__", "absent")
            config = asdict(self.args) | {"script": self.state["script"], "env_id": self.rollout.spec.id}
            with open(self.dir / "config.json", "x") as file:
                json.dump(config | {"versions": versions}, file, indent=2)
        self.logs = [self.enter_context((self.dir / name).open("a")) for name in ("progress.csv", "episodes.csv")]
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(self.logs[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Rows written after the checkpoint belong to iterations that are about to be run again.
        for log, size in zip(self.logs, self.state["log_sizes"], strict=True):
            log.seek(log.truncate(min(size, log.tell())))
        if not self.logs[1].tell():
            print("global_step,return,length", file=self.logs[1])
        if self.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = self.enter_context(SummaryWriter(str(self.dir), purge_step=self.rollout.steps + 1))

    def log(self, stats: dict[str, float]) -> None:
        """Record one whole iteration."""
        args, steps, episodes = self.args, self.rollout.steps, self.rollout.episodes
        weights = nn.utils.parameters_to_vector(self.agent.parameters())
        if not (weights.isfinite().all() and all(map(math.isfinite, stats.values()))):
            raise RunError(f"the update at step {steps} made the agent non-finite: try a smaller learning rate or step")
        recent = (self.state["recent"] + episodes)[-100:]
        _, mean_return, mean_length = np.mean(recent, 0) if recent else [math.nan] * 3
        seconds = time.monotonic() - self.started
        row = {"charts/episodic_return": mean_return, "charts/episodic_length": mean_length}
        row |= {"charts/SPS": steps / seconds, "charts/wall_time": seconds, **stats}
        if not self.logs[0].tell():
            print("global_step", *row, sep=",", file=self.logs[0])
        print(steps, *(f"{value:.7g}" for value in row.values()), sep=",", file=self.logs[0])
        self.logs[1].writelines(f"{step},{total},{length}\n" for step, total, length in episodes)
        episodes.clear()
        for tag, value in row.items() if args.tensorboard else ():
            self.board.add_scalar(tag, value, steps)

        self.snapshot(iteration=self.state["iteration"] + 1, seconds=seconds, recent=recent)
        left = timedelta(seconds=round(max(args.total_timesteps - steps, 0) * seconds / steps))
        due = time.monotonic() > self.saved_at + SAVE_SECONDS or steps >= args.total_timesteps
        if due or sys.stdout.isatty():
            line = f"step {steps:,}/{args.total_timesteps:,}  return {mean_return:.1f}  {steps / seconds:,.0f} steps/s"
            print(f"{line}  {left} left", end="\x1b[K\r" if sys.stdout.isatty() else "\n", flush=True)
        if due or self.keeping():
            self.save()

    def snapshot(self, **counters: Any) -> None:
        """Copy the state between iterations, so that what is saved later is never half an update."""
        normalizers = self.rollout.normalize, self.rollout.return_stats
        self.state = self.state | {
            "global_step": self.rollout.steps,
            "agent": {name: x.to("cpu", copy=True) for name, x in self.agent.state_dict().items()},
            "optimizer": copy.deepcopy(self.optimizer.state_dict()),
            "normalizers": [{k: np.asarray(v).tolist() for k, v in vars(each).items()} for each in normalizers],
            "rng": torch.get_rng_state(),
            "log_sizes": [log.tell() for log in self.logs],  # tell() also flushes
            **counters,
        }

    def keeping(self) -> bool:
        return self.args.keep_every > 0 and self.state["iteration"] % self.args.keep_every == 0

    def save(self) -> None:
        kept = [self.dir / "checkpoints" / f"{self.state['global_step']:010d}.pt"] if self.keeping() else []
        for path in self.dir / "checkpoint.pt", *kept:
            path.parent.mkdir(exist_ok=True)
            with open(self.dir / "checkpoint.tmp", "wb") as file:
                torch.save(self.state, file)
                for written in file, *self.logs:
                    written.flush()
                    os.fsync(written.fileno())
            os.replace(file.name, path)  # atomic: a reader finds the old checkpoint or the new
        self.saved_at = time.monotonic()

    def finish(self, error: Any, *_: Any) -> None:
        self.save()
        ending = "Stopped" if error else "Finished"
        print("\n" * sys.stdout.isatty() + f"{ending} at step {self.state['global_step']:,}. The run is in {self.dir}")
