"""Runs in format 1, which release 0.1.0 (commit 3a801c4) saved into format_1/ after three iterations each.

Beside each run is a JSON file: observations, that release's actions for them, and the γ that the run had reached.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, column, command, contents, flags, refusal, saved, table

from closer_look import load

STORED = ROOT / "tests" / "format_1"


@pytest.fixture(params=sorted(path.stem for path in STORED.glob("*.json")))
def expected(request):
    shutil.copytree(STORED / request.param, "run")
    return json.loads((STORED / f"{request.param}.json").read_text())


def acts_as_it_did(expected):
    trained = load("run")
    np.testing.assert_allclose([trained.act(np.array(x)) for x in expected["obs"]], expected["actions"], atol=1e-6)
    return trained.args.gamma == expected["gamma"]


def test_it_loads_unchanged(expected):
    before = contents("run")
    assert acts_as_it_did(expected)
    command("closer_look.evaluate", "run", "--episodes", 1, "--max-steps", 5)
    command("closer_look.plot", "run", "--y", "losses/kl")
    assert all(load(path).step == int(path.stem) for path in Path("run").glob("checkpoints/*"))
    assert contents("run") == before


def test_it_trains_on_to_its_end_once_upgraded(expected):
    old, rows = saved("run"), table("run/progress.csv")
    assert "closer_look.upgrade" in refusal(old["script"], "--resume", "run")
    for _ in range(2):
        command("closer_look.upgrade", "run")
    assert acts_as_it_did(expected) and torch.load("run/format-1/checkpoint.pt")["format"] == 1
    torch.testing.assert_close(saved("run")["optimizer"]["state"], old["optimizer"]["state"])
    command(old["script"], *flags(env=old["env_id"], init_from="run", actor_size=4, critic_size=4, total_timesteps=1))

    command(old["script"], "--resume", "run")
    now = table("run/progress.csv")
    assert saved("run")["global_step"] == int(now[-1]["global_step"]) >= old["args"]["total_timesteps"]
    assert all(row.items() <= again.items() for row, again in zip(rows, now, strict=False)) and len(now) > len(rows)
    assert all(None not in row and None not in row.values() for row in now)
    assert all(0 <= d < 10 for d in column("run", "losses/kl"))


def test_delta_and_the_damping_keep_the_values_that_acted():
    args = load(STORED / "trpo_wide").args
    assert (args.max_kl, args.cg_damping, args.max_grad_norm) == pytest.approx((8 * 0.006, 8 * 0.06, 0))


def test_a_sigma_under_the_floor_keeps_the_value_that_acted():
    old = saved(STORED / "trpo_wide")
    old["agent"]["log_std"][:2] = torch.tensor([-3.0, -0.25])
    torch.save(old, "low.pt")
    assert load("low.pt").agent.log_std[:2].tolist() == pytest.approx([old["args"]["min_log_std"], -0.25])


@pytest.mark.parametrize("failing", range(6))
def test_a_failed_upgrade_leaves_the_run_as_it_was(failing, monkeypatch):
    shutil.copytree(STORED / "trpo_wide", "run")
    before, replace, calls = contents("run"), os.replace, iter(range(99))

    def disk_full(*paths):
        if next(calls) == failing:
            raise OSError("no space")
        replace(*paths)

    monkeypatch.setattr(os, "replace", disk_full)
    with pytest.raises(SystemExit, match="no space"):
        command("closer_look.upgrade", "run")
    assert {path: data for path, data in contents("run").items() if "format-1" not in path.parts} == before
    command("closer_look.upgrade", "run")
    assert saved("run")["format"] == 2
