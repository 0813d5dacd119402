import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from helpers import command, python, refusal, saved, train

import ppo_clip
import trpo
from closer_look import load

ACTIONS = {
    "box": Box(np.float32([[5, -np.inf], [-0.01, 2]]), np.float32([[35, np.inf], [0.01, np.inf]])),
    "scalar": Box(-2, 2, (), np.float64),
    "discrete": Discrete(4, start=-1),
    "choices": MultiDiscrete([[2, 5], [3, 1]], start=[[-3, 0], [7, 1]]),
    "switches": MultiBinary([2, 3]),
}
# Each runs where our code, the simulator and the other runtime cannot be imported.
RUNTIMES = {
    ".pt2": ("onnxruntime", "import torch", "torch.export.load(path).module()(torch.tensor(obs)).numpy()"),
    ".onnx": ("torch", "import onnxruntime", "onnxruntime.InferenceSession(path).run(None, {'obs': obs})[0]"),
}
PROGRAM = """
import json, sys
sys.modules.update(dict.fromkeys(["common", "closer_look", "ppo_clip", "trpo", "gymnasium", "mujoco", "{}"]))
import numpy as np
{}
found = {{}}
for path in sys.argv[1:]:
    found[path] = [{} for obs in np.split(np.load("obs.npy"), [1, 3])]
    found[path] = np.concatenate(found[path]).tolist(), str(found[path][0].dtype)
print(json.dumps(found))
"""


@pytest.mark.parametrize("suffix", RUNTIMES)
def test_the_file_acts_like_the_agent_with_nothing_of_ours(suffix):
    seen = Box(np.float32([-1] * 39 + [99]), np.float32([1] * 39 + [101]), seed=0)
    obs = np.array([seen.sample() for _ in range(49)] + [np.zeros(40)], np.float32)
    np.save("obs.npy", obs)
    for number, (name, space) in enumerate(ACTIONS.items()):
        env = toys.register(actions=space, space=seen)
        run = train([ppo_clip, trpo][number % 2], env=env, run_dir=name, norm_obs=name != "scalar")
        state = saved(run)
        state["agent"]["actor.6.weight"].normal_()  # so that the actions vary, and some need clipping
        torch.save(state, run / "checkpoint.pt")
        command("closer_look.export", run, "--out", name + suffix)

    found = json.loads(python("-c", PROGRAM.format(*RUNTIMES[suffix]), *(name + suffix for name in ACTIONS)).stdout)
    for name, space in ACTIONS.items():
        actions, trained = np.array(*found[name + suffix]), load(name)
        assert actions.dtype == space.dtype and all(space.contains(np.asarray(action)) for action in actions)
        np.testing.assert_allclose(actions, [trained.act(x) for x in obs], rtol=1e-4, atol=1e-4)
        assert len(np.unique(actions, axis=0)) > 1
    assert {path.name for path in Path().glob("*.*")} == {"obs.npy", *(name + suffix for name in ACTIONS)}


def test_a_bad_out_is_refused():
    run = train(ppo_clip)
    assert ".pt2 or .onnx" in refusal("closer_look.export", run, "--out", "policy.pt")
    assert "cannot write" in refusal("closer_look.export", run, "--out", "nowhere/policy.pt2")
