"""Reading a checkpoint of any released format as one of the present format."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import RunError, blame, require

FORMAT = 2
KEYS = {"format", "script", "env_id", "args", "global_step", "agent", "optimizer", "normalizers"}


def read(path: Path) -> dict[str, Any]:
    """The checkpoint as it is stored."""
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = "it is cut short, or not a checkpoint" if path.exists() else "no such file"
        raise RunError(f"cannot load {path}: {cause}") from error
    ours = isinstance(saved, dict) and saved.keys() >= KEYS and saved["format"] in range(1, FORMAT + 1)
    require(ours, f"cannot load {path}: it is not a checkpoint of these scripts, in format {FORMAT} or earlier")
    return saved


def load_checkpoint(path: Path) -> dict[str, Any]:
    saved = read(path)
    with blame(f"cannot upgrade the checkpoint {path}"):
        return from_format_1(saved) if saved["format"] == 1 else saved


def last_progress(saved: dict[str, Any]) -> float:
    """How much of the run is done. A finished run has annealed its steps to 0, so it counts as at its last update."""
    args = saved["args"]
    total, size = args["total_timesteps"], args["num_envs"] * args["num_steps"]
    return min(saved["global_step"], (total - 1) // size * size) / total


def from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """The same agent, with settings that mean what they say."""
    args = saved["args"] | {"env_kwargs": None, "paper": False, "init_from": ""}
    args |= {"shrink_obs": True, "norm_actor": False}
    args.pop("recompute_adv", None)
    # Format 1's γ rose over the run. It now stays where it had got to, which is what the critic has learned.
    if args.pop("anneal_gamma", False) and args.get("estimator") != "vine":
        args["gamma"] += 0.75 * last_progress(saved) * (1 - args["gamma"])
    # Its δ and damping were per action dimension, and TRPO's critic had no cap on its gradient.
    if args.pop("scale_kl", False):
        dimensions = len(saved["agent"].get("log_std", [0]))
        args |= {"max_kl": dimensions * args["max_kl"], "cg_damping": dimensions * args["cg_damping"]}
    args.setdefault("max_grad_norm", 0.0)

    # Its normaliser added 1e-8 to the variance, and shrank many observations, which the agent now does.
    obs, returns = (stats if stats["count"] else stats | {"var": 0.0} for stats in saved["normalizers"])
    if obs["count"]:
        obs = obs | {"var": (np.array(obs["var"]) + 1e-8).tolist()}
    agent = saved["agent"] | {"shrink": torch.tensor(min(32 / np.size(obs["mean"]), 1) ** 0.5)}
    # Its TRPO raised σ to a floor on each use.
    if (floor := args.pop("min_log_std", None)) is not None and "log_std" in agent:
        agent["log_std"] = agent["log_std"].clamp(min=floor)

    rest = {key: value for key, value in saved.items() if key not in ("rng", "log_sizes")}
    return rest | {"format": 2, "args": args, "agent": agent, "normalizers": [obs, returns]}
