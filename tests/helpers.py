import csv
import os
import runpy
import signal
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import toys  # noqa: F401 (registers the envs)

import common
from closer_look.script import load_script

ROOT = Path(__file__).parent.parent
PATH = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.getenv("PYTHONPATH")]))
ENVIRON = os.environ | {"PYTHONPATH": PATH, "PYTHONUNBUFFERED": "1"}
TINY = {"env": "Drift-v0", "num_envs": 4, "num_steps": 16, "total_timesteps": 192, "workers": 1}
TINY |= {"update_epochs": 2, "num_minibatches": 2, "actor_size": 8, "critic_size": 8}
RAW = {"norm_obs": False, "norm_reward": False, "norm_adv": False}


def tiny(script, **settings):
    return script.Args(**TINY | settings)


def train(script, **settings):
    return script.train(tiny(script, **settings))


def dashed(name):
    return "--" + name.replace("_", "-")


def flags(**settings):
    return [str(word) for name, value in (TINY | settings).items() for word in (dashed(name), value)]


@contextmanager
def started(script, **settings):
    """A new agent and its rollout."""
    with ExitStack() as cleanup:
        trust_region = {"max_kl": 0.006, "cg_damping": 0.06} if hasattr(script.Args, "max_kl") else {}
        run = common.Run(tiny(script, **trust_region | settings), script.__file__, cleanup)
        agent = script.Agent(run.rollout.obs.shape[1], run.rollout.action_space, run.args)
        run.start(agent, script.make_optimizer(agent, run.args))
        yield agent, run.rollout, run.args


def first_batch(script, **settings):
    with started(script, **settings) as (agent, rollout, args):
        return agent, rollout.collect(agent, args.num_steps), args


def update(script, agent, batch, args, progress=0.0):
    stats = script.update(agent, script.make_optimizer(agent, args), batch, args, progress)
    return {name: float(value) for name, value in stats.items()}


def theta(agent):
    return [p for name, p in agent.named_parameters() if not name.startswith("critic")]


def flat(parameters):
    return torch.nn.utils.parameters_to_vector(parameters).detach().clone()


def saved(run, file="checkpoint.pt"):
    return torch.load(Path(run) / file, weights_only=True)


def soon(run):
    """Where a stopped, endless run will be after three more iterations."""
    return saved(run)["global_step"] + 3 * 64


def interrupt(script, monkeypatch, after, **settings):
    """Train until Ctrl-C arrives in the middle of an update that has already spoilt the weights."""
    update = script.update

    def interrupted(agent, optimizer, batch, args, progress):
        stats = update(agent, optimizer, batch, args, progress)
        if round(progress * args.total_timesteps) >= after:
            raise KeyboardInterrupt
        return stats

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script, "update", interrupted)
        train(script, **settings)


def edited_copy(script, name, *edits):
    """A copy of a script, as someone has changed it. Each edit is (old text, new text)."""
    text = Path(script.__file__).read_text()
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(name).write_text(text)
    return load_script("", name)


def weights(run, file="checkpoint.pt"):
    return torch.cat([x.flatten() for x in saved(run, file)["agent"].values()])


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
        if hasattr(sys.modules.get(module), "Args"):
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


def heed_signals():
    """Tests that were started in the background, or under nohup, would have their children ignore these too."""
    for number in signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def background(*words):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "preexec_fn": heed_signals}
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
