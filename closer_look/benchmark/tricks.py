"""Switch off each trick of a script in turn, and tabulate what its score loses."""

import argparse
import shlex
from pathlib import Path

import numpy as np

from closer_look.benchmark import record, scores
from closer_look.benchmark.entries import Entry
from closer_look.benchmark.report import report
from closer_look.benchmark.scores import pick
from common import require

# What undoes each trick: flags or, where there is no flag, the script's text and what to put in its place.
TRICKS: dict[str, dict[str, str | tuple[str, str]]] = {
    "ppo_clip": {
        "norm-obs": "--no-norm-obs",
        "norm-reward": "--no-norm-reward --max-grad-norm 0",  # or the critic's gradient would use up all of the norm
        "norm-adv": "--no-norm-adv",
        "anneal-lr": "--no-anneal-lr",
        "init-log-std": "--init-log-std 0",
        "max-grad-norm": "--max-grad-norm 0",
        "norm-actor": "--no-norm-actor",
        "norm-critic": "--no-norm-critic",
        "shrink-obs": "--no-shrink-obs",
        "freeze": ("progress >= 0.7", "False"),
        "init-weights": ("            nn.init.", "            # nn.init."),
        "adam-eps": ("eps=1e-5", "eps=1e-8"),
    },
    "trpo": {
        "critic": "--estimator single-path",
        "anneal-kl": "--no-anneal-kl",
        "cg-damping": "--cg-damping 0",
    },
}


def without(script: str, trick: str, out: Path) -> Entry:
    undo = TRICKS[script][trick]
    if isinstance(undo, str):
        return Entry(f"{script} {undo}", trick)
    copy = out / f"without-{trick}" / f"{script}.py"
    copy.parent.mkdir(parents=True, exist_ok=True)
    text = Entry(script, script).path.read_text("utf-8")
    require(undo[0] in text, f"cannot switch off {trick}: {script}.py no longer has {undo[0].strip()!r}")
    copy.write_text(text.replace(*undo), "utf-8")
    return Entry(shlex.quote(str(copy)), trick)


def main(options: argparse.Namespace) -> None:
    script, envs = options.script, list(dict.fromkeys(options.envs))
    tricks = list(dict.fromkeys(options.only or TRICKS[script]))
    require({*tricks} <= {*TRICKS[script]}, f"--only must be among the tricks of {script}: {' '.join(TRICKS[script])}")
    rows = record.results([Entry(script, script), *(without(script, x, options.out) for x in tricks)], options)

    def cells(label: str) -> list[str]:
        returns = ([row["mode_return"] for row in pick(rows, script=label, env=env)] for env in envs)
        return [*(f"{np.mean(seeds):.0f}" if seeds else "" for seeds in returns), str(len(pick(rows, script=label)))]

    def change(trick: str) -> str:
        """On the envs that both have run on. The defaults' spread over seeds stands for the trick's too."""
        both = [env for env in envs if pick(rows, script=trick, env=env) and pick(rows, script=script, env=env)]
        if not both:
            return ""
        off, on = (scores.shares(pick(rows, script=label), both) for label in (trick, script))
        of_off, of_on = scores.standard_error(off, noise_from=on), scores.standard_error(on)
        noise = "" if of_off is None or of_on is None else f" +- {np.hypot(of_off, of_on):.2f}"
        partly = f" on {len(both)} of {len(envs)} envs" if both != envs else ""
        return f"{scores.score(off) - scores.score(on):+.2f}{noise}{partly}"

    table = [["Switched off", *envs, "Runs", "Change in score"], ["nothing", *cells(script), ""]]
    table += [[trick, *cells(trick), change(trick)] for trick in tricks if pick(rows, script=trick)]
    caption = (
        f"{script} after {options.total_timesteps:,} steps: the final policy's mode, as a mean over seeds. The score "
        "is its mean share of SAC's published return, +- a standard error from the defaults' spread over seeds, "
        "which is too small for a change that makes training unsteady."
    )
    report(options.out / "tricks.md", caption + record.divergence_note(rows), table)
