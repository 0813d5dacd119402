"""Returns and speed, of the scripts and their peers. Run `python -m closer_look.benchmark --help`."""
