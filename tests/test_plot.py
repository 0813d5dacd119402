from pathlib import Path

import numpy as np
import pytest
from helpers import column, command, refusal, train

import ppo_clip
import trpo
from closer_look import plot


def test_runs_are_grouped_by_env_script_and_settings():
    seeds = [train(ppo_clip, seed=seed) for seed in (1, 2)]
    others = [train(trpo), train(trpo, step="natural"), train(trpo, env="Chain-v0")]
    drift, chain = plot.draw(plot.read_curves(seeds + others, "global_step", plot.RETURN)).axes
    assert (drift.get_title(), chain.get_title()) == ("Drift-v0", "Chain-v0")
    assert [line.get_label() for line in drift.lines] == ["ppo_clip (2)", "trpo step=trpo (1)", "trpo step=natural (1)"]
    last = [column(run, plot.RETURN)[-1] for run in seeds]
    assert drift.lines[0].get_xydata()[-1] == pytest.approx([192, np.mean(last)])
    band = drift.collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 192, 1]) == set(last)


def test_the_command_takes_any_column_and_a_run_cut_off_in_mid_line():
    run = train(ppo_clip)
    with open(run / "progress.csv", "a") as file:
        file.write("256,1")
    command("closer_look.plot", run, "--x", "time", "--y", "losses/kl", "--out", "kl.png")
    assert Path("kl.png").read_bytes().startswith(b"\x89PNG")
    assert "losses/entropy" in refusal("closer_look.plot", run, "--y", "nothing")
    assert "nowhere" in refusal("closer_look.plot", "nowhere")
    assert "--out" in refusal("closer_look.plot", run, "--out", "a.txt")
