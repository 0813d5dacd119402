"""What the three scripts share: GAE and the rollout. After those come the workers, the flags and the run's record."""

import argparse
import copy
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields
from importlib import import_module, util
from pathlib import Path
from typing import Any, get_args, get_type_hints

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, kl_divergence

WORKERS = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@dataclass
class Batch:
    """B steps: all of the first env's in order, then all of the second's, and so on."""

    obs: Tensor  # s_t, as the policy saw it                      [B, obs_size]
    actions: Tensor  # a_t, as the policy sampled it              [B, action_size], or [B] if Discrete
    log_probs: Tensor  # log π_θi(a_t|s_t)                        [B], like those below
    old_agent: Any  # a frozen copy of the agent that took the steps: θ_i
    rewards: Tensor  # r_t
    next_obs: Tensor  # s_{t+1}, from before any reset            [B, obs_size]
    terminated: Tensor  # s_{t+1} is a terminal state
    last: Tensor  # the next row does not follow from this one
    advantages: Any = None  # Â_t, once a script has estimated it
    returns: Any = None  # the critic's target, likewise

    def __getitem__(self, rows: Tensor) -> "Batch":
        return Batch(*(x.index_select(0, rows) if isinstance(x, Tensor) else x for x in vars(self).values()))


def gae(batch: Batch, values: Tensor, next_values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Â_t = Σ_l (γλ)^l δ_{t+l}  (GAE eq. 16, PPO eq. 11), given V(s_t) and V(s_{t+1}). All [B]."""
    # δ_t = r_t + γ·V(s_{t+1}) − V(s_t)  (PPO eq. 12). Only a terminal state is worth 0: a time limit is no death.
    advantages = (batch.rewards + gamma * next_values * ~batch.terminated - values).tolist()
    # From the back, Â_t = δ_t + γλ·Â_{t+1}. The post sums to ∞, but the data stops at each episode's end, and at T.
    for t in reversed(torch.where(~batch.last)[0].tolist()):
        advantages[t] += gamma * gae_lambda * advantages[t + 1]
    return values.new_tensor(advantages)


def kl(old: Any, new: Any) -> Tensor:
    """KL(old ‖ new) = E_old[log old − log new] at each state, in closed form. [B]"""
    if isinstance(old, Categorical):  # torch's own formula returns inf as soon as one probability underflows
        return (old.probs * (old.logits - new.logits)).sum(-1)
    return kl(old.base_dist, new.base_dist).sum(-1) if isinstance(old, Independent) else kl_divergence(old, new)


class Normalizer:
    """The mean and variance of all rows so far (Chan et al.'s merge), and standardising by them."""

    def __init__(self, mean: Any = 0.0, var: Any = 0.0, count: int = 0) -> None:
        self.mean, self.var, self.count = np.array(mean), np.array(var), count  # a variance of 0 means no scale yet

    def update(self, x: np.ndarray, clip: bool = True) -> None:
        mean = self.mean if self.count else np.median(x, 0).astype(float)
        std = np.full(x.shape[1:], np.sqrt(self.var))
        for i in np.flatnonzero((std == 0) & ((x != mean).sum(0) > 1)) if clip else ():
            std[i] = np.median(abs(x[x[:, i] != mean[i], i] - mean[i]))  # with no scale yet, the median gap stands in
        shifts = (x - mean).clip(-10 * std, 10 * std) if clip else x - mean  # Not in the paper: no outliers.
        self.count += len(x)
        share, shift = len(x) / self.count, shifts.mean(0)
        var = (1 - share) * (self.var + share * shift**2) + share * shifts.var(0)
        self.mean = mean + share * shift
        self.var = np.where(var > 1e-13 * self.mean**2 + 1e-28, var, 0)  # any less is only rounding noise

    def __call__(self, x: np.ndarray) -> Tensor:
        standard = ((x - self.mean) / np.sqrt(np.where(self.var, self.var, 1))).clip(-10, 10) if self.count else x
        return torch.from_numpy(standard.astype(np.float32))


def action_mapper(space: Any) -> Callable[[np.ndarray], Any]:
    """A function from a batch of the policy's actions to legal actions of `space`."""
    shape, start = (-1, *space.shape), getattr(space, "start", 0)
    if not isinstance(space, Box):
        return lambda a: (a.reshape(shape) + start).astype(space.dtype) if space.shape else (a + start).tolist()
    # Not in the paper: [−1, 1] is stretched over each bounded range, so that one initial σ suits all envs.
    scale = np.where(space.high / 2 - space.low / 2 < np.float32(1e30), space.high / 2 - space.low / 2, 1)
    middle, low, high = np.clip(0, space.low + scale, space.high - scale), space.low, space.high  # open: nearest to 0
    return lambda a: list(map(np.asarray, (middle + scale * a.reshape(shape)).clip(low, high).astype(space.dtype)))


class Rollout:
    """The envs numbered `rows`. This process steps one share of them, and each worker has a Rollout for another."""

    def __init__(self, cleanup: ExitStack, env_id: Any, args: Any, rows: Sequence[int], workers: int = 1) -> None:
        self.set_up_process(cleanup)
        own, *others = (share.tolist() for share in np.array_split(rows, min(workers, len(rows))))
        self.pipes = [self.start_worker(cleanup) for _ in others]  # first: an env's threads would not survive a fork
        self.envs = {i: (env := make_env(env_id, args.env_kwargs or {}, cleanup)) for i in own}
        self.spec, self.action_space = gym.registry.get(env.unwrapped.spec.id, env_id), env.action_space
        for pipe, share in zip(self.pipes, others, strict=True):
            pipe.send(cloudpickle.dumps((self.spec, args, share)))
        self.obs = np.zeros((args.num_envs, *env.observation_space.shape))  # where each env has got to
        self.tally = dict.fromkeys(own, (0.0, 0))  # its episode's return and length so far
        self.max_steps = 2**28 // max(self.obs.size, 64 * args.num_envs)  # of each env, that a batch may hold
        require(args.num_steps <= self.max_steps, f"--num-steps is over {self.max_steps}, the limit for these envs")
        self.args, self.frozen, self.steps, self.episodes = args, False, 0, list[tuple]()  # those not yet logged
        self.normalize, self.return_stats, self.largest_rewards = Normalizer(), Normalizer(), np.zeros(6)
        self.reset(0)

    def reset(self, round: int) -> None:
        for i, env in reversed(self.envs.items()):  # env 0 last, so the learner's streams are alike for any share
            # Hashed, not added: with seed + i, runs 1 and 2 would have all envs but one in common.
            seed = int(np.random.SeedSequence([self.args.seed, i, round]).generate_state(1)[0])
            for seed_stream in random.seed, np.random.seed, torch.manual_seed:
                seed_stream(seed)
            self.obs[i], self.tally[i] = env.reset(seed=seed)[0], (0.0, 0)

    @torch.random.fork_rng(devices=[])
    def play(self, policy: nn.Module, normalize: Normalizer, seeds: list[int], at_least: int) -> list[np.ndarray]:
        """Step this process's envs once per seed. Returns the columns t, s, a, r, s', terminated, ended, tally."""
        paths: dict[int, list] = {i: [] for i in self.envs}
        running, t, to_env = list(self.envs), 0, action_mapper(self.action_space)
        while running and t < len(seeds):
            # Every process draws all N actions from one seed and uses its own, so their number changes no bit.
            torch.default_generator.manual_seed(seeds[t])
            actions = policy(normalize(self.obs).nan_to_num()).sample().numpy()  # `collect` reports any NaN
            torch.default_generator.manual_seed(seeds[t] + 1 + running[0])  # other noise, for envs that draw on torch
            legal, t = to_env(actions), t + 1
            outcomes = {i: self.envs[i].step(legal[i]) for i in running}
            for i, (next_obs, reward, terminated, truncated, _) in outcomes.items():
                reward, ended = np.asarray(reward, float).item(), bool(terminated or truncated)
                tally = self.tally[i][0] + reward, self.tally[i][1] + 1
                paths[i].append((t, self.obs[i].copy(), actions[i], reward, next_obs, bool(terminated), ended, tally))
                self.obs[i], self.tally[i] = (self.envs[i].reset()[0], (0.0, 0)) if ended else (next_obs, tally)
                if ended and t >= at_least:  # only single path and vine have seeds left by then
                    running.remove(i)
        return [np.array(column) for column in zip(*(row for path in paths.values() for row in path), strict=True)]

    def collect(self, agent: nn.Module, steps: int, whole_episodes: bool = False) -> Batch:
        """Run `agent`, any module from observations to a distribution, for `steps` steps in each env."""
        args, normalize, old_agent = self.args, self.normalize, copy.deepcopy(agent).requires_grad_(False).eval().cpu()
        seeds = torch.randint(2**32, [min(steps + 50_000, self.max_steps) if whole_episodes else steps]).tolist()
        shares = self.map(lambda share: share.play(old_agent, normalize, seeds, steps))
        t, obs, actions, rewards, next_obs, terminated, ended, tally = map(np.concatenate, zip(*shares, strict=True))
        last = ended | (t == len(seeds))
        require(not whole_episodes or ended[last].all(), f"an episode is over {len(seeds)} steps: set a time limit")
        for name, x in ("observation", obs), ("observation", next_obs), ("reward", rewards):
            require(np.isfinite(x).all(), f"the env returned a non-finite {name} after step {self.steps}")
        in_time = enumerate(t.argsort(kind="stable"), self.steps + 1)  # rows are env by env, but the log is by time
        self.episodes += [(step, float(tally[row, 0]), int(tally[row, 1])) for step, row in in_time if ended[row]]
        self.steps += len(t)
        # Not in the paper: observations are standardised, and clipped to ±10. The statistics stand still in a rollout,
        # so the batch holds exactly what the policy saw, and the ratio π_θ / π_θi starts at 1.
        s, next_s = normalize(obs), normalize(next_obs)
        if args.norm_obs and not self.frozen:
            normalize.update(obs)
        rewards = (self.rescale(rewards, ended) if args.norm_reward else rewards).astype(np.float32)
        s, a, *rest = (torch.as_tensor(x, device=args.device) for x in (s, actions, rewards, next_s, terminated, last))
        return Batch(s, a, old_agent.to(args.device)(s).log_prob(a), old_agent, *rest)  # rest: rewards to last

    def rescale(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Not in the paper: divide rewards by the size of the discounted return, so that values are of order 1."""
        # Not in the paper: a reward over 1,000 times the sixth largest so far is a glitch. A real one will recur.
        self.largest_rewards = np.sort(np.append(self.largest_rewards, abs(rewards)))[-6:]
        rewards = np.where(abs(rewards) / 1000 > (self.largest_rewards[0] or np.inf), 0, rewards)
        if not self.frozen:
            returns = rewards.copy()
            for row in np.flatnonzero(~ended[:-1]):  # on into the next env's rows: T steps would understate a return
                returns[row + 1] += self.args.gamma * returns[row]
            self.return_stats.update(returns, clip=False)
        return rewards / (np.sqrt(self.return_stats.mean**2 + self.return_stats.var) or 1)

    def map(self, job: Callable[["Rollout"], Any]) -> list:
        message = cloudpickle.dumps(job) if self.pipes else None  # every share of the envs runs `job` at once
        with blame("lost a worker process, or an env lost its connection", (EOFError, ConnectionError)):
            for pipe in self.pipes:
                pipe.send(message)
            return [job(self), *(pipe.recv() for pipe in self.pipes)]

    def start_worker(self, cleanup: ExitStack) -> Any:
        pipe, far_end = multiprocessing.Pipe()
        worker = multiprocessing.Process(target=work, args=(far_end, pipe), daemon=True)
        worker.start()
        cleanup.callback(worker.join, 5)
        return cleanup.enter_context(pipe)

    def set_up_process(self, cleanup: ExitStack) -> None:
        torch.set_num_threads(1)  # more gain nothing on small networks, and fight the workers for cores
        Distribution.set_default_validate_args(False)  # slow; `Run.log` checks each update instead
        multiprocessing.current_process().daemon = False  # or it could start no worker, and an env no simulator
        sys.path.append(os.getcwd())  # where the module of "module:Id-v0" usually is
        with blame("threads would share one random stream, so use a process", ValueError):
            for number in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
                if signal.getsignal(number) != signal.SIG_IGN:  # these act like Ctrl-C, so that `cleanup` runs
                    cleanup.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))


def work(pipe: Any, learners_end: Any) -> None:
    """A worker process: make a share of the envs, and run each job on them until the learner hangs up."""
    learners_end.close()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt), ExitStack() as cleanup:
        share = Rollout(cleanup, *cloudpickle.loads(pipe.recv()))
        while True:
            pipe.send(cloudpickle.loads(pipe.recv())(share))


def make_env(name: Any, kwargs: dict, cleanup: ExitStack) -> Any:
    """An env with flat observations. It takes a trial step, so that one which we cannot use is refused at once."""
    with suppress(ImportError):  # left alone, MuJoCo writes a log file, and grumbles about HalfCheetah
        import_module("mujoco").set_mju_user_warning(lambda x: "settotalmass" in x or print(x, file=sys.stderr))
    with blame(f"cannot make env {name!r}", locate=True):
        env: Any = gym.make(gym.registry.get(str(name), name), disable_env_checker=True, **kwargs)  # a v4 id would warn
        env, space = gym.wrappers.FlattenObservation(cleanup.enter_context(env)), env.action_space
        require(("float" if isinstance(space, Box) else "int") in str(space.dtype), f"unsupported action space {space}")
        size, zero = gym.spaces.flatdim(env.env.observation_space), np.zeros((1, *space.shape), int)
        (obs, _), (next_obs, reward, *_) = env.reset(seed=0), env.step(*action_mapper(space)(zero))
        require(len(obs) == len(next_obs) == size, f"reset and step must give an observation of size {size}, and info")
        require(np.size(reward) == 1, f"a reward must be one number, not {reward}")
    return env


class RunError(Exception):
    """A fault that its message explains, so the command line shows no traceback for it."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


@contextmanager
def blame(what: str, kinds: Any = Exception, locate: bool = False) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        at = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
        raise RunError(f"{what}: {error}" + locate * f" ({type(error).__name__}, {at.filename}:{at.lineno})") from error


def flag(default: Any, help: str, low: float = 0, high: float = 1e30, **paper: Any) -> Any:
    """A field of `Args`. A number must lie in [low, high]. `paper=` is its default under --paper."""
    return field(default=default, metadata={"help": help, "range": (low, high), **paper})


def remember_given(cls: Any, *_: Any, **given: Any) -> Any:
    args = object.__new__(cls)
    args.given = set(given) if len(given) < len(fields(cls)) else set()  # `dataclasses.replace` passes every field
    return args


def command_line(train: Callable, args_type: Any) -> None:
    parser: Any = argparse.ArgumentParser(description=args_type.__doc__, argument_default=argparse.SUPPRESS)
    parser.error = lambda message: sys.exit(f"error: {' '.join(message.split())}")
    readers = {int: float, float: float, float | None: float, dict | None: json.loads, bool: bool}
    try:
        for f, kind in zip(fields(args_type), get_type_hints(args_type).values(), strict=True):
            require(kind in readers or isinstance(f.default, str), f"a flag cannot have {f.name}'s type, {kind}")
            how = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": readers.get(kind, str)}
            text = f"{f.metadata.get('help', '')} (default: {f.default!r})".replace("%", "%%")
            parser.add_argument("--" + f.name.replace("_", "-"), *["--env-id"] * (f.name == "env"), help=text, **how)
        given = vars(parser.parse_args())
        require("" not in (given.get("resume"), given.get("init_from")), "--resume and --init-from need a directory")
        print(f"Finished. The run is in {train(args_type(**given))}")
    except (RunError, OSError, KeyboardInterrupt) as error:
        parser.error(str(error) or "interrupted. To carry on, give --resume RUN_DIR")


class Run:
    """A run's settings, envs and directory. `start` begins or resumes it, and `log` saves each whole iteration."""

    def __init__(self, args: Any, script: str, cleanup: ExitStack) -> None:
        with blame("torchrun needs closer_look too: run `pip install .` in the project's checkout", ImportError):
            make = import_module("closer_look.machines").join(args) if os.getenv("TORCHELASTIC_RUN_ID") else Rollout
        name = re.sub(r"[^\w.-]", "_", f"{args.env}__{args.exp_name}__{args.seed}__{time.time_ns()}")
        self.dir, self.cleanup = Path(args.resume or args.run_dir or Path("runs", name)).absolute(), cleanup
        self.stamp = [path.stat().st_mtime_ns for path in self.dir.glob("checkpoint.pt")]  # empty in a new run
        source = self.dir if args.resume or self.stamp else args.init_from
        with blame(f"cannot load the checkpoint of {source}"):
            self.saved: Any = torch.load(Path(source, "checkpoint.pt"), "cpu", weights_only=True) if source else {}
            require(not source or self.saved["format"] == 2, "not format 2: try python -m closer_look.upgrade RUN_DIR")
        # What the caller has not set comes from the paper or a resumed run. --init-from keeps its policy's layers.
        self.given = args.given | {f.name for f in fields(args) if getattr(args, f.name) != f.default}
        rest = {f.name: f.metadata["paper"] for f in fields(args) if args.paper and "paper" in f.metadata}
        rest |= {k: x for k, x in self.saved.get("args", {}).items() if args.resume or args.init_from and "_actor" in k}
        values = {k: x if k in {*self.given, "workers", "device"} else rest.get(k, x) for k, x in asdict(args).items()}
        with blame("settings must be plain data. An env's class or factory needs an id from gym.register"):
            values = json.loads(json.dumps(values, default=lambda x: str(x) if isinstance(x, Path) else x.tolist()))
        for f, kind in zip(fields(args), get_type_hints(type(args)).values(), strict=True):
            value, (low, high) = values[f.name], f.metadata.get("range", (-np.inf, np.inf))
            if kind in (int, float) and value is not f.default:
                fits = isinstance(value, int | float) and low <= value <= high and (kind is not int or value % 1 == 0)
                require(fits, f"--{f.name.replace('_', '-')} must be {kind.__name__} in [{low}, {high}], not {value!r}")
                values[f.name] = int(value) if kind is int else value
            require(not isinstance(value, str) or value in (get_args(kind) or [value]), f"--{f.name} must be {kind}")
        self.args = args = type(args)(**values)
        require(args.num_minibatches <= args.num_envs * args.num_steps, "--num-minibatches is over the batch's size")
        require(not args.tensorboard or util.find_spec("tensorboard"), "--tensorboard needs: pip install tensorboard")
        with blame(f"cannot use --device {args.device}"):
            torch.zeros(1, device=args.device).item()
        self.rollout = make(cleanup, args.env, args, range(args.num_envs), args.workers)
        self.about = {"script": Path(script).stem, "env_id": self.rollout.spec.id}

    def start(self, agent: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.agent, self.optimizer, args, rollout, given = agent, optimizer, self.args, self.rollout, self.given
        before = json.loads(config.read_bytes() or "{}") if (config := self.dir / "config.json").exists() else {}
        require(args.resume or config.exists() or not any(self.dir.glob("*")), f"{self.dir} is not empty")
        free = "workers", "device", "resume", "total_timesteps" if args.resume else "run_dir"
        differ = [name for name, x in asdict(args).items() if before and name not in free and before.get(name) != x]
        require(not differ, f"the run in {self.dir} has other settings: --{' --'.join(differ).replace('_', '-')}")
        if self.saved:  # with --init-from, a flag such as --init-log-std outranks the weight that it names
            wanted = {k for k, _ in [*agent.named_parameters(), *agent.named_buffers()] if f"init_{k}" not in given}
            weights = {k: x for k, x in self.saved["agent"].items() if self.stamp or k in wanted - given}
            with blame("the checkpoint does not fit this script's Agent on this env"):
                for name in agent.load_state_dict(weights, strict=bool(self.stamp)).missing_keys:
                    print(f"{name} is not taken from {args.init_from}")
            rollout.normalize, rollout.return_stats = (Normalizer(**stats) for stats in self.saved["normalizers"])
        Path(self.dir, "checkpoints" if args.keep_every else "").mkdir(parents=True, exist_ok=True)
        with suppress(ImportError, OSError), blame(f"another process is training in {self.dir}", BlockingIOError):
            import_module("fcntl").flock(self.cleanup.enter_context(config.open("a")), 6)  # LOCK_EX | LOCK_NB, if any
        require(self.stamp == [p.stat().st_mtime_ns for p in self.dir.glob("checkpoint.pt")], "the run has moved on")
        self.state: Any = self.saved if self.stamp else {"global_step": 0, "iteration": 0, "seconds": 0, "recent": []}
        steps, planned = self.state["global_step"], before.get("total_timesteps", 0)
        require(args.total_timesteps >= min(steps, planned), f"--total-timesteps is less than the {steps} taken")
        print(f"{'Resuming' if before else 'Starting'} at step {steps:,}, in {self.dir}", flush=True)
        optimizer.load_state_dict(self.state.get("optimizer") or optimizer.state_dict())
        if not self.stamp:  # Not in the paper: 16 steps, not counted or trained on, give the normalisers a start.
            rollout.collect(agent, 16)
        rollout.map(lambda share: share.reset(steps + 1))  # envs are not saved, so a resumed run has new episodes
        for log in filter(Path.exists, (self.dir / "progress.csv", self.dir / "episodes.csv")):
            rows = re.findall(rb"(\d*)(.*\n)", log.read_bytes())  # only whole rows up to the checkpoint stay
            os.truncate(log, sum(len(step + rest) for step, rest in rows if int(step or 0) <= steps))
        versions = {x: sys.modules[x].__version__ for x in {"torch", "numpy", "gymnasium", "mujoco"} & {*sys.modules}}
        config.write_text(json.dumps(asdict(args) | self.about | {"versions": versions}, indent=2))
        if args.tensorboard:
            board = import_module("torch.utils.tensorboard").SummaryWriter(self.dir, purge_step=steps + 1)
            self.board = self.cleanup.enter_context(board)
        rollout.steps, self.started, self.home = steps, time.monotonic() - self.state["seconds"], self.dir.stat()
        self.save(format=2, args=asdict(args), **self.about)

    def log(self, stats: dict[str, Any]) -> None:
        steps, ended, seconds = self.rollout.steps, self.rollout.episodes, time.monotonic() - self.started
        checksum = sum(weights.sum() for weights in self.agent.parameters()) + stats.get("losses/kl", 0)  # NaN spreads
        require(checksum.isfinite(), f"the update at step {steps} made the agent non-finite: try a smaller step size")
        require(os.path.samestat(self.home, self.dir.stat()), f"{self.dir} was moved: resume it in its new place")
        recent = (self.state["recent"] + ended)[-100:]
        _, mean_return, mean_length = np.mean(recent, 0) if recent else [np.nan] * 3
        row = {"global_step": steps, "charts/episodic_return": mean_return, "charts/episodic_length": mean_length}
        row |= {"charts/SPS": steps / seconds, "charts/wall_time": seconds} | {k: float(x) for k, x in stats.items()}
        require(list(row) == self.state.setdefault("columns", list(row)), "update must always return the same metrics")
        for name, head, rows in ("progress", row, [row.values()]), ("episodes", ["global_step,return,length"], ended):
            with open(self.dir / f"{name}.csv", "a") as file:
                file.writelines(",".join(map(str, line)) + "\n" for line in (rows if file.tell() else [head, *rows]))
        for tag in row if self.args.tensorboard else ():
            self.board.add_scalar(tag, row[tag], steps)
        if seconds // 5 > self.state["seconds"] // 5 or steps >= self.args.total_timesteps:
            print(f"step {steps:,}  return {mean_return:.5g}  {steps / seconds:,.0f} steps/s", flush=True)
        self.save(global_step=steps, iteration=self.state["iteration"] + 1, seconds=seconds, recent=recent)

    def save(self, **news: Any) -> None:
        normalizers, self.rollout.episodes = (self.rollout.normalize, self.rollout.return_stats), []  # logged by now
        self.state |= news | {"agent": self.agent.state_dict(), "optimizer": self.optimizer.state_dict()}
        self.state["normalizers"] = [{k: np.array(x).tolist() for k, x in vars(each).items()} for each in normalizers]
        if self.args.keep_every and self.state["iteration"] % self.args.keep_every == 0:
            torch.save(self.state, self.dir / "checkpoints" / f"{self.rollout.steps:010d}.pt")
        torch.save(self.state, self.dir / "checkpoint.tmp")
        with open(self.dir / "checkpoint.tmp", "r+b") as file:
            os.fsync(file)
        with suppress(PermissionError) if self.rollout.steps < self.args.total_timesteps else nullcontext():
            os.replace(file.name, self.dir / "checkpoint.pt")  # atomic. On Windows a reader can block it for a while.
