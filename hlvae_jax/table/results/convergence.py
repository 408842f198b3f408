"""The convergence of the main and the auxiliary copula model, by column name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hlvae_jax import core
from hlvae_jax.core.copula.convergence import (
    STATUS_DESCRIPTIONS,
    ConvergenceWarning,
    Diagnostic,
    LatentLabel,
    SamplerRun,
)
from hlvae_jax.core.copula.diagnostics import Status, Summary
from hlvae_jax.table.encoding import design
from hlvae_jax.table.encoding.custom import Custom
from hlvae_jax.table.frames.adapters import Frame, build_empty_table
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema

_LIMIT_NAME = f"max_epochs (the limit is {core.Recipe.steps_per_epoch} steps per epoch and stage)"


class Convergence:
    """The sampler runs of a fitted model.

    Attributes
    ----------
    main, auxiliary
        The runs of the outcomes and of the sampled covariates. Each is None if there is no such
        copula model, or if its state has no status, as in a file of format version 1 or 2.
    """

    def __init__(self, schema: Schema, model: core.Predictor, state: core.TrainState) -> None:
        self._schema = schema
        self.main: SamplerRun | None = None
        self.auxiliary: SamplerRun | None = None
        if not isinstance(model, core.Joint):
            return
        self.main = _read_run("The sampler", schema.modelled, model, state)
        if "auxiliary" in state.buffers:
            columns = schema.sampled_covariates
            likelihood = design.build_likelihood(replace(schema, outcomes=columns), Custom())
            self.auxiliary = _read_run(
                "The sampler of the missing covariates",
                columns,
                core.Joint(likelihood, model.prior),
                core.TrainState(state.params["auxiliary"], state.buffers["auxiliary"], ()),
            )

    @property
    def runs(self) -> list[SamplerRun]:
        """Those of `main` and `auxiliary` that exist."""
        return [run for run in (self.main, self.auxiliary) if run]

    def check_outcome(self, name: Any) -> None:
        """Raise or warn unless the quantities of the modeled outcome `name` have converged."""
        if self.main:
            self.main.check_convergence([name])

    def check_draws(self, *, has_missing_covariates: bool, is_refit: bool) -> None:
        """Raise or warn unless every model that the joint draws use has converged.

        `is_refit` means that the main model was fitted again for reference-based draws.
        """
        main = self.main
        if main and is_refit:  # `max_epochs` does not apply to that fit
            main = replace(main, name="The refit without post-event outcomes", limit_name=None)
        for run in main, self.auxiliary if has_missing_covariates else None:
            if run:
                run.check_convergence()

    def find_issues(self, statuses: Sequence[Status] = tuple(Status)) -> list[ConvergenceWarning]:
        """Return a warning for each unconverged run whose status is one of `statuses`."""
        issues = [run.find_issue() for run in self.runs if run.status in statuses]
        return [issue for issue in issues if issue]

    def compute_diagnostics(self) -> list[Diagnostic]:
        """Return each non-constant quantity of all runs, or raise if there are no traces."""
        if any(run.traces for run in self.runs):
            return [diagnostic for run in self.runs for diagnostic in run.compute_diagnostics()]
        if self.main:
            reason = f"it has no traces. {self.main.find_issue() or ''}".strip()
        elif self._schema.is_copula:
            reason = "its file is from a release that recorded no traces. Fit it again."
        else:
            reason = (
                f"only the copula model has a sampler, and this is {self._schema.model_type!r}. "
                "model.history has its losses."
            )
        raise ValueError(f"The model has no convergence diagnostics: {reason}")

    def build_frame(self) -> Frame:
        """Return the frame of `Estimator.diagnostics`."""
        diagnostics = self.compute_diagnostics()
        columns: dict[str, Any] = {
            "column": [diagnostic.label.column for diagnostic in diagnostics],
            "level": np.array([diagnostic.label.level for diagnostic in diagnostics], object),
            "quantity": [diagnostic.quantity for diagnostic in diagnostics],
        }
        for name in Summary._fields:
            columns[name] = [getattr(diagnostic.summary, name) for diagnostic in diagnostics]
        columns["converged"] = [diagnostic.converged for diagnostic in diagnostics]
        table = build_empty_table()
        return table.build_table(
            {name: table.build_series(values) for name, values in columns.items()}
        ).frame

    def describe_statuses(self) -> list[str]:
        """Return a sentence for each run that did not converge. This computes no diagnostics."""
        return [_format_status(run) + "." for run in self.runs if run.status != Status.CONVERGED]

    def describe_runs(self) -> list[str]:
        """Return a sentence for each run, with its status and its worst diagnostics."""
        sentences = []
        for run in self.runs:
            sentence = _format_status(run)
            if diagnostics := run.compute_diagnostics():
                chain_count, draw_count = diagnostics[0].trace.shape
                summary = Summary(*np.array([diagnostic.summary for diagnostic in diagnostics]).T)
                sentence += (
                    f": {chain_count} chains of {draw_count:,} draws, largest R-hat "
                    f"{summary.r_hat.max():.2f}, smallest effective sample size "
                    f"{np.fmin.reduce(summary.effective_sample_size):,.0f}"
                )
            sentences.append(f"{sentence}.")
        return sentences


def _format_status(run: SamplerRun) -> str:
    return f"{run.name} {STATUS_DESCRIPTIONS[run.status]}"


def _read_run(
    name: str, columns: list[Outcome], model: core.Joint, state: core.TrainState
) -> SamplerRun | None:
    """Return the run of the copula model of `columns`, with their names and levels as labels."""
    level_indices = state.buffers["joint"]["marginal_transforms"]["level"].tolist()
    labels = []
    for column_index, level_index in zip(model.latent_column_indices, level_indices, strict=True):
        column = columns[column_index]
        level = column.levels[level_index] if column.levels and level_index >= 0 else None
        labels.append(LatentLabel(column.name, level))
    return SamplerRun.from_state(state, labels, name=name, limit_name=_LIMIT_NAME)
