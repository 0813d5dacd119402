"""The benchmark scores a peer's own policy, with the code that scores ours."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from helpers import column, command, table

from closer_look import load
from closer_look.benchmark import peers, speed


def trained(peer, env, settings):
    words = peer, "--env", env, "--total-timesteps", "128", "--run-dir", "run", "--settings", json.dumps(settings)
    return peers.train(peers.parser.parse_args(words))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("actions", [gym.spaces.Box(-0.4, 0.4, (3,)), gym.spaces.Box(-1, 5), gym.spaces.Discrete(3)])
def test_a_loaded_peer_acts_as_the_peer_does(actions, normalize):
    env = toys.register(actions=actions, obs=lambda t: 100 + 3.0 * t, reward=lambda a, t: float(np.sum(a)))
    model = trained("sb3_ppo", env, {"normalize": normalize, "n_steps": 64, "learning_rate": 0.01})
    ours = load("run", script=peers.__file__)
    for obs in np.array([[90.0], [104], [1e4]]):
        seen = model.get_env().normalize_obs(obs) if normalize else obs
        assert ours.act(obs) == pytest.approx(model.predict(seen, deterministic=True)[0], abs=1e-5)


@pytest.mark.parametrize("peer", ["sb3_ppo", "sb3_trpo"])
def test_on_the_same_work_a_peer_has_our_batch_and_logs_raw_returns(peer):
    work = {"num_envs": 4, "num_steps": 16, "num_minibatches": 2, "update_epochs": 3}
    model = trained(peer, toys.register(reward=lambda a, t: 7.0), speed.in_peers_terms(peer, work))
    assert (model.batch_size, model.n_epochs if peer == "sb3_ppo" else model.n_critic_updates) == (32, 3)
    assert column("run", "global_step") == [64, 128] and column("run", "charts/episodic_return") == [35, 35]


def test_a_peer_is_scored_from_our_first_states(script):
    assert peers.Args.num_envs == script.Args.num_envs


def test_the_returns_job_runs_a_tuned_peer():
    words = "--scripts", "sb3_trpo", "--envs", "Pendulum-v1", "--seeds", 1, "--total-timesteps", 1, "--out", "out"
    command("closer_look.benchmark", "returns", *words)
    (row,), (run,) = table("out/returns.csv"), Path("out").glob("run__*")
    assert -2000 < float(row["mode_return"]) < -500 and json.loads((run / "config.json").read_text())["n_envs"] == 2
    assert [peers.tuned("sb3_trpo", env).get("target_kl") for env in ("HalfCheetah-v4", "Ant-v4")] == [0.04, None]
