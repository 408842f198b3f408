"""The predictive distribution of a frame's missing cells."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
from jaxtyping import PyTree

from hlvae_jax import core
from hlvae_jax.core.predictive.pooling import check_probability
from hlvae_jax.table.encoding.schedule import warn_of_absent_visits
from hlvae_jax.table.frames.adapters import Frame, Table, wrap_frame
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.imputation.task import ImputationTask
from hlvae_jax.table.results.convergence import Convergence
from hlvae_jax.table.results.delta import parse_delta, shift_draw
from hlvae_jax.table.results.events import find_post_event_rows
from hlvae_jax.table.results.reference import build_reference_predictions
from hlvae_jax.table.results.risk import estimate_risks, parse_event
from hlvae_jax.table.results.scoring import build_outlier_table, compute_log_probs
from hlvae_jax.table.results.tipping import compute_tipping_points
from hlvae_jax.table.rules.kinds.base import ColumnArrays
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema


class Prediction:
    """The result of `predict` and `forecast`. Its frames have the input's rows, index and columns.

    Examples
    --------
    >>> prediction.point.shape == prediction.filled.shape == frame.shape
    True
    """

    def __init__(
        self,
        schema: Schema,
        model: core.Predictor,
        state: core.TrainState,
        *tables: Table,
        **options: Any,
    ) -> None:
        """Predict the last of `tables`. The `options` are those of `ImputationTask`."""
        self._schema = schema
        self._table = tables[-1]
        self._task = ImputationTask(schema, model, state, tables, **options)

    def __repr__(self) -> str:
        cell_count = sum(mask.sum() for mask in self._task.missing_masks.values())
        return f"<Prediction of {cell_count:,} missing cells in {len(self._table):,} rows>"

    def __len__(self) -> int:
        return len(self._table)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Return the outcomes of `point`, for scikit-learn's scorers. One gives a vector."""
        point = self.point
        columns = np.column_stack([np.asarray(point[name], dtype) for name in self._schema])
        return columns[:, 0] if len(self._schema) == 1 else columns

    @property
    def point(self) -> Frame:
        """The mean (as floats, not rounded), the mode (categorical) or the median (ordinal)."""
        return self._task.write_cells(self._point_cells, as_floats=True)

    @property
    def filled(self) -> Frame:
        """`point` in the frame's dtypes, with counts rounded: the result of `impute`."""
        return self._task.write_cells(self._rounded_point_cells, as_floats=False)

    @property
    def missing(self) -> Frame:
        """For each outcome, True in the cells that were missing or censored."""
        return self._table.build_aligned_frame(self._task.missing_masks)

    def interval(self, level: float = 0.9) -> tuple[Frame, Frame]:
        """Return central predictive intervals.

        Parameters
        ----------
        level
            The probability that an interval contains its value.

        Returns
        -------
        The lower and upper bounds, as frames like `point`. Both bounds of an observed cell are its
        value. Missing cells of unordered categories stay missing.

        Examples
        --------
        >>> lower, upper = prediction.interval(0.9)
        >>> bool((lower["lab_1"] <= upper["lab_1"]).all())
        True
        """
        check_probability("level", level)
        lower, upper = self.quantiles([(1 - level) / 2, (1 + level) / 2])
        return lower, upper

    def quantiles(self, probabilities: Sequence[float]) -> list[Frame]:
        """Return predictive quantiles. They are deterministic.

        Parameters
        ----------
        probabilities
            Numbers between 0 and 1.

        Returns
        -------
        For each probability, a frame like the bounds of `interval`.

        Examples
        --------
        >>> (median,) = prediction.quantiles([0.5])
        """
        for probability in probabilities:
            check_probability("Each probability", probability)
        task = self._task
        frames = []
        for cells in task.compute_quantile_cells(probabilities):
            for name, values in cells.items():
                if task.columns[name].is_integer:
                    values = task.columns[name].round_values(values)
                if task.enforcer.has_skip_rule(name):
                    values = self._mask_skipped_cells(name, values)
                cells[name] = values
            frames.append(task.write_cells(cells, as_floats=True))
        return frames

    def probabilities(self, column: Any) -> Frame:
        """Return the probability of each level of a categorical or ordinal outcome.

        Parameters
        ----------
        column
            The name of the outcome.

        Returns
        -------
        A frame with one column per level. An observed level has probability 1.

        Examples
        --------
        >>> bool(np.allclose(prediction.probabilities("grade_1").sum(axis=1), 1))
        True
        """
        outcome = self._schema.get(column)
        if outcome is None or outcome.levels is None:
            valid_names = [x.name for x in self._schema.outcomes if x.levels is not None]
            raise ValueError(
                f"{column!r} is not a categorical or ordinal outcome; those are "
                f"[{format_list(valid_names)}]. For numbers, use interval or sample."
            )
        task = self._task
        observed_levels = task.observed_values[column]
        levels = np.where(np.isnan(observed_levels), outcome.constant or 0, observed_levels)
        probabilities = (levels == np.arange(len(outcome.levels))[:, None]).astype(float)
        rows = task.missing_rows[column]
        if outcome.likelihood != "constant" and len(rows):
            predicted = task.enforcer.compute_level_probabilities(column)[
                :, task.locate_missing_cells(column)
            ]
            probabilities[:, rows] = self._mask_skipped_cells(column, predicted)
        return self._table.build_aligned_frame(
            dict(zip(outcome.levels, probabilities, strict=True))
        )

    def log_prob(self, truth: Frame) -> Frame:
        """Return the log predictive density of the true values, in the cells that were missing.

        Parameters
        ----------
        truth
            A frame with the same rows in the same order.

        Returns
        -------
        A column for each outcome in `truth`. Other cells are missing, as are those that `truth`
        lacks too and those that a rule determines. Counts, levels and point masses have log
        probabilities.

        Examples
        --------
        >>> scores = prediction.log_prob(pd.DataFrame(datasets.clinical_cohort(200).truth))
        >>> scores["lab_1"].notna().equals(frame["lab_1"].isna())
        True
        """
        columns = compute_log_probs(
            self._task, wrap_frame(truth), self._compute_log_densities, self._compute_log_jacobian
        )
        return self._table.build_aligned_frame(columns)

    def sample(
        self,
        n: int,
        seed: int = 0,
        *,
        delta: Mapping[Any, Any] | None = None,
        reference: Mapping[Any, Any] | None = None,
        strategy: str | None = None,
        events: Frame | None = None,
    ) -> list[Frame]:
        """Draw jointly over columns and visits, for multiple imputation with `hl.pool`.

        It raises `ConvergenceError` if the sampler did not converge.

        Parameters
        ----------
        n, seed
            The number of draws, and their random seed.
        delta
            For some outcomes, a shift of their drawn cells: one number, or one for each row. It is
            in the column's units, or for levels in log odds towards the later ones.
        reference
            A covariate and one of its groups, such as {"arm": "placebo"}, which the other groups
            follow after dropout.
        strategy
            "jump_to_reference" (the default), "copy_reference" or "copy_increments".
        events
            In place of dropout, a frame of subject, the time of the first visit after its event,
            and optionally its "strategy", which may be "missing_at_random". If outcomes were
            observed after such events, the copula model is first fitted again without them.

        Returns
        -------
        `n` completed frames.

        Examples
        --------
        >>> [int(draw["lab_1"].isna().sum()) for draw in prediction.sample(2)]
        [0, 0]
        """
        shifts = {}
        if delta is not None:
            shifts = {name: parse_delta(self._task, name, shift) for name, shift in delta.items()}
        task = self._task
        if reference is not None or strategy is not None or events is not None:
            task = self._build_reference_task(reference, strategy, events)
        self._check_convergence(task)
        rng = np.random.default_rng([seed % 2**32, 1])
        frames = []
        for draw in self._iterate_draws(task, n, seed):
            cells = task.select_cells(shift_draw(rng, task, draw, shifts))
            frames.append(task.write_cells(cells, as_floats=False))
        return frames

    def tipping_points(
        self,
        analysis: Callable[[Frame], Any],
        outcome: Any,
        by: Any,
        shifts: Mapping[Any, Any],
        *,
        parameter: Any = None,
        n: int = 50,
        seed: int = 0,
        level: float = 0.95,
        reference: Mapping[Any, Any] | None = None,
        strategy: str | None = None,
        events: Frame | None = None,
    ) -> Frame:
        """Pool an analysis over a grid of shifts after dropout. All points use the same draws.

        Parameters
        ----------
        analysis, parameter
            A function from a completed frame to an input of `hl.pool`: a fitted model, or an
            estimate and its variance. If it has several parameters, the name of one.
        outcome, by
            The column to shift, and the covariate that defines the groups.
        shifts
            For some groups, a list of shifts like those of `sample`. The grid is their product.
        n, seed, reference, strategy, events
            As for `sample`. With `events`, the shifts start at each event.
        level
            The confidence level of the intervals.

        Returns
        -------
        A row for each point: the "shift of" each group, and the pooled "estimate", its
        "standard_error", "lower", "upper" and "p_value".

        Examples
        --------
        >>> def estimate_mean(completed):
        ...     return completed["scan_1"].mean(), completed["scan_1"].sem() ** 2
        >>> group = frame["group"].iloc[0]
        >>> len(prediction.tipping_points(estimate_mean, "scan_1", "group", {group: [0, 1]}, n=3))
        2
        """
        task = self._task
        if reference is not None or strategy is not None:
            task = self._build_reference_task(reference, strategy, events)
        self._check_convergence(task)
        draws = list(self._iterate_draws(task, n, seed))
        post_event_mask, _ = find_post_event_rows(task, events, strategy)
        return compute_tipping_points(
            task, draws, post_event_mask, analysis, outcome, by, shifts, parameter, level
        )

    def risk(
        self,
        outcome: Any,
        *,
        below: Any = None,
        above: Any = None,
        level: Any = None,
        history: bool = True,
        n: int = 256,
        seed: int = 0,
    ) -> Frame:
        """Return the probability that a subject has crossed a threshold at or before each row.

        Only the predicted rows are evaluated, so denser times give higher risks.

        Parameters
        ----------
        outcome
            The name of the outcome.
        below, above, level
            One of them: a value to pass strictly, or a level to reach, or a list of levels.
        history
            Whether the observed values in a forecast's `frame` count too.
        n, seed
            The number of joint draws, and their random seed.

        Returns
        -------
        For each row, the subject, the time and the "risk".

        Examples
        --------
        >>> list(model.forecast(frame, times=[6, 7]).risk("lab_1", above=2, n=20))
        ['id', 'year', 'risk']
        """
        column = self._schema.get_modeled_outcome(outcome, include_derived=True)
        event_fn = parse_event(column, below=below, above=above, level=level)
        draws = self._iterate_draws(self._task, n, seed)
        risks = estimate_risks(self._task, outcome, event_fn, draws, history=history)
        key_names = [*self._schema.id_columns, self._schema.time.name]
        columns = {name: self._table.take_rows(name, np.arange(len(self))) for name in key_names}
        columns["risk_" if "risk" in key_names else "risk"] = risks
        return self._table.build_aligned_frame(columns)

    def _build_reference_task(
        self, reference: Any, strategy: str | None, events: Frame | None
    ) -> ImputationTask:
        post_event_mask, strategies = find_post_event_rows(self._task, events, strategy)
        main = build_reference_predictions(self._task, reference, post_event_mask, strategies)
        return self._task.replace_main(main)

    def _check_convergence(self, task: ImputationTask) -> None:
        Convergence(self._schema, task.main.model, task.main.state).check_draws(
            has_missing_covariates=task.auxiliary is not None,
            is_refit=task.main.state is not self._task.main.state,
        )

    def _sample_unchecked(self) -> Frame:
        """Return the frame of `sample(1)` without the convergence check, for diagnostic plots."""
        (draw,) = self._iterate_draws(self._task, 1, 0)
        return self._task.write_cells(self._task.select_cells(draw), as_floats=False)

    def _iterate_draws(
        self, task: ImputationTask, draw_count: int, seed: int
    ) -> Iterator[ColumnArrays]:
        if draw_count < 1:
            raise ValueError(f"n must be at least 1, not {draw_count!r}.")
        is_forecast = len(task.tables) > 1
        is_simulation = all(mask.all() for mask in task.missing_masks.values())
        if not is_forecast and not is_simulation:
            warn_of_absent_visits(self._schema, self._table)
        if task.main.model.pooling_warning and len(task.predicted_rows):
            warnings.warn(task.main.model.pooling_warning, stacklevel=3)
        rng = np.random.default_rng([seed % 2**32, 0])
        return islice(task.iterate_draws(seed, rng), draw_count)

    def _build_outlier_table(self) -> Frame:
        return build_outlier_table(self._task, lambda: self._means)

    @cached_property
    def _means(self) -> ColumnArrays:
        """The point predictions before the rules."""
        task = self._task
        main_outputs = task.main.compute_summary(partial(self._predict_points, self._schema))
        auxiliary_outputs = task.auxiliary.compute_summary(core.predict) if task.auxiliary else None
        means = task.decode_outputs(main_outputs, auxiliary_outputs)
        task.level_shifts.adjust_means(means)
        task.check_finite(means)
        return means

    @cached_property
    def _point_cells(self) -> ColumnArrays:
        return self._task.select_cells(
            self._task.enforcer.adjust_point_predictions(self._means, round_numeric=False)
        )

    @cached_property
    def _rounded_point_cells(self) -> ColumnArrays:
        return self._task.select_cells(
            self._task.enforcer.adjust_point_predictions(self._means, round_numeric=True)
        )

    def _mask_skipped_cells(self, name: Any, values: np.ndarray) -> np.ndarray:
        """Return `values`, with NaN in the cells of `name` that stay missing in `point`."""
        return np.where(np.isnan(self._point_cells[name]), np.nan, values)

    # A subclass overrides the following methods for an outcome that has a link function.

    @staticmethod
    def _predict_points(
        schema: Schema, model: Any, state: core.TrainState, latents: PyTree
    ) -> np.ndarray:
        """Return the point predictions in model units."""
        return core.predict(model, state, latents)

    def _compute_log_densities(self, values: np.ndarray) -> np.ndarray:
        """Return the main model's log densities of `values`, which are in model units."""
        return self._task.main.compute_summary(core.log_predictive, values)

    def _compute_log_jacobian(self, outcome: Outcome, values: np.ndarray) -> np.ndarray:
        """Return log dy/dv at `values` v in model units, and 0 at a point mass."""
        return np.log(outcome.scale) * ~np.isin(values, outcome.atoms)
