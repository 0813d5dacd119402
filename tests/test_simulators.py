"""Envs that hold resources, or break the API, and the processes that they live in."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from helpers import ENVIRON, ROOT, background, command, flags, python, refusal, table, train, wait_for_rows, weights

import ppo_clip
from closer_look import load
from common import RunError


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGHUP", "error", "finish"])
def test_every_env_is_closed_however_the_run_ends(ending):
    total = 192 if ending == "finish" else 10**9
    with background(
        "-m", "ppo_clip", *flags(env="toys:Marked-v0", total_timesteps=total, run_dir="run", workers=3)
    ) as p:
        wait_for_rows("run", 1)
        if ending == "error":
            Path("break").touch()
        elif ending == "SIGINT":
            os.killpg(p.pid, signal.SIGINT)  # as from a terminal
        elif ending != "finish":
            p.send_signal(getattr(signal, ending))
        p.communicate(timeout=60)
    assert (p.returncode == 0) == (ending == "finish")
    assert len(list(Path().glob("closed-*"))) == 4 and not list(Path().glob("open-*"))


def test_a_run_under_nohup_outlives_its_terminal():
    nohup = "import signal, ppo_clip; signal.signal(signal.SIGHUP, signal.SIG_IGN); ppo_clip.main()"
    with background("-c", nohup, *flags(env="toys:Drift-v0", total_timesteps=10**9, run_dir="run")) as p:
        wait_for_rows("run", 1)
        p.send_signal(signal.SIGHUP)
        wait_for_rows("run", len(table("run/progress.csv")) + 3)
        assert p.poll() is None


class Threaded(toys.Drift):
    """Its library starts one thread for all envs, which a fork would leave behind."""

    pool = None

    def step(self, action):
        Threaded.pool = Threaded.pool or ThreadPoolExecutor(1)
        return Threaded.pool.submit(super().step, action).result(timeout=20)


def test_an_env_whose_library_starts_a_thread():
    run = train(ppo_clip, env=toys.register(Threaded, limit=10), workers=2)
    Threaded.pool.shutdown()
    assert weights(run).equal(weights(train(ppo_clip)))


def test_an_env_that_can_exist_once(capsys):
    licences = [1]

    def make():
        licences.pop()
        return toys.Drift()

    run = train(ppo_clip, env=toys.register(make, limit=10), num_envs=1, workers=2)
    licences.append(1)
    command("closer_look.evaluate", run)
    assert "30 episodes" in capsys.readouterr().out
    assert load(run, env=toys.Drift()).act(np.zeros(1)).shape == (1,)


class Differentiable(toys.Drift):
    x_torch = torch.zeros(1)

    def step(self, action):
        x = self.x_torch.clone().requires_grad_()
        (slope,) = torch.autograd.grad((x - torch.as_tensor(action)).square().sum(), x)
        self.x_torch = (x - 0.1 * slope).detach()
        return super().step(action)


def test_an_env_that_calls_autograd():
    run = train(ppo_clip, env=toys.register(Differentiable, limit=10), workers=2)
    assert weights(run).equal(weights(train(ppo_clip)))


def broken(**methods):
    return toys.register(type("Broken", (toys.Chain,), methods))


@pytest.mark.parametrize(
    "methods, cause",
    [
        ({"reset": lambda self: (np.zeros(2), {})}, "unexpected keyword argument 'seed'"),
        ({"reset": lambda self, **given: toys.Chain.reset(self, **given)[0]}, "and info"),
        ({"step": lambda self, a: (np.zeros(2), 0.0, False, {})}, "expected 5, got 4"),
        ({"step": lambda self, a: (np.zeros(2), np.ones(2), False, False, {})}, "one number"),
        ({"step": lambda self, a: (np.zeros(1), 0.0, False, False, {})}, "observation"),
        ({"__init__": lambda self: next(iter([]))}, "test_simulators.py:"),
    ],
    ids=["no seed", "no info", "old step", "two rewards", "short observation", "constructor"],
)
def test_a_broken_env_is_refused_with_its_cause(methods, cause, capfd):
    assert cause in refusal("ppo_clip", *flags(env=broken(**methods), workers=2)) and not capfd.readouterr().err


def test_a_schedulers_variables_are_ignored(monkeypatch):
    alone = train(ppo_clip)
    for name, value in {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "x", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    python("-m", "ppo_clip", *flags(env="toys:Drift-v0", run_dir="run"), env=os.environ | ENVIRON)
    assert weights("run").equal(weights(alone))


def test_a_copy_of_two_files_says_what_torchrun_needs():
    for name in "ppo_clip.py", "common.py":
        shutil.copy(ROOT / name, ".")
    environ = os.environ | {"PYTHONPATH": "", "TORCHELASTIC_RUN_ID": "none"}
    done = subprocess.run([sys.executable, "ppo_clip.py"], env=environ, capture_output=True, text=True)
    assert done.returncode == 1 and "pip install" in done.stderr and done.stderr.count("\n") == 1


def train_with_workers(seed):
    return train(ppo_clip, seed=seed, workers=2)


def test_train_works_in_a_pool_and_says_why_not_in_a_thread():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert weights(pool.apply(train_with_workers, [3])).equal(weights(train(ppo_clip, seed=3)))
    with ThreadPoolExecutor(1) as threads, pytest.raises(RunError, match="use a process"):
        threads.submit(train, ppo_clip).result()


def test_the_first_line_comes_before_the_warm_up(capsys):
    printed = []
    train(ppo_clip, env=toys.register(reward=lambda a, t: printed.append(capsys.readouterr().out) or 1.0))
    assert printed[4].startswith("Starting")  # after one trial step of each env
