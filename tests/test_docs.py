"""The commands and code that the docs give, run as they stand but for fewer steps."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, column, command, saved

import ppo_clip
import ppo_penalty
import trpo


def run(line):
    _, program, *words = shlex.split(line)
    if program == "-m":
        return command(*words)
    command(program.removesuffix(".py"), *words, *([] if "--resume" in words else ["--total-timesteps", 1]))


def test_the_readme_from_top_to_bottom(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.syspath_prepend(".")
    text = (ROOT / "README.md").read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text[text.index("## Train on") :], re.DOTALL):
        if "gym.register" in block:
            Path("my_env.py").write_text(block)
        elif language == "python":
            exec(block, names := {})
        else:
            for line in block.splitlines():
                run(line)
    assert names["reward"] == 1 and column("runs/homing", "length", "episodes.csv")[0] == 20
    assert Path("pendulum.mp4").stat().st_size > 1000 and Path("curves.png").exists()


def test_the_papers_settings(script):
    _, paper = re.findall(r"python .*", script.__doc__.replace("\\\n", ""))
    run(paper)
    (made,) = Path("runs").iterdir()
    assert not any(
        value for name, value in saved(made)["args"].items() if re.match("norm_[ora]|recompute|init_log", name)
    )
    assert column(made, "losses/kl")[0] > 0


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", (ROOT / page).read_text()):
        assert (ROOT / page).parent.joinpath(target).exists(), target


def test_the_map_names_real_flags_and_functions():
    for name in re.findall(
        r"`([\w.-]+)[` ]", "\n".join(re.findall(r"^\|.*", (ROOT / "docs/algorithms.md").read_text(), re.M))
    ):
        last = name.removeprefix("--").replace("-", "_").split(".")[-1]
        assert any(hasattr(x, last) for script in (ppo_clip, ppo_penalty, trpo) for x in (script, script.Args)), name
