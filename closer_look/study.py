"""What the three experiments of Ilyas et al. share: their checkpoints, the script's own maths, and their output."""

import argparse
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from closer_look.cli import Parser, integer
from closer_look.figures import Figure, write_csv
from closer_look.trained import Trained, load
from common import Batch, Rollout, load_checkpoint

ENVS = 32  # side by side, wherever the training batch does not dictate a number
SIDE_BY_SIDE = 2**16  # steps, at most, in batches that are gathered together


def run_study(
    parser: Parser,
    name: str,
    measure: Callable[[Trained, argparse.Namespace], list[dict]],
    draw: Callable[[list[dict], str], Figure],
    checkpoints: int,
) -> None:
    """The command line of an experiment: `measure` each chosen checkpoint, and write the rows and their figure."""
    parser.add_run_arguments()
    parser.add_argument("--checkpoints", type=integer(1), default=checkpoints, help="how many, spread over the run")
    parser.add_argument("--at", type=integer(0), nargs="+", metavar="STEP", help="or those nearest to these steps")
    parser.add_argument("--out", type=Path, help="the folder to write to; if not given, RUN_DIR/closer_look")

    def command(options: argparse.Namespace) -> None:
        agents = [
            load(path, options.env, options.script) for path in choose(options.run, options.checkpoints, options.at)
        ]
        out = options.out or (options.run if options.run.is_dir() else options.run.parent) / "closer_look"
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()  # fail now, and not after ten minutes
        torch.manual_seed(options.seed)
        rows: list[dict] = []
        for trained in agents:  # written after each checkpoint, so that an interruption loses only one
            rows += [{"global_step": trained.step} | row for row in measure(trained, options)]
            write_csv(out / f"{name}.csv", rows)
            draw(rows, f"{trained.saved['script']} on {trained.spec.id}").savefig(out / f"{name}.png")
        print(f"The results are in {out / name}.csv and {name}.png")

    parser.run(command)


def choose(run: Path, count: int, steps: list[int] | None) -> list[Path]:
    if run.is_file():
        return [run]
    paths = {int(path.stem): path for path in run.glob("checkpoints/" + "[0-9]" * 10 + ".pt")}
    paths.setdefault(load_checkpoint(run / "checkpoint.pt")["global_step"], run / "checkpoint.pt")
    have = sorted(paths)
    if len(have) == 1:
        print("This run kept no earlier checkpoints (--keep-every does that), so only its latest is studied.")
    if steps:
        return [paths[step] for step in sorted({min(have, key=lambda x: abs(x - step)) for step in steps})]
    if count < len(have):
        print(f"Studying {count} of the run's {len(have)} checkpoints; --checkpoints or --at chooses others.")
    places = np.linspace(0, len(have) - 1, min(count, len(have))) if count > 1 else [len(have) // 2]
    return [paths[have[round(place)]] for place in places]


def estimator(args: Any) -> str:
    return getattr(args, "estimator", "gae")


class TrainingBatches:
    """Fresh batches like those that the run trained on, from its policy as it stood at the checkpoint."""

    def __init__(self, trained: Trained, workers: int, args: Any = None) -> None:
        self.trained, self.args = trained, args or trained.args
        # A run with few envs would keep few cores busy, so several of its batches are gathered side by side.
        few = min(ENVS // self.args.num_envs, SIDE_BY_SIDE // (self.args.num_envs * self.args.num_steps))
        self.copies = max(few, 1) if estimator(self.args) == "gae" else 1
        self.num_envs = self.args.num_envs * self.copies
        self.rollout: Rollout = trained.rollout(self.num_envs, workers, num_steps=self.args.num_steps)
        self.ready: list[Batch] = []

    def __enter__(self) -> "TrainingBatches":
        return self

    def __exit__(self, *error: Any) -> None:
        self.rollout.__exit__(*error)

    def restart(self, longest: int) -> None:
        """Begin new episodes, so that later batches are independent of earlier ones.

        Training meets envs at any point of an episode, so they are first run for a random time, up to `longest` steps.
        """
        self.ready = []
        self.rollout.reset()
        longest = min(longest, self.trained.spec.max_episode_steps or longest, self.rollout.max_steps // self.num_envs)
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


def policy_parameters(agent: nn.Module, obs: Tensor) -> list[nn.Parameter]:
    """The parameters that the policy depends on, whatever the architecture calls them."""
    pi, parameters = agent(obs[:1]), list(agent.parameters())
    with torch.random.fork_rng(devices=[]):
        gradients = torch.autograd.grad(pi.log_prob(pi.sample()).sum(), parameters, allow_unused=True)
    return [p for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None]


def policy_gradient(trained: Trained, batch: Batch, args: Any) -> Tensor:
    """The gradient of the script's own surrogate at the checkpoint, where no clip or penalty acts yet. [P]"""
    objective = trained.script.surrogate(trained.agent(batch.obs), batch, args)
    gradients = torch.autograd.grad(objective, list(trained.agent.parameters()), allow_unused=True)
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None]).double()


def updated(trained: Trained, batch: Batch) -> Any:
    """A copy of the agent after the script's own update, with the optimiser and step sizes of the checkpoint."""
    args, agent = trained.args, copy.deepcopy(trained.agent)
    optimizer = trained.script.make_optimizer(agent, args)
    optimizer.load_state_dict(copy.deepcopy(trained.saved["optimizer"]))
    trained.script.update(agent, optimizer, batch, args, trained.progress)
    return agent
