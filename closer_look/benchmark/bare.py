"""Step one env with random actions without end, and log its steps and seconds as the scripts do."""

import argparse
import itertools
import time
from contextlib import ExitStack
from pathlib import Path

from closer_look.cli import Parser
from common import make_env


def main(options: argparse.Namespace) -> None:
    env = make_env(options.env, {}, ExitStack()).env
    actions = [env.action_space.sample() for _ in range(2000)]
    env.reset(seed=0)
    options.run_dir.mkdir()
    with (options.run_dir / "progress.csv").open("w", buffering=1) as file:
        print("global_step,charts/wall_time", file=file)
        for steps in itertools.count(0, len(actions)):
            file.write(f"{steps},{time.monotonic()}\n")
            for action in actions:
                if any(env.step(action)[2:4]):
                    env.reset()


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("--env", required=True)
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.run(main)
