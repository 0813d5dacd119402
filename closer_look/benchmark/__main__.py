"""Measure returns or speed. Give the same command again to carry on after an interruption."""

from pathlib import Path

from closer_look.benchmark import paper, race, returns, speed, tricks
from closer_look.benchmark.scores import SAC
from closer_look.cli import Parser, integer
from closer_look.script import SCRIPTS
from common import WORKERS


def add_entries(job: Parser, default: list[str]) -> None:
    about = "ours, mine.py, sb3_ppo or sb3_trpo, with any flags: 'trpo --paper'"
    job.add_argument("--scripts", nargs="+", default=default, help=about)
    job.add_argument("--labels", nargs="+", help="a short name for each of --scripts")


def add_runs(job: Parser) -> None:
    job.add_argument("--seeds", type=integer(0), nargs="+", default=[1, 2, 3], help="one run for each")
    job.add_argument("--total-timesteps", type=integer(1), default=1_000_000, help="in each run")
    job.add_argument("--record", type=Path, help="the file that keeps finished runs' results; else OUT/record.jsonl")


def add_pool(job: Parser) -> None:
    job.add_argument("--jobs", type=integer(1, 1024), default=WORKERS, help="runs at once, on one core each")
    job.add_argument("--no-train", dest="train", action="store_false", help="tabulate only what the record has")


parser = Parser(__doc__)
jobs = parser.add_subparsers(required=True, metavar="JOB")

job = jobs.add_parser("returns", help="train scripts x envs x seeds, into a table and curves")
add_entries(job, SCRIPTS)
job.add_argument("--envs", nargs="+", default=list(SAC), help="Gymnasium ids")
add_runs(job)
add_pool(job)
job.add_argument("--title", default="", help="of the figures")
job.set_defaults(job=returns.main)

job = jobs.add_parser("paper", help="reproduce table 1 of the PPO paper")
job.add_argument("--envs", nargs="+", choices=list(paper.BASELINES), default=list(paper.BASELINES), help="its tasks")
add_runs(job)
add_pool(job)
job.set_defaults(job=paper.main)

job = jobs.add_parser("tricks", help="switch off each of a script's tricks in turn, and see what its score loses")
job.add_argument("--script", choices=list(tricks.TRICKS), default="ppo_clip", help="whose tricks")
job.add_argument("--only", nargs="+", metavar="TRICK", help="some of the names in the table; else all")
job.add_argument("--envs", nargs="+", choices=list(SAC), default=list(SAC), help="Gymnasium ids")
add_runs(job)
add_pool(job)
job.set_defaults(job=tricks.main)

job = jobs.add_parser("race", help="time the scripts and the peers to a given return, one run at a time")
add_entries(job, [*SCRIPTS, "sb3_ppo", "sb3_trpo"])
job.add_argument("--env", default="Walker2d-v4", help="a Gymnasium id")
job.add_argument("--goal", type=float, default=3000, help="the mean return of the last 100 episodes")
add_runs(job)
job.set_defaults(job=race.main)

job = jobs.add_parser("speed", help="time the steps of the scripts, Stable-Baselines3 and the bare simulator")
job.add_argument("--cases", nargs="+", choices=list(speed.CASES), default=list(speed.CASES), help="what to time")
job.add_argument("--turns", type=integer(1), default=9, help="timings of each program, of a second or more each")
job.set_defaults(job=speed.main)

for name, job in jobs.choices.items():
    job.add_argument("--out", type=Path, default=Path("runs", name), help="the folder to write to")
parser.run(lambda options: options.job(options))
