"""Extending a run, giving its command again, and starting a new run from it."""

import errno
import fcntl
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import toys
from helpers import column, command, contents, flags, interrupt, refusal, saved, train, weights

import common
import ppo_clip
import ppo_penalty
import trpo
from closer_look import load


def has_whole_logs(run, total):
    steps = column(run, "global_step"), column(run, "global_step", "episodes.csv")
    return steps == (list(range(64, total + 1, 64)), list(range(1, total + 1)))


@pytest.mark.parametrize("finished", [False, True])
def test_a_run_is_extended(script, finished, monkeypatch):
    if finished:
        train(script, env="Bandit-v0", run_dir="run")
    else:
        interrupt(script, monkeypatch, after=128, env="Bandit-v0", run_dir="run")
    command(script.__name__, "--resume", "run", "--total-timesteps", 384)
    assert has_whole_logs("run", 384) and column("run", "charts/learning_rate")[3] == pytest.approx(0.0005)
    assert json.loads(Path("run/config.json").read_text())["total_timesteps"] == 384 == load("run").args.total_timesteps


def test_a_run_is_extended_to_the_default_length(monkeypatch):
    run = train(ppo_clip)
    monkeypatch.setattr(ppo_clip, "update", lambda *_: exit())
    with pytest.raises(SystemExit):
        ppo_clip.train(ppo_clip.Args(resume=run, total_timesteps=ppo_clip.Args.total_timesteps))
    assert saved(run)["args"]["total_timesteps"] == ppo_clip.Args.total_timesteps


def test_a_run_is_not_cut_to_less_than_it_has_done():
    assert "--total-timesteps" in refusal("ppo_clip", "--resume", train(ppo_clip), "--total-timesteps", 100)


@pytest.mark.parametrize("lost", [[], ["checkpoint.pt"], ["checkpoint.pt", "progress.csv", "episodes.csv"]])
def test_the_same_command_again_carries_on(script, lost, monkeypatch, capsys):
    interrupt(script, monkeypatch, after=128, env="Bandit-v0", run_dir="run")
    for name in lost:
        Path("run", name).unlink()
    for other in {"seed": 2}, {"total_timesteps": 256}, {"actor_size": 9}:
        named = refusal(script.__name__, *flags(env="Bandit-v0", run_dir="run", **other))
        assert named.endswith(": --" + next(iter(other)).replace("_", "-"))
    command(script.__name__, *flags(env="Bandit-v0", run_dir="./run/", workers=2))
    assert f"Resuming at step {0 if lost else 128}" in capsys.readouterr().out and has_whole_logs("run", 192)


def test_a_new_run_starts_from_anothers_weights_and_normalisers(script):
    source = train(ppo_penalty, env="FarDrift-v0", learning_rate=0.01)
    before, other_env = contents(source), toys.register(toys.Drift, limit=7, centre=1000.0)
    run = train(script, env=other_env, init_from=source, keep_every=1, gamma=0.5, num_envs=2)
    first = torch.load(run / "checkpoints" / "0000000000.pt")
    for name, weight in first["agent"].items():
        assert weight.equal(saved(source)["agent"][name])
    assert first["normalizers"][0]["mean"] == pytest.approx(saved(source)["normalizers"][0]["mean"], abs=0.1)
    assert not first["optimizer"]["state"] and column(run, "global_step")[0] == 32 and contents(source) == before


def test_init_from_yields_to_flags_and_needs_no_critic_but_refuses_other_sizes():
    source = train(trpo, estimator="single-path")
    run = train(ppo_penalty, init_from=source, init_log_std=0.5, learning_rate=0)
    assert saved(run)["agent"]["log_std"] == 0.5
    assert saved(run)["agent"]["actor.0.weight"].equal(saved(source)["agent"]["actor.0.weight"])
    assert column(train(ppo_penalty, init_from=run, beta=3, adapt_beta=False), "charts/beta") == [3, 3, 3]
    assert "does not fit" in refusal("ppo_clip", *flags(init_from=source, env="CartPole-v1"))
    assert "nowhere" in refusal("ppo_clip", *flags(init_from="nowhere"))


@pytest.mark.parametrize("theirs, ours", [({"norm_actor": False}, {}), ({}, {"paper": True})])
def test_init_from_builds_the_policy_as_the_other_run_did(script, theirs, ours):
    source = train(ppo_clip, actor_size=64, **theirs)
    settings = {"env": "Drift-v0", "num_envs": 2, "num_steps": 16, "total_timesteps": 1, "workers": 1, "keep_every": 1}
    run = script.train(script.Args(init_from=source, critic_size=8, **settings, **ours))
    first = load(run / "checkpoints" / "0000000000.pt")
    obs = torch.randn(5, *first.obs_space.shape)
    assert first.agent(obs).mean.equal(load(source).agent(obs).mean)


@pytest.mark.parametrize("norm_critic", [False, True])
def test_init_from_into_a_shared_network_keeps_the_policy_and_says_what_is_new(norm_critic, capsys):
    source = train(ppo_clip, norm_critic=norm_critic)
    run = train(ppo_clip, init_from=source, shared_network=True, learning_rate=0)
    for name, weight in saved(source)["agent"].items():
        assert name.startswith("critic") or weight.equal(saved(run)["agent"][name])
    assert ("critic.6.weight is not taken" in capsys.readouterr().out) != norm_critic


def test_env_kwargs_reach_the_env_in_training_resuming_and_evaluating(capsys):
    kwargs = json.dumps({"centre": 50.0, "max_episode_steps": 3})
    command("ppo_clip", *flags(env_kwargs=kwargs, run_dir="run", workers=2))
    command("ppo_clip", "--resume", "run", "--total-timesteps", 256)
    assert set(column("run", "length", "episodes.csv")) == {3}
    assert load("run").normalize.mean.item() == pytest.approx(50, abs=1)
    command("closer_look.evaluate", "run", "--json")
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (result["mean_length"], result["capped_episodes"]) == (3, 0)


def test_logs_saved_by_a_spreadsheet_keep_their_rows(monkeypatch):
    interrupt(ppo_clip, monkeypatch, after=128, env="Bandit-v0", run_dir="run")
    for log in Path("run").glob("*.csv"):
        log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n"))
    command("ppo_clip", "--resume", "run")
    assert has_whole_logs("run", 192)


def test_a_resume_that_starts_slowly_leaves_alone_what_another_has_finished(monkeypatch):
    interrupt(ppo_clip, monkeypatch, after=64, run_dir="run")
    make_optimizer, finished = ppo_clip.make_optimizer, {}

    def meanwhile(*given):
        monkeypatch.setattr(ppo_clip, "make_optimizer", make_optimizer)
        command("ppo_clip", "--resume", "run")
        finished.update(contents("run"))
        return make_optimizer(*given)

    monkeypatch.setattr(ppo_clip, "make_optimizer", meanwhile)
    with pytest.raises(common.RunError, match="has moved on"):
        ppo_clip.train(ppo_clip.Args(resume="run"))
    assert contents("run") == finished and saved("run")["global_step"] == 192


@pytest.mark.parametrize("reused", [False, True])
def test_a_directory_that_is_moved_stops_its_run_whole(reused, monkeypatch):
    def moves(agent, optimizer, batch, args, progress, update=ppo_clip.update):
        if progress and not Path("moved").exists():
            Path("run").rename("moved")
            if reused:
                Path("run").mkdir()
        return update(agent, optimizer, batch, args, progress)

    monkeypatch.setattr(ppo_clip, "update", moves)
    with pytest.raises(SystemExit, match="was moved" if reused else "No such file"):
        command("ppo_clip", *flags(env="Bandit-v0", run_dir="run"))
    command("ppo_clip", "--resume", "moved")
    assert not list(Path("run").glob("*")) and has_whole_logs("moved", 192)


def test_an_env_may_change_the_working_directory(tmp_path):
    (tmp_path / "away").mkdir()
    train(ppo_clip, env=toys.register(lambda: os.chdir(tmp_path / "away") or toys.Bandit()), run_dir="run")
    assert has_whole_logs(tmp_path / "run", 192) and saved(tmp_path / "run")["global_step"] == 192


def test_a_file_system_with_no_locks(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert saved(train(ppo_clip))["global_step"] == 192


@pytest.mark.parametrize("failing", range(3))
def test_a_reader_may_hold_the_checkpoint_open_for_a_while(failing, monkeypatch):
    unbroken, replace, calls = train(ppo_clip), os.replace, iter(range(99))

    def as_on_windows(*paths):
        if next(calls) == failing:
            raise PermissionError("in use")
        replace(*paths)

    monkeypatch.setattr(os, "replace", as_on_windows)
    assert weights(train(ppo_clip)).equal(weights(unbroken))


def test_a_last_save_that_fails_is_no_success(monkeypatch):
    monkeypatch.setattr(os, "replace", mock.Mock(side_effect=PermissionError("in use")))
    with pytest.raises(SystemExit, match="in use"):
        command("ppo_clip", *flags())
