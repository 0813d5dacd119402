"""Flags mean their symbols, the scripts share one recipe, and the four files stay small."""

import ast
import difflib
import json
import re
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from gymnasium.spaces import Box
from helpers import ROOT, column, command, dashed, first_batch, saved, started, tiny, train, update

import ppo_clip
import ppo_penalty
import trpo
from closer_look import load

SCRIPTS = ppo_clip, ppo_penalty, trpo


@pytest.mark.parametrize("name, most", [("ppo_clip", 250), ("ppo_penalty", 275), ("trpo", 450), ("common", 380)])
def test_the_four_files_are_small_and_need_no_other(name, most):
    text = (ROOT / f"{name}.py").read_text()
    assert text.count("\n") <= most
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    roots = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
    assert roots - sys.stdlib_module_names <= {"numpy", "torch", "gymnasium", "cloudpickle", "common"}


def test_a_flag_has_one_default_in_all_scripts():
    for name in {f.name for script in SCRIPTS for f in fields(script.Args)} - {"exp_name"}:
        assert len({getattr(script.Args, name) for script in SCRIPTS if hasattr(script.Args, name)}) == 1, name
    assert trpo.Args.learning_rate == ppo_clip.Args.critic_learning_rate  # TRPO's only rate is its critic's


def test_the_two_ppo_scripts_differ_only_in_their_objectives():
    def code(script):
        tree = ast.parse(Path(script.__file__).read_text())
        tree.body = [node for node in tree.body if getattr(node, "name", "") not in ("surrogate", "next_beta")]
        return [line for line in ast.unparse(tree).split('"""', 2)[2].splitlines() if '"""' not in line]

    changed = [line for line in difflib.ndiff(code(ppo_clip), code(ppo_penalty)) if line[0] in "+-"]
    assert changed and all(re.search("clip|kl|beta|hinge|early_stop", line) for line in changed), changed


class Patience(toys.Chain):
    """Action 0 takes 1 now. Action 1 waits a step, and takes 1.6."""

    def step(self, action):
        waits, waited, self.t = action == 1 and self.t == 0, self.t == 1, self.t + 1
        return np.array([self.t, 0.0]), 0 if waits else 1.6 if waited else 1, not waits, False, {}


@pytest.mark.parametrize("gamma, action", [(0.5, 0), (0.8, 1)])
def test_gamma_is_the_discount_for_the_whole_run(script, gamma, action):
    run = script.train(
        script.Args(env=toys.register(Patience), gamma=gamma, num_steps=8, total_timesteps=8000, workers=1)
    )
    assert load(run).act(np.zeros(2)) == action


TABLE_3 = {"num_envs": 1, "num_steps": 2048, "num_minibatches": 32, "update_epochs": 10, "gae_lambda": 0.95}
TABLE_3 |= {"learning_rate": 3e-4, "critic_learning_rate": 3e-4, "norm_critic": False, "critic_size": 64}
TABLE_3 |= {"norm_obs": True, "norm_adv": True, "anneal_lr": True, "max_grad_norm": 0}
POST = {"estimator": "single-path", "max_kl": 0.01, "anneal_kl": False, "cg_damping": 0}
PAPERS = {
    "ppo_clip": TABLE_3 | {"clip_coef": 0.2},
    "ppo_penalty": TABLE_3 | {"kl_target": 0.01, "anneal_kl": False},
    "trpo": POST | {"norm_obs": False, "norm_adv": False},
}


def test_the_papers_settings(script):
    command(script.__name__, "--paper", "--env", "Drift-v0", "--total-timesteps", 1, "--run-dir", "run")
    everywhere = {"gamma": 0.99, "norm_reward": False, "shrink_obs": False, "norm_actor": False, "init_log_std": 0}
    assert (PAPERS[script.__name__] | everywhere).items() <= json.loads(Path("run/config.json").read_text()).items()
    assert any(name.startswith("critic") for name in saved("run")["agent"]) == (script is not trpo)


def test_a_given_value_outranks_the_papers_even_if_it_is_the_default(script):
    given = {"env": "Drift-v0", "total_timesteps": 1, "num_steps": script.Args.num_steps}
    words = [word for name, value in given.items() for word in (dashed(name), value)]
    command(script.__name__, *words, "--norm-reward", "--paper", "--run-dir", "a")
    script.train(script.Args(paper=True, norm_reward=True, run_dir="b", **given))
    for run in "ab":
        args = saved(run)["args"]
        assert (args["num_steps"], args["norm_reward"], args["init_log_std"]) == (64, True, 0)


def test_paper_survives_a_sweep_by_replace():
    args = replace(ppo_clip.Args(env="Drift-v0", paper=True, total_timesteps=1), seed=2, update_epochs=1)
    found = saved(ppo_clip.train(args))["args"]
    assert (found["seed"], found["update_epochs"], found["num_envs"]) == (2, 1, 1)


def test_every_trick_in_the_docstring_names_a_real_flag(script):
    named = {flag.removeprefix("no-").replace("-", "_") for flag in re.findall(r"--([\w-]+)", script.__doc__)}
    switches = {f.name for f in fields(script.Args) if f.default is True} - {"adapt_beta"}
    assert switches <= named <= {f.name for f in fields(script.Args)}


def test_no_norm_obs_and_no_norm_reward_leave_the_envs_numbers(script):
    env = toys.register(obs=lambda t: 100.0 + t, reward=lambda a, t: 7.0)
    raw, scaled = (first_batch(script, env=env, norm_obs=x, norm_reward=x)[1] for x in (False, True))
    assert raw.obs.unique().tolist() == [100, 101, 102, 103, 104] and raw.rewards.unique().tolist() == [7]
    assert (scaled.obs.mean().item(), scaled.obs.std().item()) == pytest.approx((0, 1), abs=0.1)
    returns = 7 * np.cumsum(0.99 ** np.arange(5))
    assert scaled.rewards.unique().item() == pytest.approx(7 / np.sqrt(np.mean(returns**2)), rel=0.05)


def test_the_learning_rate_falls_linearly_unless_switched_off(script):
    rates = [column(train(script, learning_rate=0.003, anneal_lr=x), "charts/learning_rate") for x in (True, False)]
    assert rates == [pytest.approx([0.003, 0.002, 0.001]), [0.003] * 3]


@pytest.mark.parametrize("plain, normed", [("actor", "critic"), ("critic", "actor")])
def test_each_network_has_layer_norm_unless_switched_off(script, plain, normed):
    agent = script.Agent(3, Box(-1, 1), tiny(script, **{f"norm_{plain}": False}))
    assert [type(getattr(agent, name)[1]) for name in (plain, normed)] == [torch.nn.Tanh, torch.nn.LayerNorm]


@pytest.mark.parametrize("size, shrink, factor", [(128, True, 0.5), (128, False, 1), (20, True, 1)])
def test_many_observations_are_shrunk_to_the_norm_of_32(script, size, shrink, factor):
    agent, seen = script.Agent(size, Box(-1, 1), tiny(script, shrink_obs=shrink)), []
    for network in agent.actor, agent.critic:
        network.register_forward_pre_hook(lambda _, given: seen.append(given[0].unique().item()))
    agent(torch.ones(1, size)), agent.value(torch.ones(1, size))
    assert seen == [factor] * 2


def test_advantages_are_estimated_once_for_all_epochs(ppo, monkeypatch):
    calls, gae = [], ppo.gae
    monkeypatch.setattr(ppo, "gae", lambda *given: calls.append(1) or gae(*given))
    update(ppo, *first_batch(ppo, update_epochs=3))
    assert len(calls) == 1


def test_the_normalisers_stop_before_the_step_size_runs_out(script):
    run = train(script, total_timesteps=640, keep_every=1)
    stats = [torch.load(path)["normalizers"] for path in sorted(run.glob("checkpoints/*"))]
    assert stats[6] != stats[7] == stats[10]


def test_several_choices_have_one_log_probability_entropy_and_kl(script):
    space = toys.gym.spaces.MultiDiscrete([2, 3])
    with started(script, env=toys.register(actions=space)) as (agent, _, _):
        old = agent(torch.ones(1, 1))
        torch.nn.init.normal_(agent.actor[-1].bias)
        new = agent(torch.ones(1, 1))
    legal = torch.cartesian_prod(torch.arange(2), torch.arange(3))[:, None]
    p, q = (pi.log_prob(legal).exp() for pi in (old, new))
    assert (p.sum().item(), q.sum().item()) == pytest.approx((1, 1))
    assert new.entropy().item() == pytest.approx(-(q * q.log()).sum().item())
    assert script.kl(old, new).item() == pytest.approx((p * (p / q).log()).sum().item(), rel=1e-4)
