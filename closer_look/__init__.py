"""Tools that look at runs. `load` opens a trained agent; each command runs as `python -m closer_look.NAME`."""

from closer_look.trained import Trained, load

__all__ = ["Trained", "load"]
