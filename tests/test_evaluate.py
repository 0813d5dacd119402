import json
import os
import shutil
import sys
import tracemalloc
from ctypes.util import find_library
from pathlib import Path
from unittest import mock

import imageio_ffmpeg
import numpy as np
import pytest
import torch
import toys
from helpers import ENVIRON, column, command, contents, flags, python, refusal, train

import closer_look.watch
import ppo_clip
from closer_look import load


def evaluate(capsys, *words):
    capsys.readouterr()
    command("closer_look.evaluate", *words, "--json")
    return json.loads(capsys.readouterr().out)


def test_a_saved_agent_scores_what_it_scored_in_training(script, capsys):
    run = train(script, env="FarDrift-v0", num_steps=128, total_timesteps=12_000, learning_rate=0.01, gamma=0.8)
    before, returns = contents(run), column(run, "return", "episodes.csv")
    sampled, mode = evaluate(capsys, run, "--sample", "--episodes", 200), evaluate(capsys, run, "--episodes", 37)
    assert np.mean(returns[:100]) < 3 * np.mean(returns[-100:]) < 0
    assert sampled["mean_return"] == pytest.approx(np.mean(returns[-200:]), abs=0.15)
    assert (sampled["episodes"], mode["episodes"], mode["capped_episodes"]) == (200, 37, 0)
    assert mode == evaluate(capsys, run, "--episodes", 37, "--workers", 1) and contents(run) == before


def test_mode_and_sample_differ(capsys):
    run = train(ppo_clip, env="Bandit-v0", init_log_std=0, learning_rate=0)
    assert evaluate(capsys, run)["std_return"] < 1e-9
    assert evaluate(capsys, run, "--sample", "--episodes", 320)["std_return"] == pytest.approx(1, abs=0.15)


def test_a_new_process_acts_alike_on_raw_observations():
    run = train(ppo_clip, env="FarDrift-v0", learning_rate=0.01)
    trained = load(run)
    obs = trained.normalize.mean + trained.normalize.var**0.5
    assert obs.item() == pytest.approx(1001, abs=1)
    expected = trained.agent(torch.ones(1, 1)).mean.item()
    code = (
        f"import toys, closer_look; a = closer_look.load('{run}'); print(*(a.act([{obs.item()}])[0] for _ in range(2)))"
    )
    assert [float(x) for x in python("-c", code).stdout.split()] == pytest.approx([expected] * 2, rel=1e-4)


def test_rollouts_of_a_checkpoint_leave_its_statistics_alone():
    trained = load(train(ppo_clip))
    with trained.rollout(2, 1) as rollout:
        rollout.collect(trained.agent, 10)
    assert [rollout.normalize.count, rollout.return_stats.count] == [x["count"] for x in trained.saved["normalizers"]]


def test_an_endless_episode_stops_at_a_stated_cap(capsys):
    command("closer_look.evaluate", train(ppo_clip, env="Endless-v0"), "--episodes", 1)
    assert "cap of 10000 steps" in capsys.readouterr().out


def test_several_runs_make_a_table_that_shows_small_returns(capsys):
    runs = train(ppo_clip, env=toys.register(reward=lambda a, t: -1e-8)), train(ppo_clip, env=toys.register())
    capsys.readouterr()
    command("closer_look.evaluate", *runs)
    _, _, tiny, plain, *_ = capsys.readouterr().out.splitlines()
    assert str(runs[0]) in tiny and "| -5e-08 +- " in tiny and str(runs[1]) in plain and "| 5 +- 0.0" in plain


def test_evaluation_keeps_no_batch(capsys):
    seen = toys.Box(0, 1, (500,))
    run = train(ppo_clip, env=toys.register(space=seen, ends=lambda t: (False, t >= 2000)))
    tracemalloc.start()
    try:
        assert evaluate(capsys, run, "--episodes", 4, "--workers", 1)["mean_length"] == 2000
        assert tracemalloc.get_traced_memory()[1] < 8e6  # the observations alone are 32 MB
    finally:
        tracemalloc.stop()


def test_a_run_directory_alone_imports_nothing(capsys, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    Path("their_env.py").write_text("import toys; toys.gym.register('Theirs-v0', toys.Toy)")
    run = train(ppo_clip, env="their_env:Theirs-v0")
    del sys.modules["their_env"], toys.gym.registry["Theirs-v0"]
    assert "--env" in refusal("closer_look.evaluate", run) and "their_env" not in sys.modules
    assert evaluate(capsys, run, "--env", "their_env:Theirs-v0")["mean_return"] == 5

    shutil.copy(ppo_clip.__file__, "theirs.py")
    run = train(ppo_clip)
    expected = evaluate(capsys, run)
    torch.save(torch.load(run / "checkpoint.pt") | {"script": "theirs"}, run / "checkpoint.pt")
    assert "--script" in refusal("closer_look.evaluate", run) and "theirs" not in sys.modules
    assert evaluate(capsys, run, "--script", "theirs.py") == expected
    assert "nowhere.py" in refusal("closer_look.evaluate", run, "--script", "nowhere.py")


needs_egl = pytest.mark.skipif(sys.platform == "linux" and not find_library("EGL"), reason="MuJoCo draws with libEGL")


@pytest.mark.parametrize("env, file", [("Pendulum-v1", "a.gif"), pytest.param("Reacher-v4", "a.mp4", marks=needs_egl)])
def test_a_video_of_two_episodes_needs_no_display(env, file):
    run = train(ppo_clip, env=env, learning_rate=0.1)
    headless = {k: v for k, v in ENVIRON.items() if k not in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")}
    done = python("-m", "closer_look.evaluate", run, "--video", file, "--episodes", 2, "--max-steps", 8, env=headless)
    _, *frames = imageio_ffmpeg.read_frames(file)
    for episode in np.array_split(np.array([np.frombuffer(frame, np.uint8) for frame in frames], int), 2):
        assert episode.mean(1).min() > 10 and (abs(episode[0] - episode[-1]) > 50).sum() > 20
    assert done.stderr == ""


def test_what_stops_a_video_is_named(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    run, drawable = train(ppo_clip), train(ppo_clip, env="CartPole-v1")
    assert "render mode" in refusal("closer_look.evaluate", run, "--video", "a.mp4")
    assert ".mp4 or .gif" in refusal("closer_look.evaluate", drawable, "--video", "a.txt")
    assert "cannot write" in refusal("closer_look.evaluate", drawable, "--video", "nowhere/a.mp4")
    if sys.platform == "linux":
        assert "display" in refusal("closer_look.evaluate", drawable, "--render")
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "nowhere")
    assert "encoder" in refusal("closer_look.evaluate", drawable, "--video", "a.mp4")
    monkeypatch.setattr(closer_look.watch, "find_spec", lambda name: None)
    assert "imageio-ffmpeg" in refusal("closer_look.evaluate", drawable, "--video", "a.mp4")


@needs_egl
def test_the_camera_follows_a_walker():
    Path("far.py").write_text(
        "import gymnasium as gym\n"
        "def make(**kwargs):\n"
        "    env = gym.make('Walker2d-v4', **kwargs).unwrapped\n"
        "    env.init_qpos[0] = 12\n"
        "    return env\n"
        "gym.register('Far-v0', make, max_episode_steps=5)\n"
    )
    python("-m", "ppo_clip", *flags(env="far:Far-v0", run_dir="run"))
    python("-m", "closer_look.evaluate", "run", "--env", "far:Far-v0", "--video", "a.mp4")
    _, frame, *_ = imageio_ffmpeg.read_frames("a.mp4")
    red, green, _ = np.frombuffer(frame, np.uint8).reshape(-1, 3).T.astype(int)
    assert (red > green + 15).sum() > 500  # the walker is brown, and the floor and sky are green and blue


def test_the_window_is_drawn_in_real_time_and_skips_frames_that_are_late(monkeypatch):
    clock, renderer = mock.Mock(**{"monotonic.return_value": 10.0}), mock.Mock()
    monkeypatch.setattr(closer_look.watch, "time", clock)
    for due in 10.25, 9.0:
        closer_look.watch.show(renderer, due)
    clock.sleep.assert_called_once_with(0.25)
    renderer.render.assert_called_once_with("human")
