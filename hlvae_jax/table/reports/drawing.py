"""Matplotlib helpers that the plots share: axes, escaped labels, and lines with interval bands."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hlvae_jax.table.frames.adapters import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LINES = 10  # the length of the default color cycle

_MAX_TICKS = 40
_MAX_LABEL_LENGTH = 36
_MAX_HORIZONTAL_CHARACTERS = 30  # in all the tick labels of an x axis; more are rotated
_DODGE_WIDTH = 0.07  # the horizontal offset between the markers of two lines at one level


def get_axes(ax: "Axes | None") -> "Axes":
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install 'hlvae-jax[plots]'.") from error
    _, new_axes = pyplot.subplots(layout="constrained")
    return new_axes


def format_label(label: Any) -> str:
    """Return `label` with long lines truncated, and with `$` escaped so that it is not mathtext."""
    lines = [
        line if len(line) <= _MAX_LABEL_LENGTH else f"{line[:24]}…{line[-11:]}"
        for line in str(label).split("\n")
    ]
    return "\n".join(lines).replace("$", r"\$")


def set_category_ticks(axis: Any, labels: Sequence[Any]) -> None:
    """Label the positions 0, 1, ... of `axis`. If there are many, only every nth is labeled."""
    stride = math.ceil(len(labels) / _MAX_TICKS)
    tick_labels = labels[::stride]
    axis.set_ticks(range(0, len(labels), stride), list(map(format_label, tick_labels)))
    character_count = sum(len(str(label)) for label in tick_labels)
    if axis.axis_name == "x" and character_count > _MAX_HORIZONTAL_CHARACTERS:
        axis.set_tick_params(labelrotation=90)


def set_date_ticks(ax: "Axes") -> None:
    """Format the ticks of the x axis as concise dates."""
    from matplotlib.dates import ConciseDateFormatter

    ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def plot_zero_line(ax: "Axes") -> None:
    """Draw a horizontal reference line at 0, behind the data."""
    ax.axhline(0, color="0.6", linewidth=0.8, zorder=0)


def plot_interval_lines(
    ax: "Axes",
    table: Table,
    key_names: Sequence[Any],
    categorical_names: Sequence[Any],
    value_name: str,
) -> None:
    """Plot the column `value_name`, with the interval from the columns "lower" and "upper".

    The x axis is the first of `key_names` that is not in `categorical_names`, or else the first.
    Each combination of the other keys is one line.
    """
    key_columns = [table.read_column(name) for name in key_names]
    x_column, *group_columns = sorted(key_columns, key=lambda key: key.name in categorical_names)
    values, lower, upper = (
        table.read_column(name).values for name in (value_name, "lower", "upper")
    )
    is_unordered = x_column.name in categorical_names
    has_category_axis = is_unordered or x_column.values.dtype == object
    positions = x_column.factorization[1] if has_category_axis else x_column.values
    x_label = format_label(x_column.name)
    if positions.dtype.kind == "m":
        positions = positions / np.timedelta64(1, "D")
        x_label += " (days)"

    rows_by_group: dict[str, list[int]] = {}
    for row in range(len(table)):
        group = ", ".join(_format_key(column.name, column.values[row]) for column in group_columns)
        rows_by_group.setdefault(group, []).append(row)
    groups = list(rows_by_group)[:MAX_LINES]

    handles = []
    for index, group in enumerate(groups):
        rows = rows_by_group[group]
        x = positions[rows]
        color = f"C{index}"
        if has_category_axis:
            x = x + (index - (len(groups) - 1) / 2) * _DODGE_WIDTH
            ax.vlines(x, lower[rows], upper[rows], color=color, alpha=0.25, linewidth=6)
            style = "D" if is_unordered else "D-"
        else:
            ax.fill_between(x, lower[rows], upper[rows], color=color, alpha=0.2, linewidth=0)
            style = "-"
        handles += ax.plot(x, values[rows], style, color=color)

    if has_category_axis:
        levels, _ = x_column.factorization
        set_category_ticks(ax.xaxis, levels)
        ax.set_xlim(-0.5, len(levels) - 0.5)
    if group_columns:
        title = f"{MAX_LINES} of {len(rows_by_group)}" if len(rows_by_group) > MAX_LINES else None
        # Without the space, Matplotlib would omit a label that starts with an underscore.
        ax.legend(handles, [f" {group}" for group in groups], fontsize="small", title=title)
    ax.set_xlabel(x_label)
    if positions.dtype.kind == "M":
        set_date_ticks(ax)


def _format_key(name: Any, value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else format_label(value)
    return f"{format_label(name)} = {text}"
