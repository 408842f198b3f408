"""Plots that assess a fit: the calibration of its intervals, its training loss and its traces."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hlvae_jax.core.copula.convergence import Diagnostic, sort_by_r_hat
from hlvae_jax.table.estimators.estimator import Estimator
from hlvae_jax.table.frames.adapters import Frame, wrap_frame
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.reports.drawing import format_label, get_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TRACES = 4
_TRACE_HEIGHT = 0.85  # as a fraction of the distance between two stacked traces


def calibration(evaluation: Frame, *, ax: "Axes | None" = None) -> "Axes":
    """Plot each outcome's empirical coverage against the nominal level of its intervals.

    Parameters
    ----------
    evaluation
        The result of `evaluate` for a list of levels.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = hl.plots.calibration(pd.DataFrame({"coverage 0.5": [0.48], "coverage 0.9": [0.91]}))
    """
    table = wrap_frame(evaluation)
    ax = get_axes(ax)
    names = [name for name in table.column_names if name.startswith("coverage ")]
    if not names:
        raise ValueError(
            "Pass the result of evaluate with several levels, as level=[0.5, 0.8, 0.9]."
        )
    levels = [float(name.split()[1]) for name in names]
    columns = [table.read_column(name) for name in names]
    coverage = np.column_stack([column.scatter_to_rows(column.values) for column in columns])
    coverage = coverage[~np.isnan(coverage).any(1)]
    ax.plot([0, 1], [0, 1], "k--", linewidth=0.8, label="ideal")
    for index, outcome_coverage in enumerate(coverage):
        label = "each outcome" if index == 0 else None
        ax.plot(levels, outcome_coverage, color="C0", alpha=0.3, label=label)
    if len(coverage):
        ax.plot(levels, coverage.mean(0), "o-", color="C1", label="mean of the outcomes")
    ax.set(xlabel="nominal level of the interval", ylabel="coverage of held-out values")
    ax.legend()
    return ax


def training(model: Estimator, *, ax: "Axes | None" = None) -> "Axes":
    """Plot each epoch's loss, for each training stage in turn. The stages' scales may differ.

    Parameters
    ----------
    model
        A fitted estimator.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = hl.plots.training(model)
    """
    model.fitted  # noqa: B018 (the property raises if the model is not fitted)
    ax = get_axes(ax)
    stages = [name for name in model.history if not name.endswith(" validation")]
    first_epoch = 1
    for index, stage in enumerate(stages):
        epochs = first_epoch + np.arange(len(model.history[stage]))
        for name, style in {stage: ".-", f"{stage} validation": ":"}.items():
            if name in model.history:
                ax.plot(epochs, model.history[name], style, color=f"C{index}", label=name)
        first_epoch += len(epochs)
    ax.set(xlabel="epoch", ylabel="loss")
    ax.legend()
    return ax


def traces(
    model: Estimator, column: Any = None, quantity: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot the sampler's chains for the four quantities with the largest R-hat, worst first.

    Converged chains overlap, and have no trend. Several quantities are stacked, each scaled to its
    range; a single one is on the latent scale. The label of an unconverged one is red.

    Parameters
    ----------
    model
        A fitted estimator that has `diagnostics`.
    column, quantity
        They select among the rows of `model.diagnostics`. By default, all rows are candidates.
    ax
        The axes to draw on. By default, new ones.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = hl.plots.traces(model, "lab_1")
    """
    diagnostics = model._convergence.compute_diagnostics()
    columns = [diagnostic.label.column for diagnostic in diagnostics]
    diagnostics = _select_diagnostics(diagnostics, "column", columns, column)
    quantities = [diagnostic.quantity for diagnostic in diagnostics]
    diagnostics = _select_diagnostics(diagnostics, "quantity", quantities, quantity)
    diagnostics = sort_by_r_hat(diagnostics)[:_MAX_TRACES]

    ax = get_axes(ax)
    is_stacked = len(diagnostics) > 1
    for index, diagnostic in enumerate(diagnostics):
        chains = np.ma.masked_invalid(diagnostic.trace)
        if is_stacked:
            chains = _TRACE_HEIGHT * ((chains - chains.min()) / chains.ptp() - 0.5) - index
        draw_numbers = 1 + np.arange(chains.shape[1])
        for chain_index, chain in enumerate(chains):
            label = None if index else f"chain {chain_index + 1}"
            ax.plot(draw_numbers, chain, f"C{chain_index}", linewidth=0.7, alpha=0.8, label=label)
    labels = list(map(_format_trace_label, diagnostics))
    if is_stacked:
        ax.set_yticks(-np.arange(len(labels)), labels, fontsize="small")
        texts = ax.get_yticklabels()
    else:
        texts = [ax.set_ylabel(labels[0])]
    for text, diagnostic in zip(texts, diagnostics, strict=True):
        if not diagnostic.converged:
            text.set_color("C3")
    ax.set(xlabel="draw", xmargin=0)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, fontsize="x-small", frameon=False)
    return ax


def _select_diagnostics(
    diagnostics: list[Diagnostic], parameter_name: str, keys: list[Any], selected_key: Any
) -> list[Diagnostic]:
    """Return the `diagnostics` whose entry in `keys` is `selected_key`, or all if that is None."""
    if selected_key is None:
        return diagnostics
    if selected_key not in keys:
        choices = format_list(list(dict.fromkeys(keys)), 20)
        raise ValueError(f"{parameter_name}={selected_key!r} has no trace. Choose from {choices}.")
    pairs = zip(diagnostics, keys, strict=True)
    return [diagnostic for diagnostic, key in pairs if key == selected_key]


def _format_trace_label(diagnostic: Diagnostic) -> str:
    column, level = diagnostic.label
    name = column if level is None else f"{column} = {level}"
    return format_label(f"{name}\n{diagnostic.quantity}\nR-hat {diagnostic.summary.r_hat:.2f}")
