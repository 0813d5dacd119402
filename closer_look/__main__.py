"""`closer-look NAME ...` is `python -m closer_look.NAME ...`."""

import argparse
import runpy
import sys

COMMANDS = ["evaluate", "plot", "export", "upgrade", "benchmark", "gradients", "values", "landscape"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="closer-look", epilog="Each command has its own --help.")
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    runpy.run_module(f"closer_look.{command}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
