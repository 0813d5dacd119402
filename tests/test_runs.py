"""The run directory: what it holds, and that nothing in it is ever lost."""

import json
import os
import signal
import time
import tracemalloc
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from helpers import (
    background,
    column,
    command,
    flags,
    interrupt,
    refusal,
    saved,
    soon,
    tiny,
    train,
    wait_for,
    wait_for_rows,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import common
import ppo_clip
import ppo_penalty


def test_what_a_run_directory_holds(script):
    run = train(script, env="toys:Drift-v0", seed=np.int64(3), run_dir=Path("a/b"), gamma=np.float64(0.9))
    assert sorted(os.listdir(run)) == ["checkpoint.pt", "config.json", "episodes.csv", "progress.csv"]
    config = json.loads((run / "config.json").read_text())
    given = asdict(tiny(script, env="toys:Drift-v0", seed=3, run_dir="a/b", gamma=0.9))
    from_the_env = {"max_kl": 0.006, "cg_damping": 0.06} if "max_kl" in given else {}
    assert config.items() >= (given | from_the_env).items()
    assert (config["script"], config["env_id"], config["versions"]["numpy"]) == (
        script.__name__,
        "Drift-v0",
        np.__version__,
    )
    assert column(run, "global_step") == [64, 128, 192] and saved(run)["format"] == 2
    returns = column(run, "return", "episodes.csv")
    assert column(run, "charts/episodic_return")[-1] == pytest.approx(np.mean(returns)) and len(returns) == 16


def test_names_are_only_text_in_the_path(tmp_path):
    toys.gym.register("space/Deep-v0", toys.Toy)
    runs = {train(ppo_clip, env="toys:space/Deep-v0", exp_name="../../up") for _ in range(2)}
    assert len(runs) == 2 and {run.resolve().parent for run in runs} == {tmp_path.resolve() / "runs"}


def test_keep_every_includes_the_untrained_agent(script):
    run = train(script, keep_every=2, total_timesteps=320)
    kept = sorted((run / "checkpoints").iterdir())
    assert [int(path.stem) for path in kept] == [torch.load(path)["global_step"] for path in kept] == [0, 128, 256]


def test_an_interrupt_saves_a_whole_iteration(script, monkeypatch):
    interrupt(script, monkeypatch, after=128, run_dir="run")
    whole = torch.load(train(script, keep_every=2) / "checkpoints" / "0000000128.pt")
    torch.testing.assert_close(saved("run")["agent"], whole["agent"], rtol=0, atol=0)
    torch.testing.assert_close(saved("run")["optimizer"]["state"], whole["optimizer"]["state"], rtol=0, atol=0)


def test_resume_restores_everything(script, monkeypatch):
    """In an env with no state of its own, a resumed run is the uninterrupted one, if both draw the same noise."""
    collect = common.Rollout.collect

    def seeded_by_the_step(rollout, *given, **named):
        torch.manual_seed(rollout.steps)
        return collect(rollout, *given, **named)

    monkeypatch.setattr(common.Rollout, "collect", seeded_by_the_step)
    env = toys.register(obs=lambda t: t + 1.0, reward=lambda a, t: float(a * t), ends=lambda t: (t == 4, False))
    interrupt(script, monkeypatch, after=128, env=env, total_timesteps=320, run_dir="run")
    unbroken = train(script, env=env, total_timesteps=320)
    command(script.__name__, "--resume", "run", "--workers", 2, "--device", "cpu")
    assert weights("run").equal(weights(unbroken))
    assert Path("run/episodes.csv").read_text() == (unbroken / "episodes.csv").read_text()
    for name in "charts/learning_rate", "charts/episodic_return", "losses/kl":
        assert column("run", name) == column(unbroken, name)


def test_resumed_episodes_have_fresh_seeds(monkeypatch):
    seeds, reset = [], toys.Drift.reset
    monkeypatch.setattr(toys.Drift, "reset", lambda self, **given: seeds.append(given["seed"]) or reset(self, **given))
    interrupt(ppo_clip, monkeypatch, after=64, run_dir="run")
    before = {*seeds}
    command("ppo_clip", "--resume", "run", "--workers", 1)
    assert len({*seeds} - before) == 4


def test_a_failed_write_leaves_the_last_checkpoint(monkeypatch):
    interrupt(ppo_clip, monkeypatch, after=64, run_dir="run")
    before = weights("run")

    def disk_full(state, path):
        path.write_bytes(b"half")
        raise OSError("no space")

    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises((OSError, common.RunError), match="no space"):
        ppo_clip.train(ppo_clip.Args(resume="run"))
    assert weights("run").equal(before)


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name
)
def test_a_signal_loses_no_row_and_repeats_none(number):
    with background(
        "-m", "ppo_penalty", *flags(env="toys:Bandit-v0", total_timesteps=10**9, run_dir="run", workers=2, keep_every=7)
    ) as process:
        wait_for_rows("run", 10)
        os.killpg(process.pid, number)
        time.sleep(0.01)
        os.killpg(process.pid, number)
        process.communicate(timeout=60)
    assert process.returncode != 0 and saved("run")["iteration"] >= 9
    for name in "progress.csv", "episodes.csv":
        with open(f"run/{name}", "a") as file:
            file.write("99999,1.")  # as if cut off in mid-write
    total = soon("run")
    ppo_penalty.train(ppo_penalty.Args(resume="run", workers=1, total_timesteps=total))
    assert column("run", "global_step") == list(range(64, total + 1, 64))
    assert column("run", "global_step", "episodes.csv") == list(range(1, total + 1))
    assert len(os.listdir("run/checkpoints")) == total // 64 // 7 + 1


def test_a_live_run_saves_as_it_goes_and_cannot_be_resumed_twice():
    with background("-m", "ppo_clip", *flags(env="CartPole-v1", total_timesteps=10**9, run_dir="run")):
        wait_for_rows("run", 1)
        with pytest.raises(common.RunError, match="another process"):
            ppo_clip.train(ppo_clip.Args(resume="run"))
        wait_for(lambda: saved("run")["global_step"] > 0)


def test_a_finished_run_resumes_to_no_change(script):
    run = train(script)
    before, rows = weights(run), (run / "progress.csv").read_text()
    command(script.__name__, "--resume", run)
    assert weights(run).equal(before) and (run / "progress.csv").read_text() == rows


def test_tensorboard_has_cleanrls_tags(script):
    run = train(script, tensorboard=True)
    events = EventAccumulator(str(run)).Reload()
    for tag in "charts/episodic_return", "charts/SPS", "losses/value_loss", "losses/entropy", "losses/approx_kl":
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(column(run, tag), rel=1e-5)


def test_missing_tensorboard_says_what_to_install(monkeypatch):
    monkeypatch.setattr(common.util, "find_spec", lambda name: None)
    assert "pip install tensorboard" in refusal("ppo_clip", "--tensorboard")


def test_memory_does_not_grow_with_the_run(monkeypatch):
    sizes, log = [], common.Run.log
    monkeypatch.setattr(
        common.Run, "log", lambda *given: log(*given) or sizes.append(tracemalloc.get_traced_memory()[0])
    )
    tracemalloc.start()
    try:
        train(ppo_clip, env="Bandit-v0", num_steps=64, total_timesteps=256 * 24, update_epochs=1)
    finally:
        tracemalloc.stop()
    assert min(sizes[-4:]) - max(sizes[4:8]) < 100_000  # keeping the episodes would add 400,000 bytes
