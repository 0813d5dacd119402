import json
from contextlib import ExitStack
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
from helpers import column, command, refusal, table
from torch import nn

from closer_look.benchmark import processes, returns, speed, timed
from common import RunError


@pytest.fixture
def calls(monkeypatch, capsys):
    """The commands that the returns job gives, which are run in this process."""
    given = []

    def python(module, *words):
        given.append((module, *map(str, words)))
        capsys.readouterr()
        command(module, *words)
        return capsys.readouterr().out

    monkeypatch.setattr(returns, "python", python)
    return given


def test_returns_are_tabulated_and_an_interrupted_job_carries_on(calls):
    words = "returns", "--scripts", "trpo.py --num-envs 4 --num-steps 16", "--total-timesteps", 192
    words += "--envs", "Drift-v0", "--seeds", 1, 2, 1, "--jobs", 1
    command("closer_look.benchmark", *words, "--out", "out")
    first, (one, two) = table("out/returns.csv"), sorted(Path("out").glob("run_*"))
    episodes = column(one, "return", "episodes.csv")
    assert float(first[0]["training_return"]) == pytest.approx(sum(episodes) / len(episodes), rel=1e-5)
    assert [row["seed"] for row in first] == ["1", "2"] and Path("out/curves.png").exists()

    (two / "score.json").unlink()
    calls.clear()
    command("closer_look.benchmark", *words, "--out", "out")
    assert [call[:2] for call in calls] == [("trpo", "--resume"), ("closer_look.evaluate", str(two))]
    assert table("out/returns.csv") == first


def test_a_failed_run_is_reported_and_not_left_out():
    words = "returns", "--scripts", "trpo", "--envs", "Nope-v0", "--seeds", 1
    assert "cannot make env 'Nope-v0'" in refusal("closer_look.benchmark", *words)


@pytest.mark.parametrize("entry, cause", [("trpo --seed 7", "--seed"), ("trpo --env=A-v0", "--env"), ("", "empty")])
def test_an_entry_that_would_mislabel_its_runs_is_refused_before_any_training(entry, cause, calls):
    assert cause in refusal("closer_look.benchmark", "returns", "--scripts", "ppo_clip", entry) and not calls


def test_programs_take_turns_and_each_script_is_compared_with_its_peer(monkeypatch):
    rates, turns = {"bare": 50, "ppo_clip": 50, "ppo_penalty": 40, "trpo": 60, "sb3_ppo": 20, "sb3_trpo": 10}, []

    class Process(ExitStack):
        def __init__(self, module, program, *words):
            super().__init__()
            self.tell = lambda: turns.append(program)
            # The 0 of start-up, then three turns. In one of them, the machine stalls ppo_clip.
            self.listen = iter([0, 1 if program == "ppo_clip" else rates[program], *[rates[program]] * 2]).__next__
            self.finish = lambda: "300"

    monkeypatch.setattr(speed, "Process", Process)
    monkeypatch.setattr(speed, "find_spec", bool)
    monkeypatch.setattr(speed, "CORES", 2)
    for _ in range(2):
        command("closer_look.benchmark", "speed", "--cases", "paper", "--turns", 3, "--out", "out")
    text = Path("out/speed.md").read_text()
    assert "| ppo_clip | 50 | 20 | 2.50x | 50% | 300 |" in text and "| trpo | 60 | 10 | 6.00x | 60% |" in text
    assert turns == ["bare", *rates] * 3


def test_the_stopwatch_leaves_out_start_up_and_the_wait_for_a_turn(monkeypatch, capsys):
    monkeypatch.setattr(timed, "time", SimpleNamespace(perf_counter=iter([100, 100.5, 104, 200, 202]).__next__))
    monkeypatch.setattr("sys.stdin", StringIO("\n\n"))
    watch = timed.Stopwatch()
    for steps in 10, 20, 30:
        watch.lap(steps)
    with pytest.raises(timed.TimeIsUp):
        watch.lap(50)
    assert capsys.readouterr().out.split() == ["0.0", "5.0", "10.0"]


def test_on_the_same_work_a_script_has_the_peers_networks_and_batch(script, monkeypatch):
    given = []
    monkeypatch.setattr(script, "train", given.append)
    timed.ours(script.__name__, "CartPole-v1", timed.Stopwatch(), speed.SAME)
    (args,) = given
    agent = script.Agent(4, gym.spaces.Discrete(2), args)
    for network, outputs in (agent.actor, 2), (agent.critic, 1):
        assert [getattr(layer, "out_features", type(layer)) for layer in network] == [64, nn.Tanh, 64, nn.Tanh, outputs]
    assert speed.SAME.items() <= vars(args).items()


@pytest.mark.parametrize("program", ["trpo", "bare"])
def test_a_program_can_be_timed_in_its_own_process(program):
    with processes.Process("closer_look.benchmark.timed", program, "CartPole-v1", json.dumps(speed.SAME)) as process:
        assert float(process.listen()) == 0
        process.tell()
        assert float(process.listen()) > 0 and float(process.finish()) > 0


def test_a_program_that_cannot_be_timed_says_why():
    with (
        processes.Process("closer_look.benchmark.timed", "bare", "Nope-v0", "{}") as process,
        pytest.raises(RunError, match="cannot make env 'Nope-v0'"),
    ):
        process.listen()


def test_a_program_that_dies_between_turns_is_named():
    with processes.Process("closer_look.benchmark.timed", "bare", "CartPole-v1", "{}") as process:
        process.listen()
        process.kill()
        process.wait()
        process.tell()
        with pytest.raises(RunError, match="bare CartPole-v1"):
            process.listen()
