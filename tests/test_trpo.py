import copy
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import toys
from gymnasium.spaces import Box, Discrete, MultiBinary
from helpers import RAW, column, first_batch, flat, saved, theta, train, update, weights
from torch.func import functional_call

import trpo
from common import kl

EXACT = {"actor_size": 2, "cg_damping": 0, "num_steps": 32}


def in_float64(env, **settings):
    agent, batch, args = first_batch(trpo, env=env, **EXACT | settings)
    agent.double()
    with torch.no_grad():
        agent.actor[-1].weight.normal_()
    obs = batch.obs.double()
    batch = replace(
        batch, obs=obs, next_obs=batch.next_obs.double(), old_agent=copy.deepcopy(agent).requires_grad_(False)
    )
    batch.log_probs = batch.old_agent(obs).log_prob(batch.actions)
    return agent, trpo.estimate_advantages(agent, batch, args), args


def policy_at(agent, obs):
    """The function from a flat θ to its distribution."""
    named = {name: p for name, p in agent.named_parameters() if not name.startswith("critic")}

    def pi(vector):
        parts = vector.split([p.numel() for p in named.values()])
        return functional_call(agent, {name: x.view_as(named[name]) for name, x in zip(named, parts, strict=True)}, obs)

    return pi


def dense_fisher(agent, batch):
    pi, old = policy_at(agent, batch.obs), batch.old_agent(batch.obs)
    return torch.autograd.functional.hessian(
        lambda x: torch.distributions.kl_divergence(old, pi(x)).mean(), flat(theta(agent))
    )


def scores(agent, batch):
    pi = policy_at(agent, batch.obs)
    return torch.autograd.functional.jacobian(lambda x: pi(x).log_prob(batch.actions), flat(theta(agent)))


def as_matrix(agent, batch, args):
    product = trpo.fisher_product(agent(batch.obs), batch, theta(agent), args)
    return torch.stack([product(v) for v in torch.eye(len(flat(theta(agent))), dtype=torch.float64)])


both_spaces = pytest.mark.parametrize("env", ["Drift-v0", "Chain-v0"])


@both_spaces
def test_fisher_product_is_the_hessian_plus_damping(env):
    agent, batch, args = in_float64(env, cg_damping=0.3)
    fisher = dense_fisher(agent, batch)
    torch.testing.assert_close(
        as_matrix(agent, batch, args), fisher + 0.3 * torch.eye(len(fisher), dtype=torch.float64)
    )


def test_kl_has_no_value_or_slope_at_the_old_policy_but_has_curvature():
    agent, batch, _ = in_float64("Drift-v0")
    divergence = trpo.mean_kl(agent(batch.obs), batch)
    assert divergence == 0 and not trpo.gradient(divergence, theta(agent)).any()
    assert dense_fisher(agent, batch)[0, 0].item() == pytest.approx(2)  # for log σ


def test_the_constraint_is_the_kl_from_old_to_new():
    agent, batch, _ = in_float64("Drift-v0")
    with torch.no_grad():
        agent.log_std += 1
    assert trpo.mean_kl(agent(batch.obs), batch).item() == pytest.approx(1 + math.exp(-2) / 2 - 1 / 2)


@both_spaces
def test_empirical_fisher_is_the_outer_product_at_the_sampled_actions(env):
    agent, batch, args = in_float64(env, fisher="empirical")
    score = scores(agent, batch)
    torch.testing.assert_close(as_matrix(agent, batch, args), score.T @ score / len(score))


@both_spaces
def test_empirical_fisher_converges_to_the_hessian(env):
    agent, batch, args = in_float64(env, fisher="empirical")
    fisher, errors = dense_fisher(agent, batch), []
    for repeats in 1, 1000:
        many = batch[torch.arange(len(batch.obs)).repeat(repeats)]
        many.actions = agent(many.obs).sample()
        errors.append((as_matrix(agent, many, args) - fisher).norm() / fisher.norm())
    assert errors[1] < 0.02 and errors[1] < errors[0] / 5


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_conjugate_gradient_matches_a_dense_solve(scale):
    root, g = torch.randn(8, 8, dtype=torch.float64), scale * torch.randn(8, dtype=torch.float64)
    matrix = root @ root.T + torch.eye(8)
    for steps in 8, 100:
        found = trpo.conjugate_gradient(lambda v: matrix @ v, g, steps)
        torch.testing.assert_close(found, torch.linalg.solve(matrix, g), rtol=1e-5, atol=0)


@both_spaces
def test_natural_step_is_the_closed_form(env):
    agent, batch, args = in_float64(
        env, step="natural", cg_steps=100, cg_damping=0.01, max_kl=0.02, estimator="single-path"
    )
    g, before = scores(agent, batch).T @ batch.advantages.double() / len(batch.obs), flat(theta(agent))
    inverse = (dense_fisher(agent, batch) + 0.01 * torch.eye(len(g))).inverse()
    update(trpo, agent, batch, args)
    expected = (2 * 0.02 / (g @ inverse @ g)).sqrt() * inverse @ g
    torch.testing.assert_close(flat(theta(agent)) - before, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("progress", [0, 0.75])
def test_a_small_natural_step_has_a_kl_of_delta(progress):
    agent, batch, args = in_float64("Drift-v0", step="natural", max_kl=1e-6, cg_damping=1e-4, anneal_kl=True)
    assert update(trpo, agent, batch, args, progress)["losses/kl"] == pytest.approx((1 - progress) * 1e-6, rel=0.05)


def test_delta_stays_whole_without_annealing():
    agent, batch, args = in_float64("Drift-v0", step="natural", max_kl=1e-6, cg_damping=1e-4, anneal_kl=False)
    assert update(trpo, agent, batch, args, 0.75)["losses/kl"] == pytest.approx(1e-6, rel=0.05)


@pytest.mark.parametrize("actions, dimensions", [(Box(-1, 1, (2, 3)), 6), (Discrete(5), 1), (MultiBinary(4), 4)])
def test_the_default_delta_and_damping_follow_the_env_and_are_printed_and_saved(actions, dimensions, capsys):
    env = toys.register(reward=lambda a, t: float(np.sum(a)), actions=actions)
    run = train(trpo, env=env)
    args = json.loads((run / "config.json").read_text())
    assert (args["max_kl"], args["cg_damping"]) == pytest.approx((0.006 * dimensions, 0.06 * dimensions))
    assert f"--max-kl {args['max_kl']} --cg-damping {args['cg_damping']}" in capsys.readouterr().out
    assert weights(run).equal(weights(train(trpo, env=env, max_kl=args["max_kl"], cg_damping=args["cg_damping"])))


def test_a_given_delta_is_the_bound_and_its_annealed_value_is_logged():
    run = train(trpo, env="Hopper-v4", max_kl=0.01, cg_damping=1e-3, total_timesteps=256)
    shares = np.divide(column(run, "losses/kl"), bounds := column(run, "charts/max_kl"))
    assert bounds == pytest.approx([0.01, 0.0075, 0.005, 0.0025]) and 0.3 < shares.min() <= shares.max() <= 1


def test_vanilla_step_is_reinforce_scaled_to_the_ball():
    agent, batch, args = in_float64("Chain-v0", step="vanilla", estimator="single-path", max_norm=0.3, **RAW)
    g, before = scores(agent, batch).T @ batch.returns.double(), flat(theta(agent))
    update(trpo, agent, batch, args)
    torch.testing.assert_close(flat(theta(agent)) - before, 0.3 * g / g.norm())


@pytest.mark.parametrize("offset", [-100, 0, 100])
def test_line_search_takes_the_first_step_within_delta_whatever_the_sign_of_l(offset):
    agent, batch, args = in_float64("Drift-v0", max_kl=1e-3, backtrack_coef=0.5, cg_damping=0.01)
    batch.advantages = batch.advantages + offset
    step = 7 * trpo.propose_step(agent, batch, theta(agent), args)
    assert trpo.line_search(agent, batch, theta(agent), step, args) == 1 / 8
    assert 0 < kl(batch.old_agent(batch.obs), agent(batch.obs)).mean() <= 1e-3


@pytest.mark.parametrize("offset", [0, 100])
def test_a_downhill_step_is_rejected_and_undone_exactly(offset, monkeypatch):
    agent, batch, args = first_batch(trpo, max_kl=1e-3, backtrack_steps=5, **RAW)
    batch.rewards = batch.rewards + offset  # with 100, L is far above 0 wherever the search looks
    propose, before = trpo.propose_step, flat(theta(agent))
    monkeypatch.setattr(trpo, "propose_step", lambda *given: -propose(*given))
    stats = update(trpo, agent, batch, args)
    assert flat(theta(agent)).equal(before) and stats["charts/step_fraction"] == stats["losses/kl"] == 0


def test_steps_on_a_nearly_deterministic_bandit_keep_both_conditions():
    env = toys.register(reward=lambda a, t: float(a), ends=toys.one_step)
    settings = {"max_kl": 0.5, "anneal_kl": False, "cg_damping": 1e-3, "num_steps": 64, "total_timesteps": 256 * 12}
    run = train(trpo, env=env, estimator="single-path", **settings)
    rows = zip(*(column(run, x) for x in ("charts/step_fraction", "losses/kl", "losses/policy_loss")), strict=True)
    accepted = [(d, -loss) for fraction, d, loss in rows if fraction]
    assert accepted and all(d <= 0.5 and gain > 0 for d, gain in accepted)
    assert column(run, "charts/episodic_return")[-1] > 0.97


def test_sigma_is_part_of_the_step():
    env = toys.register(reward=lambda a, t: -float(a[0] ** 2), ends=toys.one_step, actions=Box(-1, 1, (1,)))
    settings = {"env": env, "init_log_std": -1, "total_timesteps": 1280, "max_kl": 0.1, "cg_damping": 1}
    assert saved(train(trpo, **settings))["agent"]["log_std"] < -2


def test_advantages_come_from_the_critic_before_its_fit():
    def policy(rate):
        agent, batch, args = first_batch(trpo, learning_rate=rate)
        update(trpo, agent, batch, args)
        return flat(theta(agent))

    assert policy(0).equal(policy(0.1))
