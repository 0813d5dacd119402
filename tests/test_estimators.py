"""Single path and vine, on an MDP whose Q-values and gradient are known exactly."""

import random
import re
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import toys
from helpers import RAW, ROOT, column, flags, python, refusal, saved, started, theta, train, weights
from toys import Chain

import common
import trpo

GAMMA = 0.9
OBS = torch.tensor([[[s, t] for s in (0, 1)] for t in range(3)], dtype=torch.float32)  # [time, state, 2]


def exact(agent):
    """Q as [time, state, action], and the gradient of the mean over visited states of Σ_a π·Q."""
    pi, up = agent(OBS).probs, torch.tensor(Chain.TO_STATE_1, dtype=torch.float32)
    q, value = torch.zeros(3, 2, 2), torch.zeros(2)
    for t in 2, 1, 0:
        q[t] = torch.tensor(Chain.REWARD) + GAMMA * (up * value[1] + (1 - up) * value[0])
        value = (pi[t].detach() * q[t]).sum(1)
    visits = [torch.tensor([1.0, 0.0])]
    for t in 0, 1:
        in_1 = visits[-1] @ (pi[t].detach() * up).sum(1)
        visits.append(torch.stack([1 - in_1, in_1]))
    return q, trpo.gradient((torch.stack(visits) * (pi * q).sum(2)).sum() / 3, theta(agent))


@pytest.mark.parametrize(
    "settings, shrink",
    [
        ({"estimator": "single-path", "num_steps": 1500}, 1),
        ({"estimator": "vine", "num_steps": 1200, "vine_states": 399, "vine_actions": 4}, 3 / 4),
    ],
    ids=["single-path", "vine"],
)
def test_q_and_gradient_are_right(settings, shrink):
    with started(trpo, env="Chain-v0", num_envs=32, gamma=GAMMA, **RAW | settings) as (agent, rollout, args):
        with torch.no_grad():
            agent.actor[-1].weight.normal_(0, 0.3)
        batch = trpo.estimate_advantages(agent, trpo.collect(agent, rollout, args), args)
    q, gradient = exact(agent)
    assert not hasattr(agent, "critic")

    # The branches of one state share their noise, so only one from each is an independent sample.
    rows = batch[torch.arange(0, len(batch.obs), settings.get("vine_actions", 1))]
    state, time = rows.obs.long().T
    for t, s, a in {*zip(time.tolist(), state.tolist(), rows.actions.tolist(), strict=True)}:
        found = rows.advantages[(time == t) & (state == s) & (rows.actions == a)]
        assert abs(found.mean() - q[t, s, a]) <= 4.5 * found.std() / len(found) ** 0.5 + 1e-5
    estimate = trpo.gradient(trpo.surrogate(agent(batch.obs), batch, args), theta(agent))
    assert (estimate - shrink * gradient).norm() < 0.1 * gradient.norm()


def test_single_path_returns_run_to_the_episodes_end_and_no_further():
    env = toys.register(ends=lambda t: (False, t >= 5))
    with started(trpo, env=env, estimator="single-path", num_steps=7, gamma=1, **RAW) as (agent, rollout, args):
        for _ in range(2):
            batch = trpo.estimate_advantages(agent, trpo.collect(agent, rollout, args), args)
            assert batch.advantages.tolist() == [5, 4, 3, 2, 1] * 8


def test_single_path_refuses_an_episode_that_memory_could_not_hold():
    with started(trpo, env="Endless-v0", estimator="single-path") as (agent, rollout, args):
        rollout.max_steps = 100
        with pytest.raises(common.RunError, match="over 100 steps: set a time limit"):
            trpo.collect(agent, rollout, args)


def test_equation_16_is_self_normalised():
    ratios, q = torch.tensor([1.0, 3.0, 2.0, 2.0]), torch.tensor([4.0, 8.0, 1.0, 3.0])
    assert trpo.vine_surrogate(ratios.log(), q, 2).item() == pytest.approx((7 + 2) / 2)


def test_branches_share_their_noise():
    with started(trpo, env="Chain-v0", estimator="vine", vine_actions=8) as (agent, rollout, args):
        batch = trpo.collect(agent, rollout, args)
    assert len(batch.returns.unique()) > 4
    for actions, q in zip(batch.actions.view(-1, 8), batch.returns.view(-1, 8), strict=True):
        assert all(len(q[actions == a].unique()) == 1 for a in actions)


def test_branch_steps_count_and_only_trunks_are_logged(monkeypatch):
    taken, step = [], toys.Toy.step
    with started(trpo, env=toys.register(), estimator="vine") as (agent, rollout, args):
        monkeypatch.setattr(toys.Toy, "step", lambda *given: taken.append(1) or step(*given))
        for _ in range(3):
            trpo.collect(agent, rollout, args)
        assert rollout.steps == len(taken)
        assert {episode[1:] for episode in rollout.episodes} == {(5.0, 5)}
        assert 5 * len(rollout.episodes) < len(taken) / 2


@pytest.mark.parametrize(
    "name",
    ["Walker2d-v4", "Ant-v4", "Humanoid-v4", "Reacher-v5", "CartPole-v1", "Acrobot-v1", "Pendulum-v1", "Drift-v0"],
)
def test_a_rewound_env_replays_exactly(name):
    env = common.make_env(name, {"max_episode_steps": 15}, ExitStack())
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(25)]

    def play(actions):
        rows = []
        for action in actions:
            obs, *rest, _ = env.step(action)
            rows.append(np.r_[obs, rest, env.reset()[0] if any(rest[1:]) else []].tolist())
        return rows

    play(actions[:5])
    replays = []
    for _ in range(3):
        with ExitStack() as rewind:
            trpo.bookmark(env, rewind)
            replays.append(play(actions))
    assert replays[0] == replays[1] == replays[2]


class Locked(toys.Toy):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "make",
    [{"reward": lambda a, t: random.random()}, {"obs": lambda t: random.random()}, {"entry_point": Locked}],
    ids=["reward", "observation", "uncopyable"],
)
def test_vine_refuses_an_env_that_does_not_replay(make, capfd):
    assert "does not replay" in refusal("trpo", *flags(env=toys.register(**make), estimator="vine", workers=2))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("estimator", ["single-path", "vine"])
def test_worker_count_changes_nothing_and_the_run_resumes(estimator):
    one, three = (train(trpo, estimator=estimator, workers=n, total_timesteps=900) for n in (1, 3))
    assert weights(one).equal(weights(three)) and len(column(one, "global_step")) > 1
    assert saved(trpo.train(trpo.Args(resume=one)))["global_step"] >= 900


def test_the_vine_section_can_be_deleted(tmp_path):
    text, cuts = re.subn(r"# -+ Vine .*End of vine -+", "", (ROOT / "trpo.py").read_text(), flags=re.DOTALL)
    (tmp_path / "short.py").write_text(text)
    python("short.py", *flags(env="CartPole-v1", run_dir="run"))
    assert cuts == 1 and weights("run").equal(weights(train(trpo, env="CartPole-v1")))
