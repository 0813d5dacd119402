import pickle
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import toys
from helpers import command, dashed, edited_copy, flags, refusal, saved, train

import ppo_clip
import trpo
from common import RunError


@pytest.mark.parametrize(
    "env", ["Nope-v0", "Walker2d-v3", "Pusher-v4", "nowhere:Env-v0", "../../x", "a:b:c", "", "a\nb"]
)
def test_an_unusable_env(script, env, recwarn):
    assert f"cannot make env {env!r}" in refusal(script.__name__, "--env", env)
    assert not recwarn


def test_every_number_has_a_range(script):
    for f in fields(script.Args):
        if f.type in (int, float):
            for bad in "nan", "inf", "-1000", "1e39", "words":
                assert dashed(f.name) in refusal(script.__name__, f"{dashed(f.name)}={bad}")


@pytest.mark.parametrize(
    "words",
    [
        *("--gamma 1.01", "--gae-lambda 2", "--num-envs 0", "--num-envs 1000000", "--total-timesteps 0", "--workers 0"),
        *("--num-steps 1000000000", "--num-minibatches 100000", "--device abacus", "--device meta", "--no-such-flag"),
        *("--num-envs 2.5", "--env-kwargs {x"),
        f"--seed {2**64}",
    ],
)
def test_a_bad_flag_is_named(script, words):
    assert words.split()[0] in refusal(script.__name__, *words.split())


@pytest.mark.parametrize(
    "settings",
    [{"estimator": "guess"}, {"num_envs": 2.5}, {"max_kl": 0}, {"gamma": "0.9"}, {"gamma": None}, {"init_log_std": 11}],
)
def test_python_callers_are_checked_too(settings):
    with pytest.raises(RunError, match=dashed(*settings)):
        train(trpo, **settings)


def test_a_used_or_unwritable_run_directory(script):
    Path("file").write_text("mine")
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text('{"theme": "dark"}')
    assert "not empty" in refusal(script.__name__, *flags(run_dir="."))
    for run_dir in "file", "file/inside", "theirs":
        assert run_dir in refusal(script.__name__, *flags(run_dir=run_dir))


@pytest.mark.parametrize("flag", ["--resume", "--init-from"])
def test_an_empty_name_starts_no_run(flag):
    assert flag in refusal("ppo_clip", flag, "")


@pytest.mark.parametrize("env", [toys.Drift, lambda: toys.Drift(), toys.Drift()], ids=["class", "factory", "instance"])
def test_an_env_that_is_not_an_id_is_pointed_to_gym_register(env):
    with pytest.raises(RunError, match="gym.register"):
        train(ppo_clip, env=env)


def test_a_count_may_be_written_as_a_float():
    command("ppo_clip", *flags(total_timesteps="1e2", run_dir="run"))
    assert repr(saved("run")["args"]["total_timesteps"]) == "100"


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


@pytest.mark.parametrize("module", ["ppo_clip", "closer_look.evaluate"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(pickle.dumps(Trap())),
        lambda path: torch.save(torch.zeros(3), path),
        lambda path: torch.save({"format": 1, "weights": torch.zeros(3)}, path),
        lambda path: torch.save(torch.load(path) | {"format": 99}, path),
        lambda path: torch.save(torch.load(path) | {"agent": {}}, path),
    ],
    ids=["missing", "empty", "truncated", "code", "tensor", "foreign", "future", "other network"],
)
def test_a_bad_checkpoint(module, spoil):
    run = train(ppo_clip)
    spoil(run / "checkpoint.pt")
    assert "checkpoint" in refusal(module, *["--resume"] * (module == "ppo_clip"), run)


def test_resume_takes_no_other_setting_or_script():
    run = train(ppo_clip, seed=2)
    assert "--seed" in refusal("ppo_clip", "--resume", run, "--seed", ppo_clip.Args.seed)
    assert "--beta" in refusal("ppo_penalty", "--resume", run)
    with pytest.raises(RunError, match="--gamma"):
        ppo_clip.train(ppo_clip.Args(resume=run, gamma=0.5))


def test_resume_does_not_guess_a_setting_that_the_run_lacks():
    run = train(ppo_clip)
    mine = edited_copy(ppo_clip, "mine.py", ("    # The data\n", '    coef: float = flag(1.0, "mine")\n'))
    assert "--coef" in refusal(mine.__name__, "--resume", run)


def test_help_has_every_flag_and_default(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        command(script.__name__, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert text.isascii() and "--env-id" in text and "--no-norm-adv" in text
    assert all(dashed(f.name) in text and f"(default: {f.default!r})" in text for f in fields(script.Args))
