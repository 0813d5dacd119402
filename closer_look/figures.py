"""The blank figure that every command draws on."""

from typing import Any

from closer_look.cli import needing_extra

with needing_extra():
    from matplotlib.figure import Figure


def panels(rows: int, columns: int, title: str = "", **shared: Any) -> tuple[Figure, Any]:
    """A figure and its [rows, columns] axes."""
    figure = Figure(figsize=(max(4.2 * columns, 7), 3.2 * rows + 0.6), layout="constrained")
    figure.suptitle(title, wrap=True)
    axes = figure.subplots(rows, columns, squeeze=False, **shared)
    for ax in axes.flat:
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes
