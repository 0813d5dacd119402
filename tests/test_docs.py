"""The commands and code that the docs give, run as they stand but for fewer steps."""

import re
import shlex
import shutil
from copy import deepcopy
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, column, command, dashed, edited_copy, first_batch, flat, python, saved, table, train

import common
import ppo_clip
import ppo_penalty
import trpo
from closer_look import load
from closer_look.script import SCRIPTS, load_script


def blocks(page, start="", end="\0"):
    """The language and text of each block of code between two headings."""
    text = (ROOT / page).read_text()
    return re.findall(r"```(\w+)\n(.*?)```", text[text.index(start) :].split(end)[0], re.DOTALL)


def run(line):
    _, program, *words = shlex.split(line)
    if program == "-m":
        return command(*words)
    name = program.removesuffix(".py")
    shorter = [] if "--resume" in words and "--total-timesteps" not in words else ["--total-timesteps", 2048]
    command(name if name in SCRIPTS else load_script("", program).__name__, *words, *shorter)


def test_the_readme_from_top_to_bottom(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.syspath_prepend(".")
    for language, block in blocks("README.md", "## Train on"):
        if "gym.register" in block:
            Path("my_env.py").write_text(block)
        elif language == "python":
            exec(block, names := {})
        else:
            for line in block.splitlines():
                run(line)
    assert names["reward"] == 1 and column("runs/homing", "length", "episodes.csv")[0] == 20
    assert Path("pendulum.mp4").stat().st_size > 1000 and Path("curves.png").exists() and Path("policy.pt2").exists()


def test_the_readmes_lines_are_the_scripts_and_make_its_update():
    (shown,) = (block for language, block in blocks("README.md", end="## Results") if language == "python")
    source = iter(Path(ppo_clip.__file__).read_text().splitlines())
    assert all(line in source for line in shown.splitlines() if line)  # in their order

    exec(shown, names := vars(ppo_clip).copy())
    start, batch, args = first_batch(ppo_clip, max_grad_norm=0)
    ends = []
    for update in names["update"], ppo_clip.update:
        torch.manual_seed(0)
        update(agent := deepcopy(start), ppo_clip.make_optimizer(agent, args), batch, args, 0)
        ends.append(flat(agent.parameters()))
    assert ends[0].equal(ends[1]) and not ends[0].equal(flat(start.parameters()))


def test_training_from_python_with_workers():
    (_, block), *_ = blocks("docs/training.md")
    Path("caller.py").write_text(block.replace("10_000", "1, workers=2"))
    python("caller.py")
    assert column(*Path("runs").iterdir(), "global_step") == [1024]


def test_a_class_and_a_factory(monkeypatch):
    monkeypatch.syspath_prepend(".")
    (_, module), (_, lines) = blocks("docs/training.md", "### A class", "### The norm")
    Path("my_envs.py").write_text(module)
    for line in lines.splitlines():
        run(line)
    assert [len(saved(made)["normalizers"][0]["mean"]) for made in sorted(Path("runs").iterdir())] == [8, 3]


def test_acting_with_an_exported_file_and_with_two_files():
    train(ppo_clip, env="CartPole-v1", run_dir="RUN_DIR")
    (_, lines), (_, exported), (_, two_files) = blocks("docs/looking.md", "## `export`")
    for line in lines.splitlines():
        run(line)
    for block, found in (exported, "actions"), (two_files, "action"):
        exec(block, names := {})
        assert names[found] == load("RUN_DIR").act(names["obs"].ravel())


def test_make_it_yours():
    def side(diff, signs):
        return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in signs)

    _, *diffs, (_, lines) = blocks("docs/make-it-yours.md")
    edited_copy(ppo_clip, "mine.py", *((side(diff, " -"), side(diff, " +")) for _, diff in diffs))
    shutil.copy(common.__file__, ".")
    training, evaluating, comparing = lines.splitlines()
    run(training), run(evaluating), run(comparing.replace("1 2", "1 --total-timesteps 2048"))
    assert saved("runs/mine")["args"]["rollback"] == 0.5 and "actor.9.weight" in saved("runs/mine")["agent"]
    assert column("runs/mine", "charts/largest_ratio")[0] > 1
    assert [row["script"] for row in table("runs/returns/returns.csv")] == ["clip", "rollback"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", (ROOT / page).read_text()):
        assert (ROOT / page).parent.joinpath(target).exists(), target


@pytest.mark.parametrize("heading, scripts", [("## TRPO", [trpo]), ("## PPO", [ppo_clip, ppo_penalty])])
def test_the_map_names_real_flags_and_functions(heading, scripts):
    """A name with dots is followed from its module. Any other must be in each script that its row is about."""
    section = (ROOT / "docs/algorithms.md").read_text().split(heading)[1].split("\n## ")[0]
    modules = SimpleNamespace(common=common, ppo_clip=ppo_clip, ppo_penalty=ppo_penalty)
    rows = re.findall(r"^\| \d.*", section, re.MULTILINE)
    assert len(rows) > 5
    for row in rows:
        about = [script for script in scripts if script.__name__ + "." in row] or scripts
        for name, script in ((name, script) for name in re.findall(r"`([\w.-]+)[` ]", row) for script in about):
            if name.startswith("--"):
                assert name in [dashed(f.name) for f in fields(script.Args)]
            else:
                assert callable(attrgetter(name)(modules if "." in name else script))
