"""Figures and tables, as every command writes them."""

import csv
import sys
from pathlib import Path
from typing import Any

try:
    from matplotlib.figure import Figure
    from tqdm import tqdm
except ModuleNotFoundError as error:
    sys.exit(f"error: this command needs {error.name}: in the checkout, run pip install '.[closer-look]'")


def panels(rows: int, columns: int, title: str = "", **shared: Any) -> tuple[Figure, Any]:
    """A figure and its [rows, columns] axes."""
    figure = Figure(figsize=(max(4.2 * columns, 7), 3.2 * rows + 0.6), layout="constrained")
    figure.suptitle(title, wrap=True)
    axes = figure.subplots(rows, columns, squeeze=False, **shared)
    for ax in axes.flat:
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def progress_bar(total: int, name: str, unit: str) -> tqdm:
    """In a log file, it adds a line only now and then."""
    return tqdm(total=total, desc=name, unit=unit, mininterval=0.2 if sys.stderr.isatty() else 15)


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, {key: None for row in rows for key in row}, lineterminator="\n")
        writer.writeheader()
        writer.writerows({k: f"{v:.6g}" if isinstance(v, float) else v for k, v in row.items()} for row in rows)
