from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, Normal

from common import Normalizer, gae, kl


@pytest.mark.parametrize("seed", range(25))
def test_gae_is_the_direct_sum(seed):
    rng = np.random.default_rng(seed)
    size, gamma, lam = rng.integers(1, 30), rng.choice([0, 0.9, 1]), rng.choice([0, 0.5, 0.95, 1])
    rewards, values, next_values = rng.normal(size=(3, size))
    terminated, truncated = rng.random((2, size)) < 0.2
    last = terminated | truncated | (np.arange(size) == size - 1)

    expected = np.zeros(size)
    for t in range(size):
        for u in range(t, size):
            future = 0 if terminated[u] else next_values[u]
            expected[t] += (gamma * lam) ** (u - t) * (rewards[u] + gamma * future - values[u])
            if last[u]:
                break

    batch = SimpleNamespace(rewards=torch.tensor(rewards), terminated=torch.tensor(terminated), last=torch.tensor(last))
    found = gae(batch, torch.tensor(values), torch.tensor(next_values), gamma, lam)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_kl_is_from_old_to_new():
    old, new = Categorical(torch.tensor([0.5, 0.5])), Categorical(torch.tensor([0.9, 0.1]))
    assert kl(old, new).item() == pytest.approx(0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1))
    old, new = (Independent(Normal(torch.full([3], mean), std), 1) for mean, std in [(0.0, 1.0), (1.0, 2.0)])
    assert kl(old, new).item() == pytest.approx(3 * (np.log(2) + 2 / 8 - 0.5))


def test_kl_survives_underflow():
    old, new = (Categorical(logits=torch.tensor([0.0, x])) for x in (-100.0, -110.0))
    assert kl(old, new).item() == pytest.approx(0, abs=1e-30)
    old, new = (Independent(Categorical(logits=pi.logits.expand(3, 2)), 1) for pi in (old, new))
    assert kl(old, new).item() == pytest.approx(0, abs=1e-30)


def test_normalizer_matches_numpy_on_all_rows():
    x = np.random.default_rng(0).normal(1e6, [1, 5], (100, 2))
    normalize = Normalizer()
    for part in np.split(x, [1, 30]):
        normalize.update(part)
    np.testing.assert_allclose(normalize(x), (x - x.mean(0)) / x.std(0), atol=1e-5)
    assert normalize(np.zeros((1, 2))).tolist() == [[-10, -10]]
