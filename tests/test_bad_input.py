import pickle
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from helpers import command, flags, refusal, saved, train

import ppo_clip
import trpo
from common import RunError, dashed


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
        f"--seed {2**64}",
    ],
)
def test_a_bad_flag_is_named(script, words):
    assert words.split()[0] in refusal(script.__name__, *words.split())


@pytest.mark.parametrize(
    "settings", [{"estimator": "guess"}, {"num_envs": 2.5}, {"max_kl": 0}, {"gamma": "0.9"}, {"init_log_std": -2}]
)
def test_python_callers_are_checked_too(settings):
    with pytest.raises(RunError, match=dashed(*settings)):
        train(trpo, **settings)


def test_a_used_or_unwritable_run_directory(script):
    Path("file").write_text("mine")
    assert "not empty" in refusal(script.__name__, *flags(run_dir=train(script)))
    for run_dir in "file", "file/inside", ".":
        assert "cannot use the run directory" in refusal(script.__name__, *flags(run_dir=run_dir))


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
    run = train(ppo_clip)
    assert "--seed" in refusal("ppo_clip", "--resume", run, "--seed", ppo_clip.Args.seed)
    assert "ppo_clip.py" in refusal("ppo_penalty", "--resume", run)
    with pytest.raises(RunError, match="--gamma"):
        ppo_clip.train(ppo_clip.Args(resume=run, gamma=0.5))


def test_resume_does_not_guess_a_setting_that_the_run_lacks():
    state = saved(run := train(ppo_clip))
    del state["args"]["anneal_gamma"]
    torch.save(state, run / "checkpoint.pt")
    assert "other flags" in refusal("ppo_clip", "--resume", run)


def test_help_has_every_flag_and_default(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        command(script.__name__, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert text.isascii() and "--env-id" in text and "--no-norm-adv" in text
    assert all(dashed(f.name) in text and f"(default: {f.default!r})" in text for f in fields(script.Args))
