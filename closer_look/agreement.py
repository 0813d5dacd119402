"""How well independent estimates of one gradient agree, in memory that does not grow with the sample."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

ESTIMATES = 10  # in each trial, as in Ilyas et al.


def cosine(a: Tensor, b: Tensor) -> Tensor:
    return normalize(a, dim=-1, eps=1e-30) @ normalize(b, dim=-1, eps=1e-30).t()


class Agreement:
    """Deals gradients out in turn to 10 estimates, until each is the sum of `parts`. That is one trial."""

    def __init__(self, parts: int, reference: Tensor | None = None) -> None:
        self.parts, self.reference = parts, reference
        self.dealt, self.samples = 0, 0.0
        self.sums: Any = None  # [10, P]
        self.cosines: dict[str, list[float]] = defaultdict(list)  # one for each estimate of each finished trial

    def add(self, gradient: Tensor, samples: float) -> None:
        if self.dealt % (ESTIMATES * self.parts) == 0:
            self.sums = torch.zeros(ESTIMATES, len(gradient), dtype=gradient.dtype)
        self.sums[self.dealt % ESTIMATES] += gradient
        self.dealt += 1
        self.samples += samples
        if self.dealt % (ESTIMATES * self.parts) == 0:
            with_others = cosine(self.sums, self.sums).fill_diagonal_(0).sum(1) / (ESTIMATES - 1)
            self.cosines["pairwise"] += with_others.tolist()
            if self.reference is not None:
                self.cosines["reference"] += cosine(self.sums, self.reference).tolist()

    def row(self) -> dict[str, float]:
        """The mean cosines, each with the half-width of its 95% interval."""
        row = {"samples": self.parts * self.samples / self.dealt, "estimates": len(self.cosines["pairwise"])}
        for name, values in self.cosines.items():
            # Each pair counts for both of its members, which doubles the standard error of a pairwise mean.
            error = np.std(values, ddof=1) / math.sqrt(len(values)) * (2 if name == "pairwise" else 1)
            row |= {f"{name}_cosine": float(np.mean(values)), f"{name}_interval": float(1.96 * error)}
        return row


def doublings(most: float) -> list[int]:
    """1, 2, 4, ... and last `most`, rounded up."""
    most = math.ceil(most)
    return [2**k for k in range(most.bit_length()) if 2**k < most] + [most]


def draw_cosines(ax: Any, rows: list[dict], name: str, label: str) -> None:
    """One line of the cosine `name` against the sample count."""
    samples, mean, interval = np.array([[r["samples"], r[f"{name}_cosine"], r[f"{name}_interval"]] for r in rows]).T
    (line,) = ax.plot(samples, mean, marker="o", markersize=3, label=label)
    ax.fill_between(samples, mean - interval, mean + interval, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set(xscale="log", xlabel="env steps in each estimate")


def mark_batch(ax: Any, samples: float) -> None:
    ax.axhline(0, color="grey", linewidth=0.8)
    ax.axvline(samples, color="black", linestyle=":", label="training batch")
    ax.set_ylim(top=1.02)
    ax.legend(fontsize="small")
