"""Write a trained policy as one file, from flat, raw observations to legal actions, that needs no more of ours."""

import argparse
import logging
import os
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, flatdim
from torch import Tensor, nn

from closer_look.cli import Parser
from closer_look.trained import Trained, load
from common import action_mapper, blame, require


class Policy(nn.Module):
    """`Trained.act` on a batch, in torch alone: [B, obs_size] → [B, *action_space.shape]."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        space: Any = trained.action_space
        stats = trained.normalize
        self.agent, self.shape, self.continuous = trained.agent, space.shape, isinstance(space, Box)
        self.dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        self.standardises = bool(stats.count)
        self.mean = nn.Buffer(torch.tensor(stats.mean))
        self.std = nn.Buffer(torch.tensor(np.sqrt(np.where(stats.var, stats.var, 1))))

        # The map to legal actions is affine up to its bounds, so two of its values give it.
        to_env = action_mapper(Box(space.low, space.high, dtype=np.float64) if self.continuous else space)
        zero, one = (np.array(to_env(np.full((1, *space.shape), x))[0]) for x in (0, 1))
        self.zero = nn.Buffer(torch.tensor(zero.astype(float if self.continuous else np.int64)))
        if self.continuous:
            self.slope = nn.Buffer(torch.tensor(one - zero))
            self.low, self.high = (nn.Buffer(torch.tensor(x.astype(float))) for x in (space.low, space.high))

    def forward(self, obs: Tensor) -> Tensor:
        if self.standardises:  # in float64, as in training: 1000.001 − 1000 needs the digits
            obs = ((obs.double() - self.mean) / self.std).clamp(-10, 10).float()
        actions = self.agent(obs).mode.reshape(obs.shape[0], *self.shape)
        if self.continuous:
            return (self.zero + self.slope * actions.double()).clamp(self.low, self.high).to(self.dtype)
        return (self.zero + actions).to(self.dtype)


def export(trained: Trained, path: Path) -> None:
    example, any_batch = (torch.zeros(2, flatdim(trained.obs_space)),), ({0: torch.export.Dim("batch")},)
    policy = Policy(trained).requires_grad_(False).eval()
    if path.suffix == ".pt2":
        torch.export.save(torch.export.export(policy, example, dynamic_shapes=any_batch), path)
    else:
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the libraries that it could do without
        names: Any = {"input_names": ["obs"], "output_names": ["actions"]}
        torch.onnx.export(policy, example, path, dynamic_shapes=any_batch, external_data=False, verbose=False, **names)


def main(options: argparse.Namespace) -> None:
    out = options.out.absolute()  # an env may change the working directory
    require(out.suffix in (".pt2", ".onnx"), f"--out must end in .pt2 or .onnx, not {out.name!r}")
    require(out.suffix == ".pt2" or find_spec("onnxscript"), "ONNX needs one more package: pip install onnxscript")
    require(out.parent.is_dir() and not out.is_dir(), f"cannot write --out {out}")
    trained = load(options.run, options.env, options.script)
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:  # a failure leaves an earlier file as it was
        with blame("torch cannot export this Agent"), warnings.catch_warnings(action="ignore"):
            export(trained, Path(folder, out.name))
        os.replace(Path(folder, out.name), out)
    shape = ", ".join(map(str, ["batch", *(trained.action_space.shape or ())]))
    print(f"{out} maps float32 observations [batch, {flatdim(trained.obs_space)}] to actions [{shape}]")


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_run_arguments()
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .pt2 or .onnx file")
    parser.run(main)
