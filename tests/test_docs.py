"""The commands and code that the docs give, run as they stand but for fewer steps."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, column, command, saved

import ppo_clip
import ppo_penalty
import trpo

TABLE_3 = {"num_envs": 1, "num_steps": 2048, "num_minibatches": 32, "update_epochs": 10, "gae_lambda": 0.95}
TABLE_3 |= {"learning_rate": 3e-4, "critic_learning_rate": 3e-4, "anneal_lr": False, "norm_critic": False}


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
        value
        for name, value in saved(made)["args"].items()
        if re.match("norm_[ora]|recompute|init_log|anneal_gamma|scale_kl", name)
    )
    papers = {
        "trpo": {"estimator": "single-path", "max_kl": 0.01, "anneal_kl": False, "cg_damping": 0, "min_log_std": -20},
        "ppo_clip": TABLE_3 | {"clip_coef": 0.2},
        "ppo_penalty": TABLE_3 | {"kl_target": 0.01, "anneal_kl": False},
    }
    assert (papers[script.__name__] | {"gamma": 0.99}).items() <= saved(made)["args"].items()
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
