"""Envs of the kinds that have broken other implementations."""

import math
import random

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete
from helpers import RAW, column, first_batch, flags, refusal, saved, started, train, weights

import ppo_clip
from closer_look import load
from closer_look.evaluate import evaluate
from common import RunError, action_mapper


def test_a_time_limit_is_not_a_death(script):
    env = toys.register(obs=lambda t: 1.0, ends=lambda t: (False, t >= 2))
    rate = "critic_learning_rate" if hasattr(script.Args, "critic_learning_rate") else "learning_rate"
    settings = {"gamma": 0.9, "total_timesteps": 64 * 90, "update_epochs": 4, rate: 0.03}
    trained = load(train(script, env=env, **RAW | settings))
    assert trained.agent.value(torch.ones(1, 1)).item() == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize("terminated, target", [(False, 1 + 2 * 0.9), (True, 1)])
def test_the_last_target_uses_the_true_final_observation(script, steps, terminated, target):
    env = toys.register(ends=lambda t: (terminated and t == 2, t == 2))
    with started(script, env=env, gamma=0.9, norm_reward=False) as (agent, rollout, args):
        mean, std = rollout.normalize.mean.item(), rollout.normalize.var.item() ** 0.5
        batch = rollout.collect(agent, steps)
    agent.value = lambda obs: obs[:, 0] * std + mean  # V(s) = s
    assert script.estimate_advantages(agent, batch, args).returns[1].item() == pytest.approx(target)


def test_each_env_takes_exactly_t_steps_and_carries_on_from_there():
    with started(ppo_clip, env=toys.register(), **RAW) as (agent, rollout, _):
        first, second = rollout.collect(agent, 7), rollout.collect(agent, 2)
    assert first.obs[:, 0].tolist() == [0, 1, 2, 3, 4, 0, 1] * 4 and second.obs[:, 0].tolist() == [2, 3] * 4
    assert first.last.tolist() == [0, 0, 0, 0, 1, 0, 1] * 4
    assert rollout.episodes == [(step, 5, 5) for step in (17, 18, 19, 20)]


def test_one_step_episodes(script):
    env = toys.register(ends=toys.one_step)
    torch.testing.assert_close(first_batch(script, env=env)[1].rewards, torch.ones(64))
    run = train(script, env=env)
    assert column(run, "global_step", "episodes.csv") == list(range(1, 193))
    assert set(column(run, "return", "episodes.csv")) == set(column(run, "length", "episodes.csv")) == {1}


def test_the_scale_of_rewards_does_not_matter():
    def rewards(scale):
        return first_batch(ppo_clip, env=toys.register(reward=lambda a, t: scale * (a + 1)))[1].rewards

    torch.testing.assert_close(rewards(1e-4), rewards(1e9))
    assert not rewards(0).any()


def test_an_observation_changed_in_place(script):
    twins = (toys.register(toys.Drift, limit=10, in_place=x) for x in (False, True))
    assert torch.equal(*(weights(train(script, env=env)) for env in twins))


class SharedBuffer(toys.Drift):
    buffer = np.zeros(1)

    def step(self, action):
        self.buffer[:], *rest = super().step(action)
        return self.buffer, *rest


def test_an_observation_array_shared_by_all_envs():
    assert weights(train(ppo_clip, env=toys.register(SharedBuffer, limit=10))).equal(weights(train(ppo_clip)))


class NoInfo(toys.Chain):
    def reset(self, **options):
        return super().reset(**options)[0]


@pytest.mark.parametrize("env", [{"entry_point": NoInfo}, {"obs": lambda t: [0.0] * (t + 1)}], ids=["reset", "step"])
def test_an_observation_of_the_wrong_size_is_named(env):
    assert "an observation of size" in refusal("ppo_clip", *flags(env=toys.register(**env)))


def test_an_entry_point_that_wraps_another_env_and_gives_rewards_as_arrays(script):
    def make():
        return toys.gym.wrappers.TransformReward(toys.gym.make("Chain-v0"), lambda reward: np.array([7.0]))

    run = train(script, env=toys.register(make), workers=2)
    assert set(column(run, "return", "episodes.csv")) == {21}
    assert evaluate(load(run), 2, None, sample=False).tolist() == [[21, 3]] * 2


def test_the_ratio_starts_at_one_with_actions_as_sampled(script):
    with started(script, env="FarDrift-v0", init_log_std=1) as (agent, rollout, _):
        rollout.collect(agent, 16)
        seen = []
        agent.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
        batch = rollout.collect(agent, 16)
    assert torch.stack(seen[:16], 1).flatten(0, 1).equal(batch.obs)
    assert agent(batch.obs).log_prob(batch.actions).equal(batch.log_probs) and batch.actions.abs().max() > 1


ACTIONS = [
    *(Box(-0.01, 0.01, (1,)), Box(5, 35, (2,)), Box(-1, 1, (2, 3)), Box(-1, 1, ()), Box(5, np.inf, (1,))),
    *(Box(-np.inf, -3, (1,), np.float64), Box(np.float32([0, 2]), np.float32([1, 2])), Box(0.1, 0.3, (1,), np.float16)),
    *(Discrete(3, start=-1), Discrete(1), spaces.MultiBinary(3), spaces.MultiBinary([2, 3])),
    *(spaces.MultiDiscrete([2, 5, 1], start=[-3, 0, 7]), spaces.MultiDiscrete([[2, 3], [4, 2]], np.uint8)),
]


@pytest.mark.parametrize("space", ACTIONS, ids=str)
def test_actions_are_legal_in_training_and_after(script, space):
    run = train(script, env=toys.register(actions=space), init_log_std=1)  # the env checks each action
    assert weights(run).isfinite().all()
    assert all(space.contains(load(run).act(np.zeros(1), sample)) for sample in (False, True))


@pytest.mark.parametrize(
    "low, high, expected",
    [(5, 35, [5, 20, 27.5]), (5, np.inf, [5, 6, 6.5]), (-9, np.inf, [-2, 0, 0.5]), (-3.4e38, 3.4e38, [-2, 0, 0.5])],
)
def test_a_range_is_explored_from_its_middle(low, high, expected):
    assert action_mapper(Box(low, high, ()))(np.array([[-2], [0], [0.5]])) == expected


@pytest.mark.parametrize(
    "space",
    [
        *(
            Discrete(4, start=2),
            spaces.Tuple([Discrete(2), Box(0, 1, (2, 2))]),
            Box(0, 255, (4, 4, 3), np.uint8),
            Box(0, 1, ()),
        ),
        spaces.Dict(a=spaces.MultiBinary(3), b=spaces.Dict(c=spaces.MultiDiscrete([2, 3]))),
    ],
    ids=lambda space: type(space).__name__,
)
def test_observations_are_flattened(script, space):
    trained = load(train(script, env=toys.register(space=space)))
    assert trained.agent.actor[0].in_features == spaces.flatdim(space) and trained.act(space.sample()) in (0, 1)


@pytest.mark.parametrize(
    "role, space",
    [
        *(("actions", x) for x in (spaces.Dict(a=Box(0, 1)), spaces.Tuple([Discrete(2)]), Box(0, 5, (1,), int))),
        *(("space", x) for x in (spaces.Sequence(Discrete(2)), spaces.Dict(a=spaces.Sequence(Discrete(2))))),
        ("space", spaces.Space()),
    ],
    ids=lambda x: type(x).__name__,
)
def test_an_unsupported_space_is_refused_by_name(script, role, space):
    assert type(space).__name__ in refusal(script.__name__, *flags(env=toys.register(**{role: space})))


@pytest.mark.parametrize("envs, steps, minibatches", [(3, 5, 4), (2, 3, 6), (1, 1, 1)])
def test_awkward_batch_sizes(script, envs, steps, minibatches):
    run = train(script, num_envs=envs, num_steps=steps, num_minibatches=minibatches, total_timesteps=30)
    assert weights(run).isfinite().all()


def test_fewer_steps_than_a_batch_still_trains(script):
    assert column(train(script, total_timesteps=1), "losses/kl")[0] > 0


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("what", ["observation", "reward"])
def test_a_non_finite_env_is_blamed_and_the_last_good_iteration_is_kept(script, bad, what):
    def broken(*given):
        return bad if given[-1] == 40 else 1.0

    env = toys.register(ends=lambda t: (False, False), **{"obs" if what == "observation" else "reward": broken})
    with pytest.raises(RunError, match=f"env returned a non-finite {what} after step 128"):
        train(script, env=env, run_dir="run", workers=2)
    assert saved("run")["global_step"] == 128 and weights("run").isfinite().all()


@pytest.mark.parametrize("env", ["Drift-v0", "CartPole-v1"])
def test_a_non_finite_update_is_blamed_and_not_saved(script, env, monkeypatch):
    if env == "CartPole-v1":  # no learning rate overflows its bounded networks
        monkeypatch.setattr(script, "gae", lambda batch, values, *_: values * math.nan)
    with pytest.raises(RunError, match="the update at step 64"):
        train(script, env=env, learning_rate=1e30, run_dir="run")
    assert saved("run")["global_step"] == 0 and weights("run").isfinite().all()


@pytest.mark.parametrize("env", [{"entry_point": toys.Drift}, {"obs": lambda t: random.random() + np.random.random()}])
def test_no_env_stream_is_repeated_within_or_between_seeds(env):
    env = toys.register(**env)
    seen = [first_batch(ppo_clip, env=env, seed=seed, workers=2, **RAW)[1].obs[::16] for seed in (1, 2, 1)]
    assert len(torch.cat(seen[:2]).unique()) == 8 and seen[0].equal(seen[2])
