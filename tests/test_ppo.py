import copy
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import RAW, column, first_batch, flat, theta, train, update, weights
from torch.distributions import Normal

import ppo_clip
import ppo_penalty
from common import kl


@pytest.mark.parametrize(
    "ratio, advantage, value, slope",
    [(0.5, 2, 1, 2), (1.1, 2, 2.2, 2), (1.5, 2, 2.4, 0), (0.5, -2, -1.6, 0), (0.9, -2, -1.8, -2), (1.5, -2, -3, -2)],
)
def test_clipped_objective_in_each_region(ratio, advantage, value, slope):
    ratio = torch.tensor([ratio], requires_grad=True)
    pi = SimpleNamespace(log_prob=lambda _: (0.3 * ratio).log())
    batch = SimpleNamespace(actions=None, log_probs=math.log(0.3), advantages=torch.tensor([advantage]))
    objective = ppo_clip.surrogate(pi, batch, ppo_clip.Args(clip_coef=0.2))
    objective.backward()
    assert (objective.item(), ratio.grad.item()) == pytest.approx((value, slope))


@pytest.mark.parametrize("target, hinge_coef, hinge", [(0.1, 0, 0), (0.1, 50, 50), (1.0, 50, 0)])
def test_penalised_objective_and_hinge(target, hinge_coef, hinge):
    old, new, actions = Normal(torch.zeros(1), 1), Normal(torch.ones(1), 2), torch.ones(1)

    def old_agent(obs):
        return old

    old_agent.beta = 3
    batch = SimpleNamespace(
        old_agent=old_agent, obs=None, actions=actions, log_probs=old.log_prob(actions), advantages=2
    )
    d, ratio = math.log(2) + 2 / 8 - 0.5, math.exp(0.5) / 2
    found = ppo_penalty.surrogate(new, batch, ppo_penalty.Args(kl_target=target, hinge_coef=hinge_coef))
    assert found.item() == pytest.approx(2 * ratio - 3 * d - hinge * (d - 2 * target) ** 2, rel=1e-5)


@pytest.mark.parametrize("d, beta", [(0.0066, 2), (0.0067, 4), (0.0149, 4), (0.0151, 8)])
def test_beta_rule(d, beta):
    assert ppo_penalty.next_beta(4, d, 0.01) == beta


@pytest.mark.parametrize("unreachable, d_after", [(1e-12, 0), (1e6, 1)])
def test_beta_stays_finite_and_recovers(unreachable, d_after):
    beta = 1
    for _ in range(5000):
        beta = ppo_penalty.next_beta(beta, 0.01, unreachable)
    assert 0 < beta < math.inf
    for _ in range(13):
        beta = ppo_penalty.next_beta(beta, d_after, 0.01)
    assert 0.5 < beta < 2


def test_beta_follows_the_measured_kl_unless_fixed():
    assert column(train(ppo_penalty, kl_target=1e-12, beta=1), "charts/beta") == [2, 4, 8]
    assert column(train(ppo_penalty, kl_target=1e6, beta=1), "charts/beta") == [0.5, 0.25, 0.125]
    assert column(train(ppo_penalty, kl_target=1e6, beta=3, adapt_beta=False), "charts/beta") == [3, 3, 3]


def test_the_kl_target_is_annealed_unless_switched_off():
    def halfway(**settings):
        return update(ppo_penalty, *first_batch(ppo_penalty, beta=1, **settings), progress=0.5)

    d = halfway()["losses/kl"]
    fixed, annealed = (halfway(kl_target=d, anneal_kl=x) for x in (False, True))
    assert [(x["charts/kl_target"], x["charts/beta"]) for x in (fixed, annealed)] == [(d, 1), (d / 2, 2)]


def test_a_large_beta_holds_the_policy_near_a_frozen_old_one():
    def moved(beta):
        agent, batch, args = first_batch(ppo_penalty, beta=beta, update_epochs=30, learning_rate=3e-3)
        before = agent(batch.obs)
        logged = update(ppo_penalty, agent, batch, args)["losses/kl"]
        assert logged == pytest.approx(kl(before, agent(batch.obs)).mean().item())
        return logged

    assert moved(100) < moved(0) / 20


def test_no_clip_equals_no_penalty():
    same = {
        "learning_rate": 1e-2,
        "critic_learning_rate": 1e-3,
        "gae_lambda": 0.9,
        "init_log_std": 0,
        "max_grad_norm": 0,
    }
    penalty = train(ppo_penalty, beta=0, adapt_beta=False, **same)
    penalty = torch.cat([x.flatten() for k, x in torch.load(penalty / "checkpoint.pt")["agent"].items() if k != "beta"])
    torch.testing.assert_close(weights(train(ppo_clip, clip_coef=1e9, **same)), penalty)
    assert not torch.allclose(weights(train(ppo_clip, clip_coef=0.01, **same)), penalty, atol=1e-4)


@pytest.mark.parametrize("env", ["Drift-v0", "Chain-v0"])
@pytest.mark.parametrize("shared", [False, True])
def test_one_step_goes_up_equation_9(ppo, env, shared):
    """Plain gradient ascent on the objective written out: V at θ, a bootstrapped target, the true entropy."""
    settings = {"learning_rate": 0.1, "critic_learning_rate": 0.1, "vf_coef": 0.7, "ent_coef": 0.3, "max_grad_norm": 0}
    settings |= {"update_epochs": 1, "num_minibatches": 1, "gae_lambda": 0, "gamma": 0.9, "shared_network": shared}
    agent, batch, args = first_batch(ppo, env=env, **RAW | settings)
    with torch.no_grad():
        agent.actor[-1].bias[0] += 1  # a uniform policy would have no entropy gradient
    batch = replace(batch, old_agent=copy.deepcopy(agent), log_probs=agent(batch.obs).log_prob(batch.actions).detach())

    pi, values = agent(batch.obs), agent.value(batch.obs)
    targets = batch.rewards + 0.9 * torch.where(batch.terminated, 0, agent.value(batch.next_obs).detach())
    entropy = -(pi.probs * pi.probs.log()).sum(1).mean() if env == "Chain-v0" else agent.log_std.sum()
    objective = (pi.log_prob(batch.actions) * (targets - values.detach())).mean()
    objective = objective - 0.7 * ((values - targets) ** 2).mean() + 0.3 * entropy
    expected = flat(agent.parameters()) + 0.1 * flat(torch.autograd.grad(objective, list(agent.parameters())))

    groups = [{"params": group["params"]} for group in ppo.make_optimizer(agent, args).param_groups]
    ppo.update(agent, torch.optim.SGD(groups), batch, args, 0)
    torch.testing.assert_close(flat(agent.parameters()), expected)
    assert (agent.critic[0] is agent.actor[0]) == shared


def steps_taken(script, **settings):
    agent, batch, args = first_batch(script, update_epochs=5, num_minibatches=3, learning_rate=0.01, **settings)
    optimizer = script.make_optimizer(agent, args)
    script.update(agent, optimizer, batch, args, 0)
    return optimizer.state[agent.log_std]["step"].item()


def test_k_epochs_of_minibatches_unless_stopped_early():
    assert steps_taken(ppo_clip) == steps_taken(ppo_clip, target_kl=1e3) == 15
    assert steps_taken(ppo_clip, target_kl=1e-9) == 3
    assert steps_taken(ppo_penalty, kl_target=1e-9) == steps_taken(ppo_penalty, early_stop=True, kl_target=1e3) == 15
    assert steps_taken(ppo_penalty, early_stop=True, kl_target=1e-9) == 3


def test_an_epoch_has_every_row_once(ppo, monkeypatch):
    agent, batch, args = first_batch(ppo, update_epochs=1, num_minibatches=5)
    parts, surrogate = [], ppo.surrogate
    monkeypatch.setattr(ppo, "surrogate", lambda *given: parts.append(given[1].log_probs) or surrogate(*given))
    update(ppo, agent, batch, args)
    assert [len(part) for part in parts[:5]] == [13, 13, 13, 13, 12]
    assert sorted(torch.cat(parts[:5]).tolist()) == sorted(batch.log_probs.tolist())


def test_gradient_is_clipped_to_its_norm(script):
    agent, batch, args = first_batch(script, max_grad_norm=1e-3)
    update(script, agent, batch, args)
    assert flat([p.grad for p in agent.parameters() if p.grad is not None]).norm().item() == pytest.approx(
        1e-3, rel=1e-3
    )


def test_policy_and_critic_have_their_own_rates(ppo):
    agent, batch, args = first_batch(ppo, learning_rate=0)
    policy, critic = flat(theta(agent)), flat(agent.critic.parameters())
    update(ppo, agent, batch, args)
    assert flat(theta(agent)).equal(policy) and not flat(agent.critic.parameters()).equal(critic)


def test_advantages_are_standardised_and_targets_are_not(script):
    agent, batch, args = first_batch(script)
    raw, standard = (script.estimate_advantages(agent, batch, replace(args, norm_adv=x)) for x in (False, True))
    torch.testing.assert_close(standard.returns, raw.advantages + agent.value(batch.obs))
    torch.testing.assert_close(
        standard.advantages, (raw.advantages - raw.advantages.mean()) / raw.advantages.std(correction=0)
    )
