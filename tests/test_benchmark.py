import re
import shutil
from concurrent.futures import Executor, Future
from contextlib import closing, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import toys
from helpers import column, command, edited_copy, refusal, table, wait_for, weights
from torch import nn

import common
import ppo_clip
from closer_look.benchmark import paper, race, record, returns, scores, speed, tricks, turns
from closer_look.benchmark.entries import Entry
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

    monkeypatch.setattr(record, "python", python)
    monkeypatch.setattr(record, "ThreadPoolExecutor", lambda jobs: AtOnce())
    return given


def test_returns_are_tabulated_and_an_interrupted_job_carries_on(calls, capsys):
    words = *JOB, "--scripts", f"trpo.py {SMALL}", "--envs", "Drift-v0", "--seeds", 1, 2, 1
    command(*words)
    first, (one, two) = table("out/returns.csv"), sorted(Path("out").glob("run_*"))
    episodes = column(one, "return", "episodes.csv")
    assert float(first[0]["training_return"]) == pytest.approx(sum(episodes) / len(episodes), rel=1e-5)
    assert [row["seed"] for row in first] == ["1", "2"] and Path("out/curves.png").exists()

    finished = record.read(Path("out/record.jsonl"))[one.name]
    Path("out/record.jsonl").unlink()
    record.add(Path("out/record.jsonl"), finished)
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
    assert re.findall(r"\| (500|nan) ", Path("out/returns.md").read_text()) == ["500", "nan"]


def test_a_run_that_diverges_counts_as_it_last_stood_and_is_named():
    edited_copy(ppo_clip, "mine.py", ("(-objective).backward()", "(objective / (progress == 0)).backward()"))
    command(*JOB, "--scripts", f"mine.py {SMALL}", "--labels", "wild", "--envs", "CartPole-v1", "--seeds", 1)
    assert "before that: wild on CartPole-v1 with seed 1." in Path("out/returns.md").read_text()
    assert float(table("out/returns.csv")[0]["mode_return"]) > 5


def test_a_failed_run_is_reported_and_not_left_out():
    words = "returns", "--scripts", "trpo", "--envs", "Nope-v0", "--seeds", 1
    assert "cannot make env 'Nope-v0'" in refusal("closer_look.benchmark", *words)


@pytest.mark.parametrize(
    "entry, cause", [("trpo --seed 7", "--seed"), ("trpo --env=A-v0", "--env"), ("", "empty"), ("gone.py", "no file")]
)
def test_an_entry_that_would_mislabel_its_runs_is_refused_before_any_training(entry, cause, calls):
    assert cause in refusal("closer_look.benchmark", "returns", "--scripts", "ppo_clip", entry) and not calls


def test_a_new_machine_needs_only_the_record_and_a_comment_spoils_no_run(calls):
    words = *JOB, "--scripts", f"mine.py {SMALL}", "--envs", "Drift-v0", "--seeds", 1, "--record", "kept.jsonl"
    shutil.copy(ppo_clip.__file__, "mine.py")
    command(*words)
    before = Path("out/returns.md").read_text(), table("out/curves.csv")
    shutil.rmtree("out")
    calls.clear()
    edited_copy(ppo_clip, "mine.py", ("# Step 1.", "# First:"), ("The outer loop.", "The loop."))
    command(*words)
    assert (Path("out/returns.md").read_text(), table("out/curves.csv")) == before and not calls
    assert Path("out/seconds.png").exists()


def recorded(entry, **by_env):
    """Put runs with these returns, for seeds 1, 2 and so on, in the record."""
    for env, values in by_env.items():
        for seed, value in enumerate(values, 1):
            row = {"run": entry.run_name(f"{env}-v4", seed, 10**6), "mode_return": value, "training_return": value}
            record.add(Path("out/record.jsonl"), row | {"curve": {"return": []}})


PARTLY_DONE = "--envs", "Walker2d-v4", "HalfCheetah-v4", "--no-train", "--out", "out"


def test_the_score_is_the_mean_share_of_sacs_return(calls):
    recorded(Entry("trpo", ""), Walker2d=[5007, 2002.8], HalfCheetah=[4855.6] * 3)  # shares of 1 and 0.4, and of 0.4
    recorded(Entry("ppo_clip", ""), Walker2d=[5007])
    command("closer_look.benchmark", "returns", *PARTLY_DONE)
    text = " ".join(Path("out/returns.md").read_text().split())
    assert "| trpo | 3505 (2003 to 5007) | 4856 (4856 to 4856) | 0.55 +- 0.15 | 1 of 5 |" in text
    assert "| ppo_clip | 5007 | | | 0 of 1 |" in text and "ppo_penalty" not in text and not calls
    assert scores.failed({"env": "HalfCheetah-v4", "mode_return": 4000})


def test_a_scripts_seeds_end_together_on_the_clock_of_their_median():
    runs = ("a", [1, 2]), ("a", [1, 4]), ("a", [5, 10]), ("b", [50, 100])
    rows = [{"script": script, "env": "A-v0", "curve": {"seconds": seconds}} for script, seconds in runs]
    assert [returns.typical_seconds(row, rows) for row in rows] == [[2, 4], [1, 4], [2, 4], [50, 100]]


def test_the_papers_table_runs_from_random_actions_to_each_tasks_best_run(monkeypatch):
    monkeypatch.setattr(paper, "random_return", {"Hopper-v4": 20, "Reacher-v4": -44}.get)
    unclipped, clipped, adaptive, _ = (Entry(words, "") for words, _ in paper.OBJECTIVES.values())
    recorded(unclipped, Hopper=[20], Reacher=[-84])  # 0, and −1
    recorded(clipped, Hopper=[2020, 1020], Reacher=[-14, -14])  # 1 and 0.5, and 0.75
    recorded(adaptive, Reacher=[-4])
    command("closer_look.benchmark", "paper", "--no-train", "--out", "out")
    text = " ".join(Path("out/paper.md").read_text().split())
    assert "| No clipping or penalty | -0.50 | -0.39 | 2 |" in text and "| 0.75 +- 0.12 | 0.82 | 4 |" in text
    assert "| Adaptive KL, d_targ 0.01 | | 0.74 | 1 |" in text and "published | 2316 | -6.7 |" in text


def test_the_papers_table_trains_four_different_objectives(calls):
    command("closer_look.benchmark", "paper", "--envs", "Reacher-v4", "--seeds", 1, "--total-timesteps", 1)
    assert len({row["mode_return"] for row in table("runs/paper/returns.csv")}) == 4
    assert sorted(column(run, "losses/clipfrac")[0] > 0 for run in Path("runs/paper").glob("*clip*")) == [False, True]


def test_random_actions_are_uniform_and_play_whole_episodes():
    env = toys.register(actions=gym.spaces.Box(0, 4), reward=lambda a, t: a.item(), ends=lambda t: (t >= 5, False))
    assert paper.random_return(env, 1000) == pytest.approx(10, abs=0.3)


def test_a_trick_is_compared_with_the_defaults_on_its_own_envs():
    recorded(Entry("ppo_clip", ""), Walker2d=[5007, 4005.6], HalfCheetah=[0, 0])  # shares of 1 and 0.8
    recorded(tricks.without("ppo_clip", "freeze", Path("out")), Walker2d=[2503.5])
    command("closer_look.benchmark", "tricks", *PARTLY_DONE)
    text = " ".join(Path("out/tricks.md").read_text().split())
    assert "| freeze | 2504 | | 1 | -0.40 +- 0.17 on 1 of 2 envs |" in text


@pytest.mark.parametrize("name, trick", [(name, trick) for name in tricks.TRICKS for trick in tricks.TRICKS[name]])
def test_switching_off_a_trick_changes_the_run(name, trick):
    def trained(entry):
        sizes = *SMALL.split(), "--total-timesteps", 384, "--workers", 1, "--run-dir", entry.label
        command(load_script("", entry.path).__name__, *entry.command[1:], "--env", "Humanoid-v4", *sizes)
        return weights(entry.label).tolist()

    assert trained(tricks.without(name, trick, Path("out"))) != trained(Entry(name, "defaults"))


@pytest.mark.parametrize(
    "job, words, cause",
    [("tricks", ["--only", "magic"], "anneal-lr"), ("returns", ["--no-train"], "has none of these runs")],
)
def test_a_job_with_nothing_to_show_is_refused(job, words, cause):
    assert cause in refusal("closer_look.benchmark", job, *words)


def test_a_race_ends_at_the_goal_or_with_the_run():
    def raced(goal, steps):
        options = SimpleNamespace(env="CartPole-v1", goal=goal, total_timesteps=steps)
        return race.race(Entry("ppo_clip", ""), 1, options)

    reached = raced(5, 10**9)
    assert reached["steps"] == ppo_clip.Args.num_envs * ppo_clip.Args.num_steps and 0 < reached["seconds"] < np.inf
    assert raced(501, 1) == {"seconds": np.inf, "steps": np.inf}


def test_racers_are_ranked_by_their_medians_and_a_miss_counts_as_slowest(monkeypatch):
    seconds = {"trpo": iter([10, np.inf, 20]), "ppo_clip": iter([np.inf, np.inf, 1]), "sb3_trpo": iter([90, 100, 500])}
    monkeypatch.setattr(race, "race", lambda entry, *_: {"seconds": next(seconds[entry.name]), "steps": 7})
    for _ in range(2):  # the second time, from the record
        command("closer_look.benchmark", "race", "--scripts", *seconds, "--out", "out")
        text = " ".join(Path("out/race.md").read_text().split())
        assert (
            "| trpo | 20 | 10, never, 20 | 7 | 5.0 |" in text and "| ppo_clip | never | never, never, 1 | 7 | |" in text
        )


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
    args.critic_size = int(args.critic_size)  # as `Run` would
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
