"""What the tools need of a script, and finding the script that trained a run."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from common import Batch, blame, require

SCRIPTS = ["ppo_clip", "ppo_penalty", "trpo"]


class Script(Protocol):
    """Enough for `load`, `evaluate`, `export` and the benchmark."""

    def Args(self, **settings: Any) -> Any:
        """The dataclass of settings."""

    def Agent(self, obs_size: int, space: Space, args: Any) -> nn.Module:
        """A module from a batch of normalised observations to a distribution over actions."""


class StudiedScript(Script, Protocol):
    """Enough for the three experiments. If `Args` has an `estimator` other than "gae", they also call `collect`."""

    def make_optimizer(self, agent: Any, args: Any) -> torch.optim.Optimizer: ...

    def estimate_advantages(self, agent: Any, batch: Batch, args: Any) -> Batch: ...

    def surrogate(self, pi: Distribution, batch: Batch, args: Any) -> Tensor: ...

    def update(self, agent: Any, optimizer: Any, batch: Batch, args: Any, progress: float) -> dict: ...


def check(module: Any, protocol: type) -> None:
    """Refuse a script that lacks a member of `protocol`, or has one that cannot be called as it says."""
    for name, wanted in inspect.getmembers(protocol, inspect.isfunction):
        if not name.startswith("_"):
            _, *parameters = inspect.signature(wanted).parameters.values()
            arguments = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
            with blame(f"{module.__file__} must define {name}({', '.join(arguments)})"):
                inspect.signature(getattr(module, name)).bind(*arguments)


def load_script(name: str, path: str | Path | None, protocol: type = Script) -> Any:
    """The file at `path`, or else the script `name`, which comes from a run and so must be one of ours."""
    if path is None:
        require(name in SCRIPTS, f"the run was trained by {name!r}: if you trust that file, name it with --script")
        module = importlib.import_module(name)
    else:
        with blame(f"cannot load --script {path}", locate=Path(path).exists()):
            spec: Any = importlib.util.spec_from_file_location(f"closer_look_script_{Path(path).stem}", path)
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        cloudpickle.register_pickle_by_value(module)  # workers could not import it by name
    check(module, protocol)
    return module
