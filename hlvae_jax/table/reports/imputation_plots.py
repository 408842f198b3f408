"""Plots of a table's missing values, and of the values that a model imputes for them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hlvae_jax.table.estimators.estimator import Estimator
from hlvae_jax.table.frames.adapters import Frame, Table, wrap_frame
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.reports.drawing import (
    format_label,
    get_axes,
    set_category_ticks,
    set_date_ticks,
)
from hlvae_jax.table.reports.missing_values import compute_missing_masks
from hlvae_jax.table.results.prediction import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ROW_BINS = 400  # the width of the missingness image
_HISTOGRAM_BINS = 20
_MAX_INTEGER_BINS = 40  # an integer outcome with a smaller range has a bin for each value


def subject(
    model: Estimator,
    frame: Frame,
    subject: Any,
    outcome: Any,
    *,
    times: Any = None,
    future: Frame | None = None,
    level: float = 0.9,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot one subject's observed and imputed values and, given `times` or `future`, its forecast.

    For a binary outcome, the predictions are the probabilities of the second level.

    Parameters
    ----------
    model, frame
        A fitted estimator, and its table.
    subject, outcome
        A subject's id (a tuple, if there are several id columns), and an outcome's name.
    times, future, level
        The arguments of `model.forecast`, and the nominal level of the intervals.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = hl.plots.subject(model, frame, 1, "lab_1", times=[6, 7])
    """
    schema = model.schema
    description = schema.get_modeled_outcome(outcome, include_derived=True)
    history = _select_subject_rows(schema.id_columns, subject, model._to_long_table(frame))
    ax = get_axes(ax)
    is_duration = schema.time.unit == "duration"
    is_binary = len(description.levels or ()) == 2
    has_interval = description.kind != "categorical" and not is_binary

    def plot_prediction(prediction: Prediction, *, is_forecast: bool) -> None:
        point = wrap_frame(prediction.point)
        time = schema.time.decode_values(
            schema.time.read_values(point.read_column(schema.time.name))
        )
        if is_duration:
            time = time / np.timedelta64(1, "D")
        rows = np.flatnonzero(
            np.asarray(wrap_frame(prediction.missing).read_column(outcome).values)
        )
        rows = rows[np.argsort(time[rows])]
        values = description.read_values(point.read_column(outcome))
        if not is_forecast:
            observed_rows = np.setdiff1d(np.arange(len(time)), rows)
            ax.plot(time[observed_rows], values[observed_rows], "ko", label="observed", zorder=3)
        if not len(rows):
            return
        if is_binary:
            probabilities = wrap_frame(prediction.probabilities(outcome))
            second_level = probabilities.read_column(probabilities.column_names[1])
            values = second_level.scatter_to_rows(second_level.values)
        label, color = ("forecast", "C1") if is_forecast else ("imputed", "C0")
        ax.plot(time[rows], values[rows], "D", color=color, label=label)
        if not has_interval:
            return
        lower_frame, upper_frame = prediction.interval(level)
        lower = description.read_values(wrap_frame(lower_frame).read_column(outcome))[rows]
        upper = description.read_values(wrap_frame(upper_frame).read_column(outcome))[rows]
        if is_forecast and len(rows) > 1:
            ax.fill_between(time[rows], lower, upper, color=color, alpha=0.25, linewidth=0)
        else:
            ax.vlines(time[rows], lower, upper, color=color, alpha=0.25, linewidth=6)

    plot_prediction(model.predict(history), is_forecast=False)
    if future is not None:
        future = _select_subject_rows(schema.id_columns, subject, wrap_frame(future))
    if times is not None or future is not None:
        plot_prediction(model.forecast(history, times, future=future), is_forecast=True)

    time_label = format_label(schema.time.name)
    outcome_label = format_label(outcome)
    ax.set(xlabel=f"{time_label} (days)" if is_duration else time_label, ylabel=outcome_label)
    if description.levels and is_binary:
        level_label = format_label(description.levels[1])
        ax.set(ylim=(-0.05, 1.05), ylabel=f"probability that {outcome_label} is {level_label}")
    elif description.levels:
        set_category_ticks(ax.yaxis, description.levels)
    ax.legend(title=f"{100 * level:g}% intervals" if has_interval else None)
    if schema.time.is_date:
        set_date_ticks(ax)
    return ax


def missingness(model: Estimator, frame: Frame, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the pattern of missing values, with rows in order of time. Many rows are averaged.

    The plot shows every outcome, and each covariate that has missing values. A scheduled visit
    without a row counts as the row that `add_visits` would give it.

    Parameters
    ----------
    model, frame
        A fitted estimator, and its table.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = hl.plots.missingness(model, frame)
    """
    masks = compute_missing_masks(model.schema, model._to_long_table(frame))
    missing_mask = np.array(list(masks.values()))
    column_count, row_count = missing_mask.shape
    bin_starts = np.unique(np.linspace(0, row_count, _MAX_ROW_BINS, endpoint=False).astype(int))
    missing_counts = np.add.reduceat(missing_mask, bin_starts, axis=1, dtype=float)
    fractions = missing_counts / np.diff(bin_starts, append=row_count)

    ax = get_axes(ax)
    extent = (0, row_count, column_count - 0.5, -0.5)
    ax.imshow(
        fractions, "Greys", vmin=0, vmax=1, aspect="auto", interpolation="nearest", extent=extent
    )
    labels = [f"{name} ({_format_fraction(mask.mean())})" for name, mask in masks.items()]
    set_category_ticks(ax.yaxis, labels)
    ax.set(xlabel=f"visits in order of {format_label(model.schema.time.name)}; black is missing")
    return ax


def distributions(
    model: Estimator,
    frame: Frame,
    outcome: Any,
    *,
    draw: Frame | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot histograms of an outcome's observed values, and of its imputed values in one `draw`.

    Parameters
    ----------
    model, frame, outcome
        A fitted estimator, its table, and an outcome's name.
    draw
        A completed frame from `Prediction.sample`. By default, a new one is sampled.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = hl.plots.distributions(model, frame, "lab_1")
    """
    description = model.schema.get_modeled_outcome(outcome, include_derived=True)
    ax = get_axes(ax)
    if draw is None:
        draw = model.predict(frame)._sample_unchecked()
    input_values = description.read_values(model._to_long_table(frame).read_column(outcome))
    completed_values = description.read_values(model._to_long_table(draw).read_column(outcome))
    missing_mask = np.isnan(input_values)
    completed_mask = ~np.isnan(completed_values)
    samples = {
        "observed": input_values[~missing_mask],
        "imputed": completed_values[missing_mask & completed_mask],
    }
    all_values = completed_values[completed_mask]
    has_few_integers = description.is_integer and np.ptp(all_values) < _MAX_INTEGER_BINS
    if description.levels is not None or has_few_integers:
        edges = np.arange(all_values.min() - 0.5, all_values.max() + 1)
    else:
        edges = np.histogram_bin_edges(all_values, _HISTOGRAM_BINS)
    labels = [f"{name} ({len(values):,})" for name, values in samples.items()]
    weights = [np.ones(len(values)) / max(len(values), 1) for values in samples.values()]
    ax.hist(list(samples.values()), list(edges), weights=weights, label=labels, color=["0.3", "C0"])
    if description.levels is not None:
        set_category_ticks(ax.xaxis, description.levels)
    ax.set(xlabel=format_label(outcome), ylabel="fraction of values")
    ax.legend()
    return ax


def _format_fraction(fraction: float) -> str:
    return "<1%" if 0 < fraction < 0.01 else f"{fraction:.0%}"


def _select_subject_rows(id_columns: Sequence[Any], subject_id: Any, table: Table) -> Frame:
    """Return the rows of `table` that have `subject_id`. An id also matches its text form."""
    id_values = subject_id if isinstance(subject_id, list | tuple) else [subject_id]
    if id_columns and len(id_values) != len(id_columns):
        raise ValueError(f"Name the subject by one value for each of {format_list(id_columns)}.")
    rows = np.arange(len(table))
    for name, value in zip(id_columns, id_values, strict=False):
        column = table.read_column(name)
        labels, label_indices = column.factorization
        matches = [value in (label, str(label).strip()) or str(value) == label for label in labels]
        matching_rows = column.row_indices[np.isin(label_indices, np.flatnonzero(matches))]
        rows = np.intersect1d(rows, matching_rows)
        if not len(rows):
            raise ValueError(
                f"Column {name!r} has no subject {subject_id!r}, only {format_list(labels)}."
            )
    return table.build_table(
        {name: table.take_rows(name, rows) for name in table.column_names}
    ).frame
