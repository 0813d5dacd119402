"""Measure returns or speed. Give the same command again to carry on after an interruption."""

from pathlib import Path

from closer_look.benchmark import returns, speed
from closer_look.cli import Parser, integer
from closer_look.script import SCRIPTS
from common import WORKERS

ENVS = ["Walker2d-v4", "Hopper-v4", "HalfCheetah-v4", "Ant-v4", "Humanoid-v4"]

parser = Parser(__doc__)
jobs = parser.add_subparsers(required=True, metavar="JOB")

job = jobs.add_parser("returns", help="train scripts x envs x seeds, into a table and curves")
job.add_argument("--scripts", nargs="+", default=SCRIPTS, help="ours or mine.py, with any flags: 'trpo --paper'")
job.add_argument("--labels", nargs="+", help="a short name for each of --scripts")
job.add_argument("--envs", nargs="+", default=ENVS, help="Gymnasium ids")
job.add_argument("--seeds", type=integer(0), nargs="+", default=[1, 2, 3], help="one run for each")
job.add_argument("--total-timesteps", type=integer(1), default=1_000_000, help="in each run")
job.add_argument("--jobs", type=integer(1, 1024), default=WORKERS, help="runs at once, on one core each")
job.add_argument("--out", type=Path, default=Path("runs/returns"), help="the folder to write to")
job.set_defaults(job=returns.main)

job = jobs.add_parser("speed", help="time the scripts, Stable-Baselines3 and the bare simulator")
job.add_argument("--cases", nargs="+", choices=list(speed.CASES), default=list(speed.CASES), help="what to time")
job.add_argument("--turns", type=integer(1), default=9, help="timings of each program, of a second or more each")
job.add_argument("--out", type=Path, default=Path("runs/speed"), help="the folder to write to")
job.set_defaults(job=speed.main)

parser.run(lambda options: options.job(options))
