import pytest
from helpers import column

import ppo_clip
import ppo_penalty
import trpo


def final_return(script, **settings):
    return column(script.train(script.Args(**settings)), "return", "episodes.csv")[-20:]


def mean(returns):
    return sum(returns) / len(returns)


@pytest.mark.parametrize("env", ["CartPole-v1", "InvertedPendulum-v4"])
def test_the_defaults_learn(script, env):
    """Random actions score about 22 and 6."""
    assert mean(final_return(script, env=env, total_timesteps=50_000)) > 150


@pytest.mark.parametrize(
    "script, settings",
    [
        (ppo_clip, {"shared_network": True}),
        (ppo_penalty, {"hinge_coef": 50, "early_stop": True}),
        (trpo, {"fisher": "empirical"}),
        (trpo, {"step": "natural"}),
        (trpo, {"step": "vanilla"}),
        (trpo, {"estimator": "single-path"}),
        (trpo, {"estimator": "vine", "total_timesteps": 200_000}),
    ],
    ids=lambda x: "-".join(map(str, x.values())) if isinstance(x, dict) else x.__name__,
)
def test_each_variant_learns_cartpole(script, settings):
    assert mean(final_return(script, **{"env": "CartPole-v1", "total_timesteps": 40_000} | settings)) > 100


@pytest.mark.parametrize("estimator, steps", [("single-path", 50_000), ("vine", 150_000)])
def test_monte_carlo_estimators_learn_a_mujoco_task(estimator, steps):
    assert mean(final_return(trpo, env="InvertedPendulum-v4", estimator=estimator, total_timesteps=steps)) > 60
