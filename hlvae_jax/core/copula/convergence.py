"""The convergence check of a fitted copula model, from the status and the traces in its state."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from hlvae_jax.core.copula.diagnostics import (
    QUANTITIES,
    Status,
    Summary,
    find_unconverged,
    summarize_traces,
)
from hlvae_jax.core.training.steps import TrainState

_MAX_LISTED_LATENTS, _MAX_LISTED_QUANTITIES = 5, 3  # in one message
_PACKAGE_DIRECTORY = str(Path(__file__).parents[2])

STATUS_DESCRIPTIONS = {
    Status.CONVERGED: "converged",
    Status.NOT_CONVERGED: "reached its step limit before it converged",
    Status.TRUNCATED: "reached a lowered step limit before it converged",
    Status.INTERRUPTED: "was interrupted before it converged",
}


class ConvergenceIssue(Exception):
    """The base class of `ConvergenceError` and `ConvergenceWarning`.

    `limit_name` is the setting that raises the sampler's step limit, or None if there is none.
    """

    def __init__(
        self, problem: str, status: Status, columns: list[Any], limit_name: str | None
    ) -> None:
        super().__init__(problem, status, columns, limit_name)
        self.problem = problem
        self.status = status
        self.columns = columns
        self.limit_name = limit_name

    def __str__(self) -> str:
        return self.format_message(self.limit_name)

    def format_message(self, limit_name: str | None) -> str:
        """Return the problem and its remedy, in which the step limit's setting is `limit_name`."""
        columns = "that column" if len(self.columns) == 1 else "those columns"
        if self.status == Status.INTERRUPTED:
            remedy = "Fit again without interrupting."
        elif self.limit_name is None:
            remedy = f"Remove or recode {columns}."
        elif self.status == Status.TRUNCATED or not self.columns:
            remedy = f"Fit again with a higher {limit_name}."
        else:
            remedy = f"Fit again with a higher {limit_name}, or remove or recode {columns}."
        return f"{self.problem} Its draws and standard errors are unreliable. {remedy}"


class ConvergenceError(ConvergenceIssue, RuntimeError):
    """A result needs the posterior of the parameters, but the sampler has not converged.

    Attributes
    ----------
    columns
        The columns with an unconverged quantity, worst first: names, or in `core` indices. It is
        empty if the fit was too short to record traces.
    status
        Why the sampler stopped: an enum member, such as `NOT_CONVERGED` or `INTERRUPTED`.
    """


class ConvergenceWarning(ConvergenceIssue, UserWarning):
    """The sampler has not converged. It has the attributes of `ConvergenceError`."""


class LatentLabel(NamedTuple):
    """The column of a latent, and the level that it selects if the column is categorical."""

    column: Any
    level: Any = None

    def __str__(self) -> str:
        prefix = "" if self.level is None else f"level {self.level!r} of "
        return f"{prefix}column {self.column!r}"


class Diagnostic(NamedTuple):
    """One quantity of one latent. The fields of its `summary` are scalars."""

    label: LatentLabel
    quantity: str
    trace: Float[np.ndarray, "chains draws"]
    summary: Summary
    converged: bool


@dataclass(frozen=True, eq=False)
class SamplerRun:
    """The status and the traces of one run of the sampler.

    Attributes
    ----------
    traces
        For each of `QUANTITIES`, an array. It is empty after an interrupted run.
    labels
        The label of each latent.
    name, limit_name
        For messages: the name of the sampler, and that of the setting that raises its step limit.
    """

    status: Status
    traces: dict[str, Float[np.ndarray, "chains draws latents"]]
    labels: Sequence[LatentLabel]
    name: str = "The sampler"
    limit_name: str | None = "most_steps, or max_epochs in a Recipe"

    @classmethod
    def from_state(
        cls, state: TrainState, labels: Sequence[LatentLabel], **names: Any
    ) -> Self | None:
        """Return the run of `state`, or None if it has no status, or that is a JAX tracer."""
        buffers = state.buffers["joint"]
        status = buffers.get("status")
        if status is None or isinstance(status, jax.core.Tracer):
            return None
        return cls(Status(int(status)), buffers.get("traces", {}), labels, **names)

    def compute_diagnostics(self, columns: Collection[Any] | None = None) -> list[Diagnostic]:
        """Return the non-constant quantities of `columns`, by default all, in order of latent."""
        if not self.traces:
            return []
        latent_indices = [
            index
            for index, label in enumerate(self.labels)
            if columns is None or label.column in columns
        ]
        quantities = list(QUANTITIES)
        traces = np.stack(
            [np.asarray(self.traces[quantity])[..., latent_indices] for quantity in quantities], -1
        )
        summary = summarize_traces(traces)
        is_unconverged = find_unconverged(summary)
        return [
            Diagnostic(
                self.labels[latent_indices[latent]],
                quantities[quantity],
                traces[..., latent, quantity],
                Summary(*(field[latent, quantity] for field in summary)),
                not is_unconverged[latent, quantity],
            )
            for latent, quantity in np.argwhere(~np.isnan(summary.r_hat))
        ]

    def find_issue(self, columns: Collection[Any] | None = None) -> ConvergenceWarning | None:
        """Return a description of why `columns`, by default all, have not converged, or None."""
        if self.status == Status.CONVERGED:
            return None
        diagnostics = sort_by_r_hat(self.compute_diagnostics(columns))
        failures = [diagnostic for diagnostic in diagnostics if not diagnostic.converged]
        if self.traces and not failures and self.status != Status.INTERRUPTED:
            return None
        problem = f"{self.name} {STATUS_DESCRIPTIONS[self.status]}"
        problem += f", in {_format_failures(failures)}." if failures else "."
        failed_columns = list(dict.fromkeys(failure.label.column for failure in failures))
        return ConvergenceWarning(problem, self.status, failed_columns, self.limit_name)

    def check_convergence(self, columns: Collection[Any] | None = None) -> None:
        """Raise `ConvergenceError` unless `columns` converged. For a truncated run, only warn."""
        issue = self.find_issue(columns)
        if issue is None:
            return
        if self.status != Status.TRUNCATED:
            raise ConvergenceError(*issue.args)
        warnings.warn(issue, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def sort_by_r_hat(diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Return `diagnostics` in descending order of R-hat."""
    return sorted(diagnostics, key=lambda diagnostic: -diagnostic.summary.r_hat)


def _format_failures(failures: list[Diagnostic]) -> str:
    """Return text such as "column 'crp' (trend: R-hat 1.52, mean: R-hat 1.31)" for each latent."""
    texts_by_label: dict[LatentLabel, list[str]] = {}
    for failure in failures:
        text = f"{failure.quantity}: R-hat {failure.summary.r_hat:.2f}"
        texts_by_label.setdefault(failure.label, []).append(text)
    latent_texts = [
        f"{label} ({_join_first(texts, _MAX_LISTED_QUANTITIES)})"
        for label, texts in texts_by_label.items()
    ]
    return _join_first(latent_texts, _MAX_LISTED_LATENTS)


def _join_first(texts: list[str], max_count: int) -> str:
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
