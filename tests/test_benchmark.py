import shutil
from concurrent.futures import Executor, Future
from contextlib import closing, redirect_stdout
from io import StringIO
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from helpers import column, command, edited_copy, refusal, table, wait_for
from torch import nn

import common
import ppo_clip
from closer_look.benchmark import returns, speed, turns
from closer_look.script import load_script
from common import RunError

SMALL = "--num-envs 4 --num-steps 16"
JOB = "closer_look.benchmark", "returns", "--total-timesteps", 192, "--jobs", 1, "--out", "out"


@pytest.fixture
def calls(monkeypatch):
    """The commands that the returns job gives, which are run in this process and in its main thread."""
    given = []

    class AtOnce(Executor):
        def submit(self, function, *arguments):
            (future := Future()).set_result(function(*arguments))
            return future

    def python(program, *words):
        given.append((Path(program).name, *map(str, words)))
        with redirect_stdout(StringIO()) as printed:
            command(load_script("", program).__name__ if program.endswith(".py") else program, *words)
        return printed.getvalue()

    monkeypatch.setattr(returns, "python", python)
    monkeypatch.setattr(returns, "ThreadPoolExecutor", lambda jobs: AtOnce())
    return given


def test_returns_are_tabulated_and_an_interrupted_job_carries_on(calls, capsys):
    words = *JOB, "--scripts", f"trpo.py {SMALL}", "--envs", "Drift-v0", "--seeds", 1, 2, 1
    command(*words)
    first, (one, two) = table("out/returns.csv"), sorted(Path("out").glob("run_*"))
    episodes = column(one, "return", "episodes.csv")
    assert float(first[0]["training_return"]) == pytest.approx(sum(episodes) / len(episodes), rel=1e-5)
    assert [row["seed"] for row in first] == ["1", "2"] and Path("out/curves.png").exists()

    (two / "score.json").unlink()
    calls.clear()
    command(*words)
    assert [(call[0], str(two) in call) for call in calls] == [("trpo.py", True), ("closer_look.evaluate", True)]
    assert table("out/returns.csv") == first and "Reusing 2 of 2 runs" in capsys.readouterr().out


def test_an_edited_script_is_trained_again_under_its_label(calls, capsys):
    words = *JOB, "--scripts", f"mine.py {SMALL}", "--labels", "idea", "--envs", "Drift-v0", "--seeds", 1
    shutil.copy(ppo_clip.__file__, "mine.py")
    command(*words)
    (before,) = table("out/returns.csv")
    edited_copy(ppo_clip, "mine.py", ("(-objective).backward()", "objective.backward()"))
    command(*words)
    (after,) = table("out/returns.csv")
    assert before["script"] == "idea" and after["mode_return"] != before["mode_return"]
    assert capsys.readouterr().out.count("Reusing 0 of 1 runs") == 2


def test_many_flags_and_no_finished_episode_still_make_a_table(calls):
    entry = f"ppo_clip {SMALL} " + "--learning-rate 0.001 " * 20 + """--env-kwargs '{"max_episode_steps": 500}'"""
    command(*JOB, "--scripts", entry, "--envs", "Endless-v0", "--seeds", 1)
    assert "| 500 (nan)" in Path("out/returns.md").read_text()


def test_a_failed_run_is_reported_and_not_left_out():
    words = "returns", "--scripts", "trpo", "--envs", "Nope-v0", "--seeds", 1
    assert "cannot make env 'Nope-v0'" in refusal("closer_look.benchmark", *words)


@pytest.mark.parametrize(
    "entry, cause", [("trpo --seed 7", "--seed"), ("trpo --env=A-v0", "--env"), ("", "empty"), ("gone.py", "no file")]
)
def test_an_entry_that_would_mislabel_its_runs_is_refused_before_any_training(entry, cause, calls):
    assert cause in refusal("closer_look.benchmark", "returns", "--scripts", "ppo_clip", entry) and not calls


def test_programs_take_turns_and_each_script_is_compared_with_its_peer(monkeypatch, capsys):
    rates, order = {"bare": 50, "ppo_clip": 50, "ppo_penalty": 40, "trpo": 60, "sb3_ppo": 20, "sb3_trpo": 10}, []

    class Timed:
        def __init__(self, folder, *words):
            program, self.peak_mb = folder.name[:-1], 300
            self.start_up = self.close = lambda: None
            self.begin_turn = lambda: order.append(program)
            # In one of the three turns, the machine stalls ppo_clip.
            self.end_turn = iter([1 if program == "ppo_clip" else rates[program], *[rates[program]] * 2]).__next__

    monkeypatch.setattr(speed, "Timed", Timed)
    monkeypatch.setattr(speed, "find_spec", bool)
    monkeypatch.setattr(speed, "WORKERS", 2)
    for _ in range(2):
        command("closer_look.benchmark", "speed", "--cases", "paper", "--turns", 3, "--out", "out")
    text = " ".join(Path("out/speed.md").read_text().split())
    assert "| ppo_clip | 50 | 20 | 2.50x | 50% | 300 |" in text and "| trpo | 60 | 10 | 6.00x | 60% |" in text
    assert order == ["bare", *rates] * 3 and capsys.readouterr().out.count("Reusing") == 1


def test_a_rate_leaves_out_the_iteration_that_the_pause_fell_in():
    assert turns.rate([]) is turns.rate([(100, 50.0)]) is turns.rate([(100, 50.0), (110, 50.5)]) is None
    assert turns.rate([(100, 50.0), (110, 50.5), (140, 52.0)]) == 20


def test_on_the_same_work_a_script_has_the_peers_networks_and_batch(script, monkeypatch):
    given = []
    monkeypatch.setattr("sys.argv", speed.command(script.__name__, "CartPole-v1", speed.SAME))
    common.command_line(given.append, script.Args)
    (args,) = given
    agent = script.Agent(4, gym.spaces.Discrete(2), args)
    for network, outputs in (agent.actor, 2), (agent.critic, 1):
        assert [getattr(layer, "out_features", type(layer)) for layer in network] == [64, nn.Tanh, 64, nn.Tanh, outputs]
    assert speed.SAME.items() <= vars(args).items()


@pytest.mark.parametrize("program", ["trpo", "bare"])
def test_a_program_runs_only_in_its_turns(program):
    with closing(turns.Timed(Path("timed"), *speed.command(program, "CartPole-v1", speed.SAME))) as timed:
        timed.start_up()
        timed.begin_turn()
        assert timed.end_turn() > 0
        wait_for(lambda: psutil.Process(timed.process.pid).status() == psutil.STATUS_STOPPED)
    assert timed.peak_mb > 0 and not psutil.pid_exists(timed.process.pid)


def test_a_program_that_cannot_be_timed_says_why():
    with (
        closing(turns.Timed(Path("timed"), *speed.command("bare", "Nope-v0", {}))) as timed,
        pytest.raises(RunError, match="cannot make env 'Nope-v0'"),
    ):
        timed.start_up()


def test_a_program_that_dies_between_turns_is_named():
    with closing(turns.Timed(Path("timed"), *speed.command("bare", "CartPole-v1", {}))) as timed:
        timed.start_up()
        timed.process.kill()
        with pytest.raises(RunError, match="bare --env CartPole-v1"):
            timed.begin_turn()
            timed.end_turn()
