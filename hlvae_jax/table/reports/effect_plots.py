"""Plots of covariate effects, mean trajectories and sensitivity analyses."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hlvae_jax.table.frames.adapters import Frame, Table, wrap_frame
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.reports.drawing import (
    MAX_LINES,
    format_label,
    get_axes,
    plot_interval_lines,
    plot_zero_line,
    set_category_ticks,
)
from hlvae_jax.table.results.effects import Effects
from hlvae_jax.table.results.trajectories import Trajectories

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ANNOTATED_CELLS = 150  # a larger grid has no room for its p-values


def effect(effects: Effects, outcome: Any, term: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Plot a term's effect along its first numeric covariate, with a line for each other value.

    A term of several covariates is shown as the outcome's marginal mean. Its centered interaction
    would seem to favor one group at the start, and the other at the end.

    Parameters
    ----------
    effects, outcome, term
        The result of `model.effects`, and the arguments of its `curve`.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = hl.plots.effect(model.effects(), "scan_1", "entry_age")
    """
    is_interaction = len(effects.covariates(term)) > 1
    is_marginal_mean = is_interaction and effects.compares_groups
    ax = get_axes(ax)
    curve = wrap_frame(effects.curve(outcome, term, whole=is_marginal_mean))
    key_names = curve.column_names[:-3]  # all but "effect", "lower" and "upper"
    plot_interval_lines(ax, curve, key_names, [*effects.labelled, "category"], "effect")
    label = format_label(outcome)
    if "category" in curve.column_names:
        label = f"P of {label}"
    if is_marginal_mean:
        ax.set_ylabel(f"mean {label}")
        return ax
    plot_zero_line(ax)
    prefix = "interaction alone, which compares no groups:\n" if is_interaction else "effect on "
    ax.set_ylabel(prefix + label)
    return ax


def shares(effects: Effects, outcome: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the terms that account for the largest fractions of an outcome's explained variance.

    Parameters
    ----------
    effects, outcome
        The result of `model.effects`, and an outcome's name.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = hl.plots.shares(model.effects(), "scan_1")
    """
    table = wrap_frame(effects.shares)
    ax = get_axes(ax)
    outcome_names, terms, fractions = (
        table.read_column(name).values for name in table.column_names
    )
    rows = np.flatnonzero([str(name) == str(outcome) for name in outcome_names])
    if not len(rows):
        distinct_names = list(dict.fromkeys(outcome_names))
        raise ValueError(f"{outcome!r} is not among the outcomes: {format_list(distinct_names)}.")
    rows = rows[np.argsort(fractions[rows])][-MAX_LINES:]
    ax.barh(range(len(rows)), 100 * fractions[rows])
    set_category_ticks(ax.yaxis, list(terms[rows]))
    ax.set(xlabel=f"% of explained variance of {format_label(outcome)}")
    ax.tick_params("y", labelsize="x-small")
    return ax


def trajectories(
    result: Trajectories, *, contrasts: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """Plot each group's mean trajectory, with its interval.

    Parameters
    ----------
    result
        The result of `model.trajectories`.
    contrasts
        Whether to plot each group minus the reference group. Use this to assess differences: the
        intervals of two means can overlap although the groups differ.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = hl.plots.trajectories(model.trajectories(frame, "scan_1", by="group"))
    """
    if contrasts and result.by is None:
        raise ValueError("Contrasts need groups. Pass by= to model.trajectories.")
    curve = wrap_frame(result.contrasts if contrasts else result.means)
    ax = get_axes(ax)
    value_name = "contrast" if contrasts else "mean"
    key_names = curve.column_names[: curve.column_names.index(value_name)]
    group_names = [] if result.by is None else key_names[:1]
    plot_interval_lines(ax, curve, key_names, [*group_names, "category"], value_name)
    quantity = "probability of" if "category" in key_names else "mean"
    label = f"{quantity} {format_label(result.outcome)}"
    if contrasts:
        plot_zero_line(ax)
        label += f", minus that of {format_label(result.reference)}"
    ax.set_ylabel(label)
    return ax


def tipping_points(grid: Frame, *, alpha: float = 0.05, ax: "Axes | None" = None) -> "Axes":
    """Plot the estimate against one group's shift, or the p-values over the shifts of two groups.

    Parameters
    ----------
    grid
        The result of `prediction.tipping_points`.
    alpha
        The significance level.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> grid = {"shift of drug": [0, 1], "estimate": [-2, -1], "lower": [-3, -2], "upper": [-1, 0]}
    >>> ax = hl.plots.tipping_points(pd.DataFrame(grid | {"p_value": [0.01, 0.06]}))
    """
    table = wrap_frame(grid)
    ax = get_axes(ax)
    shift_names = [name for name in table.column_names if name.startswith("shift of ")]
    varying_names = [
        name for name in shift_names if len(table.read_column(name).factorization[0]) > 1
    ]
    match varying_names or shift_names[:1]:
        case [shift_name]:
            _plot_estimates(ax, table, shift_name, alpha)
        case [x_name, y_name]:
            _plot_p_values(ax, table, x_name, y_name, alpha)
        case _:
            raise ValueError("The plot takes the shifts of one or two groups. Select some rows.")
    return ax


def _plot_estimates(ax: "Axes", table: Table, shift_name: str, alpha: float) -> None:
    is_significant = table.read_column("p_value").values < alpha
    plot_interval_lines(ax, table, [shift_name], [], "estimate")
    x = table.read_column(shift_name).values
    y = table.read_column("estimate").values
    ax.plot(x[is_significant], y[is_significant], "o", color="C0", label=f"p < {alpha:g}")
    ax.plot(x[~is_significant], y[~is_significant], "x", color="C3", label=f"p ≥ {alpha:g}")
    plot_zero_line(ax)
    ax.set_ylabel("estimate")
    ax.legend()


def _plot_p_values(ax: "Axes", table: Table, x_name: str, y_name: str, alpha: float) -> None:
    p_values = table.read_column("p_value").values
    x_shifts, x_indices = table.read_column(x_name).factorization
    y_shifts, y_indices = table.read_column(y_name).factorization
    image = np.zeros((len(y_shifts), len(x_shifts)))
    image[y_indices, x_indices] = p_values < alpha
    ax.imshow(image, "Blues", vmin=0, vmax=2.5, origin="lower", aspect="auto")
    if image.size <= _MAX_ANNOTATED_CELLS:
        for x, y, p_value in zip(x_indices, y_indices, p_values, strict=True):
            ax.text(x, y, _format_p_value(p_value), ha="center", va="center", size="small")
    set_category_ticks(ax.xaxis, [f"{shift:g}" for shift in x_shifts])
    set_category_ticks(ax.yaxis, [f"{shift:g}" for shift in y_shifts])
    title = f"p-values; shaded if below {alpha:g}"
    ax.set(xlabel=format_label(x_name), ylabel=format_label(y_name), title=title)


def _format_p_value(p_value: float) -> str:
    if p_value < 0.001:
        return "<.001"
    return f"{p_value:.3f}".removeprefix("0") if p_value < 0.9995 else "1"
