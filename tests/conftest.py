import pytest
import torch

import common
import ppo_clip
import ppo_penalty
import trpo


@pytest.fixture(autouse=True)
def clean_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    common.set_up_torch()
    torch.manual_seed(0)


@pytest.fixture(params=[ppo_clip, ppo_penalty, trpo], ids=lambda module: module.__name__)
def script(request):
    return request.param


@pytest.fixture(params=[ppo_clip, ppo_penalty], ids=lambda module: module.__name__)
def ppo(request):
    return request.param
