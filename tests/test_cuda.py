"""--device cuda, against the same work on the CPU. Without a GPU, these tests are skipped."""

import pytest
import torch
import toys
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from helpers import ENVIRON, column, command, flags, python, saved, table, train, weights

import ppo_clip
import ppo_penalty
import trpo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

# The devices shuffle differently, so one minibatch holds the whole batch.
WHOLE = {"num_minibatches": 1}


def assert_same_on_both_devices(script, **settings):
    settings |= WHOLE | {"total_timesteps": 1, "keep_every": 1}
    on_cpu, on_gpu = (train(script, device=device, **settings) for device in ("cpu", "cuda"))
    assert weights(on_gpu).is_cuda
    start = weights(on_cpu, "checkpoints/0000000000.pt")
    assert (weights(on_gpu).cpu() - weights(on_cpu)).norm() < 0.01 * (weights(on_cpu) - start).norm()
    assert table(on_gpu / "episodes.csv") == table(on_cpu / "episodes.csv")


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (ppo_clip, {}),
        (ppo_clip, {"shared_network": True, "ent_coef": 0.01, "target_kl": 0.01}),
        (ppo_penalty, {}),
        *((trpo, {"estimator": estimator}) for estimator in ("gae", "single-path", "vine")),
        *((trpo, {"step": step}) for step in ("natural", "vanilla")),
        (trpo, {"fisher": "empirical"}),
    ],
)
def test_an_iteration_is_the_same_as_on_the_cpu(script, settings):
    assert_same_on_both_devices(script, **settings)


@pytest.mark.parametrize("space", [Discrete(3), MultiDiscrete([2, 4]), MultiBinary(3)], ids=str)
def test_so_it_is_with_discrete_actions(script, space):
    env = toys.register(actions=space, obs=float, reward=lambda action, t: torch.tensor(action).sum().item())
    assert_same_on_both_devices(script, env=env)


def test_workers_change_nothing_on_a_gpu(script):
    alone, shared = (train(script, device="cuda", workers=workers) for workers in (1, 3))
    assert torch.equal(weights(alone), weights(shared))


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
def test_a_run_carries_on_with_another_device(script, first, second):
    run = train(script, device=first)
    before = saved(run)["optimizer"]["state"][0]["step"].item()
    command(script.__name__, "--resume", run, "--device", second, "--total-timesteps", 384)
    assert column(run, "global_step") == list(range(64, 385, 64))
    assert weights(run).device.type == second
    assert saved(run)["optimizer"]["state"][0]["step"].item() == 2 * before


def test_a_run_from_a_gpu_opens_where_there_is_none(script):
    run, hidden = train(script, device="cuda"), ENVIRON | {"CUDA_VISIBLE_DEVICES": ""}
    assert "Drift-v0" in python("-m", "closer_look.evaluate", run, "--env", "toys:Drift-v0", env=hidden).stdout
    python(script.__file__, *flags(env="toys:Drift-v0", init_from=run, run_dir="next"), env=hidden)
    assert column("next", "global_step") == [64, 128, 192]
