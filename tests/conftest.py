import pytest
import torch

import ppo_clip
import ppo_penalty
import trpo


@pytest.fixture(autouse=True)
def clean_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    torch.manual_seed(0)


@pytest.fixture(params=[ppo_clip, ppo_penalty, trpo], ids=lambda module: module.__name__)
def script(request):
    return request.param


@pytest.fixture(params=[ppo_clip, ppo_penalty], ids=lambda module: module.__name__)
def ppo(request):
    return request.param
