"""Outliers, units and rare events, none of which may silently spoil a run."""

import itertools

import numpy as np
import pytest
import torch
import toys
from gymnasium.spaces import Box
from helpers import column, first_batch, train

import ppo_clip
import trpo
from closer_look import load
from common import Normalizer, RunError


def homing(script, **changes):
    env = toys.register(toys.Homing, limit=20, **changes)
    run = script.train(script.Args(env=env, num_envs=16, num_steps=32, total_timesteps=30_000, workers=1))
    return column(run, "charts/episodic_return")[-1]


def at_calls(numbers, wild):
    """A change to Homing that gives `wild` at these calls, counted over all its copies."""
    calls = itertools.count()
    return lambda x, n: 0 * x + wild if next(calls) in numbers else x


@pytest.mark.parametrize("script", [ppo_clip, trpo], ids=lambda module: module.__name__)
def test_glitches_and_units_change_nothing(script):
    plain = homing(script)
    assert plain > -4.5  # a policy that does not move scores -20
    for changes in (
        {"earn": at_calls({30, 100, 200}, -1e6)},  # before the normalisers have any scale
        {"earn": at_calls({400, 1500, 2500}, -1e6)},
        {"earn": at_calls({1500}, 1e300)},
        {"see": at_calls({150, 9000}, 1e6)},
        {"see": lambda obs, n: 1e-9 * obs, "earn": lambda reward, n: 1e-9 * reward},
    ):
        unit = 1e-9 if len(changes) == 2 else 1
        assert homing(script, **changes) / unit == pytest.approx(plain, abs=0.1)


def test_a_wild_reward_does_not_linger_in_the_scale_of_a_long_episode():
    def scale(wild):
        env = toys.register(reward=lambda a, t: wild if t == 30 else 1.0, obs=np.sin, ends=lambda t: (False, False))
        stats = load(train(ppo_clip, env=env, num_envs=1, num_steps=200, total_timesteps=4000)).return_stats
        return np.sqrt(stats.mean**2 + stats.var)

    assert scale(1e6) == pytest.approx(scale(1.0), rel=0.2)


def test_a_rare_large_reward_that_is_real_is_sought(script):
    def reward(action, t):
        return 1.0 if action == 0 else 2000.0 * (np.random.random() < 0.005)

    env = toys.register(reward=reward, ends=toys.one_step)
    assert load(script.train(script.Args(env=env, total_timesteps=30_000, workers=1))).act(np.zeros(1)) == 1


@pytest.mark.parametrize("share, asleep, unit", [(0.5, 10, 1e-6), (0.5, 10, 1e3), (0.002, 0, 1), (0.002, 0, 1e-6)])
def test_a_late_or_rare_feature_becomes_an_input(share, asleep, unit):
    rng, normalize = np.random.default_rng(0), Normalizer()
    for batch in range(30):
        normalize.update(unit * (rng.random((512, 1)) < share * (batch >= asleep)))
    off, on = normalize(np.array([[0], [unit]])).flatten().tolist()
    assert abs(off) < 1 and on - off > 2


def test_a_wild_value_sets_no_scale_for_a_feature_that_is_still_asleep():
    normalize = Normalizer()
    for batch in np.zeros((512, 1)), 1e9 * np.eye(512, 1), np.random.default_rng(0).normal(size=(1024, 1)):
        normalize.update(batch)
    assert normalize.var.item() == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("constant, dtype", [(0.3, np.float32), (1e4, np.float32), (1.0, float), (0.0, float)])
def test_rounding_noise_in_a_constant_feature_is_no_input(constant, dtype):
    angle = np.random.default_rng(0).normal(size=(500, 1)).astype(dtype)
    one = np.sin(angle) ** 2 + np.cos(angle) ** 2
    x, normalize = constant * one if constant else one - 1, Normalizer()
    normalize.update(x)
    assert len(np.unique(x)) > 1 and normalize(x).abs().max() < 0.01


def test_the_critic_learns_from_a_constant_observation(script):
    env = toys.register(obs=lambda t: 1.0, reward=lambda a, t: 2.0, ends=lambda t: (False, t >= 2))
    args = script.Args(env=env, gamma=0.8, norm_reward=False, num_envs=4, num_steps=16, total_timesteps=2500, workers=1)
    trained = load(script.train(args))
    assert trained.agent.value(trained.normalize(np.ones((1, 1)))).item() == pytest.approx(10, abs=0.3)


def test_envs_that_draw_from_torch_are_independent():
    env = toys.register(obs=lambda t: torch.randn(()).item(), actions=Box(-1, 1, (1,)))
    _, batch, _ = first_batch(ppo_clip, env=env, workers=2, norm_obs=False)
    assert len(batch.obs.unique()) == len(batch.obs)


@pytest.mark.parametrize("obs", [[np.nan], [np.inf], [0.0, 0.0]])
def test_act_refuses_an_observation_that_makes_no_sense(obs):
    with pytest.raises(RunError, match="observation"):
        load(train(ppo_clip)).act(obs)
