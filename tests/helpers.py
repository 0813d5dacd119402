import csv
import os
import runpy
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import toys  # noqa: F401 (registers the envs)

import common

ROOT = Path(__file__).parent.parent
ENVIRON = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), "PYTHONUNBUFFERED": "1"}
TINY = {"env": "Drift-v0", "num_envs": 4, "num_steps": 16, "total_timesteps": 192, "workers": 1}
TINY |= {"update_epochs": 2, "num_minibatches": 2, "actor_size": 8, "critic_size": 8}
RAW = {"norm_obs": False, "norm_reward": False, "norm_adv": False}


def tiny(script, **settings):
    return script.Args(**TINY | settings)


def train(script, **settings):
    return script.train(tiny(script, **settings))


def flags(**settings):
    return [str(word) for name, value in (TINY | settings).items() for word in (common.dashed(name), value)]


@contextmanager
def started(script, **settings):
    """A new agent and its rollout."""
    args = common.prepare(tiny(script, **settings))
    with common.Rollout(args) as rollout:
        agent = script.Agent(rollout.obs_size, rollout.action_space, args)
        rollout.warm_up(agent)
        rollout.reset()
        yield agent, rollout, args


def first_batch(script, **settings):
    with started(script, **settings) as (agent, rollout, args):
        return agent, rollout.collect(agent, args.num_steps), args


def update(script, agent, batch, args, progress=0.0):
    return script.update(agent, script.make_optimizer(agent, args), batch, args, progress)


def theta(agent):
    return [p for name, p in agent.named_parameters() if not name.startswith("critic")]


def flat(parameters):
    return torch.nn.utils.parameters_to_vector(parameters).detach().clone()


def saved(run):
    return torch.load(Path(run) / "checkpoint.pt", weights_only=True)


def end_soon(run):
    """Shorten a stopped, endless run to three more iterations. Returns its new length."""
    state = saved(run)
    state["args"]["total_timesteps"] = state["global_step"] + 3 * 64
    torch.save(state, Path(run) / "checkpoint.pt")
    return state["args"]["total_timesteps"]


def weights(run):
    return torch.cat([x.flatten() for x in saved(run)["agent"].values()])


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def column(run, name, file="progress.csv"):
    return [float(row[name]) for row in table(Path(run) / file)]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def command(module, *words):
    """`python -m module words...`, in this process, which saves seconds of start-up."""
    with mock.patch.object(sys, "argv", [module, *map(str, words)]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        if module in ("ppo_clip", "ppo_penalty", "trpo"):
            sys.modules[module].main()
        else:
            runpy.run_module(module, run_name="__main__")


def refusal(module, *words):
    """The one line with which a command refuses, having changed no file."""
    before = contents(".")
    try:
        command(module, *words)
    except SystemExit as stop:
        assert isinstance(stop.code, str) and stop.code.startswith("error: ") and "\n" not in stop.code
        assert contents(".") == before
        return stop.code
    raise AssertionError("it was not refused")


def python(*words, **options):
    done = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, **{"env": ENVIRON} | options
    )
    assert done.returncode == 0, done.stderr
    return done


@contextmanager
def background(*words):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell that starts the tests in the background has them, and their children, ignore Ctrl-C.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [sys.executable, *map(str, words)], env=ENVIRON, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_rows(run, rows):
    path = Path(run, "progress.csv")
    wait_for(lambda: path.exists() and path.read_text().count("\n") > rows)
