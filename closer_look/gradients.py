"""How well do sampled gradients agree with each other, and with a large-sample one? (Ilyas et al., figs. 1, 2)"""

import argparse
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch

from closer_look.agreement import ESTIMATES, Agreement, cosine, doublings, draw_cosines, mark_batch
from closer_look.cli import Parser, integer
from closer_look.figures import Figure, panels, progress_bar
from closer_look.study import TrainingBatches, estimator, policy_gradient, run_study
from closer_look.trained import Trained
from common import Batch

FRACTIONS = 16, 4  # estimates smaller than a training batch use a 16th and a quarter of one


def measure(trained: Trained, options: argparse.Namespace) -> list[dict]:
    """An estimate larger than a training batch is the mean of the gradients of several."""
    args = trained.args
    bar = progress_bar(options.reference_samples + ESTIMATES * options.samples, f"step {trained.step:,}", "step")
    with bar, TrainingBatches(trained, options.workers) as batches:

        def fresh() -> tuple[Batch, int]:
            batch, steps = batches.next()
            bar.update(min(steps, bar.total - bar.n))
            return trained.script.estimate_advantages(trained.agent, batch, args), steps

        # The reference is itself an estimate. It is summed in two halves, whose agreement shows how good it is.
        halves: list[Any] = [0, 0]
        count = reference_steps = 0
        while reference_steps < options.reference_samples or count < 2:
            batch, steps = fresh()
            halves[count % 2] += policy_gradient(trained, batch, args)
            count, reference_steps = count + 1, reference_steps + steps
        reference, batch_steps = halves[0] + halves[1], reference_steps / count

        small = {fraction: Agreement(1, reference) for fraction in FRACTIONS if len(batch.obs) >= 8 * fraction}
        large = [Agreement(parts, reference) for parts in doublings(options.samples / batch_steps)]
        group = args.vine_actions if estimator(args) == "vine" else 1  # the actions of one state stay together
        for _ in range(ESTIMATES * large[-1].parts):
            batch, steps = fresh()
            for fraction, agreement in small.items():
                rows = torch.arange(max(len(batch.obs) // fraction // group, 1) * group)
                agreement.add(policy_gradient(trained, batch[rows], args), steps * len(rows) / len(batch.obs))
            gradient = policy_gradient(trained, batch, args)
            for agreement in large:
                agreement.add(gradient, steps)

    about = {"batch_samples": batch_steps, "reference_samples": reference_steps}
    about["reference_halves_cosine"] = cosine(*halves).item()
    return [agreement.row() | about for agreement in [*small.values(), *large]]


def draw(rows: list[dict], name: str) -> Figure:
    figure, ((left, right),) = panels(1, 2, f"Gradient estimates of {name}, with 95% intervals", sharey=True)
    for step, group in groupby(rows, itemgetter("global_step")):
        at_step = list(group)
        draw_cosines(left, at_step, "pairwise", f"after {step:,} steps")
        draw_cosines(right, at_step, "reference", f"its halves agree to {at_step[0]['reference_halves_cosine']:.2f}")
    left.set(title="With each other", ylabel="mean cosine")
    right.set(title=f"With a reference of {rows[0]['reference_samples']:,} other steps")
    for ax in left, right:
        mark_batch(ax, rows[-1]["batch_samples"])
    return figure


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("--samples", type=integer(1), default=32_768, help="env steps in the largest estimates")
    parser.add_argument("--reference-samples", type=integer(1), default=200_000, help="env steps in the reference")
    run_study(parser, "gradients", measure, draw, checkpoints=4)
