"""A copy of a script that someone is editing."""

import math

import numpy as np
import pytest
from helpers import column, command, edited_copy, flags, refusal, saved, train

import ppo_clip
from closer_look import load

FLAGS, STATS = "    # The data\n", "        return {\n"


def with_fields(*lines, edits=()):
    return edited_copy(ppo_clip, "mine.py", (FLAGS, "".join(f"    {line}\n" for line in lines)), *edits)


@pytest.mark.parametrize("future", ["", "from __future__ import annotations\n"])
def test_new_flags_are_read_by_their_annotations(future, capsys):
    lines = "plain: float = 1.0", 'whole: float = flag(1, "10% of it")', "switch: bool = True", "word: str = 'a'"
    mine = with_fields(*lines, edits=[("from contextlib", future + "from contextlib")])
    command(mine.__name__, *flags(run_dir="run", plain=-0.5, whole=0.25, word="b"), "--no-switch", "--no-norm-adv")
    found = [saved("run")["args"][name] for name in ("plain", "whole", "switch", "word", "norm_adv")]
    assert found == [-0.5, 0.25, False, "b", False]
    assert "False" in refusal(mine.__name__, "--norm-adv", "False")
    with pytest.raises(SystemExit, match="0"):
        command(mine.__name__, "--help")
    assert "10% of it" in capsys.readouterr().out


def test_a_field_that_cannot_be_a_flag_is_named():
    assert "sizes's type, tuple[int, ...]" in refusal(with_fields("sizes: tuple[int, ...] = (64, 64)").__name__)


def test_a_metric_may_be_nan():
    mine = edited_copy(ppo_clip, "mine.py", (STATS, '        return {"losses/mine": float("nan")} | {\n'))
    assert all(map(math.isnan, column(train(mine), "losses/mine")))


@pytest.mark.parametrize("when", ["progress == 0", "progress > 0"])
def test_a_metric_that_comes_and_goes_shifts_no_column(when):
    mine = edited_copy(ppo_clip, "mine.py", (STATS, f'        return ({{"mine": 7}} if {when} else {{}}) | {{\n'))
    with pytest.raises(SystemExit, match="same metrics"):
        command(mine.__name__, *flags(run_dir="run"))
    assert column("run", "charts/learning_rate") == [1e-3]


@pytest.mark.parametrize("layer", ["nn.Dropout(0.5)", "nn.BatchNorm1d(size)"])
def test_an_agent_acts_in_evaluation_mode(layer):
    mine = edited_copy(ppo_clip, "mine.py", ("*squash, linear(size, size)", f"*squash, {layer}, linear(size, size)"))
    trained = load(train(mine), script="mine.py")
    assert len({trained.act(np.ones(1)).item() for _ in range(5)}) == 1


def test_the_tools_name_what_a_script_lacks():
    run = train(ppo_clip)
    edited_copy(ppo_clip, "mine.py", ("batch: Batch, args: Args) -> Tensor:", "batch: Batch) -> Tensor:"))
    command("closer_look.evaluate", run, "--script", "mine.py")
    assert "must define surrogate(pi, batch, args)" in refusal("closer_look.gradients", run, "--script", "mine.py")
    with open("empty.py", "w"):
        assert "must define Agent(" in refusal("closer_look.evaluate", run, "--script", "empty.py")
