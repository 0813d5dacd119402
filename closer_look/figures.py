"""The blank figure that every command draws on."""

from typing import Any

from closer_look.cli import needing_extra

with needing_extra():
    from matplotlib.figure import Figure


def panels(rows: int, columns: int, title: str = "", **shared: Any) -> tuple[Figure, Any]:
    """A figure and its [rows, columns] axes."""
    figure = Figure(figsize=(max(4.2 * columns, 7), 3.6 * rows + 0.6), layout="constrained")
    figure.suptitle(title, wrap=True)
    axes = figure.subplots(rows, columns, squeeze=False, **shared)
    for ax in axes.flat:
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def legend(ax: Any) -> None:
    """Under the axes, where it hides no data. Long labels get a row each."""
    longest = max(map(len, ax.get_legend_handles_labels()[1]))
    under = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.5}
    ax.legend(fontsize="small", frameon=False, ncols=1 if longest > 26 else 2, **under)
