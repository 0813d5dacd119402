"""One number for a script: its returns as shares of SAC's, averaged over the envs."""

import numpy as np

# Tianshou's published returns of SAC after 1M steps, on the v3 tasks.
SAC = {"Walker2d-v4": 5007, "Hopper-v4": 3542, "HalfCheetah-v4": 12139, "Ant-v4": 5850, "Humanoid-v4": 5489}


def pick(rows: list[dict], **wanted: object) -> list[dict]:
    return [row for row in rows if wanted.items() <= row.items()]


def shares(rows: list[dict], envs: list[str]) -> list[np.ndarray]:
    """For each env, each seed's return as a share of SAC's."""
    return [np.array([row["mode_return"] for row in pick(rows, env=env)]) / SAC[env] for env in envs]


def score(by_env: list[np.ndarray]) -> float:
    return float(np.mean([seeds.mean() for seeds in by_env]))


def standard_error(by_env: list[np.ndarray], noise_from: list[np.ndarray] | None = None) -> float | None:
    """Of `score`. Each env's variance is that of its seeds, or of those in `noise_from`. None if there is only one."""
    noise_from = noise_from or by_env
    if min(map(len, noise_from)) < 2:
        return None
    variances = [noise.var(ddof=1) / len(seeds) for seeds, noise in zip(by_env, noise_from, strict=True)]
    return float(np.sqrt(sum(variances))) / len(by_env)


def with_error(by_env: list[np.ndarray]) -> str:
    """The score as a table has it, which is blank until every env has a run."""
    if not all(map(len, by_env)):
        return ""
    error = standard_error(by_env)
    return f"{score(by_env):.2f}" + ("" if error is None else f" +- {error:.2f}")


def failed(row: dict) -> bool:
    """Under half of SAC's return. On HalfCheetah, where no on-policy method comes near SAC, under a third."""
    return row["mode_return"] < SAC[row["env"]] / (3 if row["env"] == "HalfCheetah-v4" else 2)
