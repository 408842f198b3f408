"""The effect of each term of the prior on each outcome, in the user's names and units."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from hlvae_jax import core
from hlvae_jax.core.predictive import anova
from hlvae_jax.core.predictive.additive_model import AdditiveModel
from hlvae_jax.table.encoding import design
from hlvae_jax.table.frames import markup
from hlvae_jax.table.frames.adapters import Frame, Table
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.results.convergence import Convergence
from hlvae_jax.table.results.outcome_means import build_outcome_mean
from hlvae_jax.table.schema import formula
from hlvae_jax.table.schema.schema import Schema

_CURVE_POINTS = 25  # along a term's first numeric covariate
_SLICE_QUANTILES = 0.1, 0.5, 0.9  # of its other numeric covariates
_RESERVED_NAMES = "category", "effect", "lower", "upper"
_MAX_DISPLAYED_OUTCOMES = 8
_TITLE = "Share of the explained variance"


class Effects:
    """The result of `HLVAE.effects`. Terms that read the same columns count as one.

    Examples
    --------
    >>> model.effects().terms["year, by group"]
    ['year', 'group']
    """

    def __init__(
        self,
        schema: Schema,
        model: AdditiveModel,
        state: core.TrainState,
        rows: np.ndarray,
        template: Table,
        level: float,
    ) -> None:
        """Average over the encoded covariates `rows`. Frames have the library of `template`."""
        self.level = level
        self._schema = schema
        self._model = model
        self._mean_function = model.build_mean_function(state)
        self._convergence = Convergence(schema, model, state)
        self._rows = rows
        self._template = template

        population_terms, subject_terms = design.partition_terms(schema)
        self._formulas: dict[anova.TermGroup, str] = {}
        self._groups: dict[str, anova.TermGroup] = {}
        for kernel, terms, is_subject_specific in (
            (model.prior.population, population_terms, False),
            (model.prior.subject, subject_terms, True),
        ):
            groups = anova.group_terms(kernel, is_subject_specific=is_subject_specific)
            for group, term_indices in groups.items():
                self._formulas[group] = formula.format_formula(
                    [terms[index] for index in term_indices]
                )
                name = self._format_group_name(group)
                self._groups[self._formulas[group] if name in self._groups else name] = group

    def __repr__(self) -> str:
        return f"{_TITLE}\n{markup.format_text_table(self._format_cells())}"

    def _repr_html_(self) -> str:
        return markup.format_html_table(self._format_cells(), _TITLE)

    @property
    def terms(self) -> dict[str, list[Any]]:
        """Each term that has a curve, and its covariates. Subject-specific terms have none."""
        return {
            name: self._list_covariates(group)
            for name, group in self._groups.items()
            if not group.is_subject_specific
        }

    @property
    def labelled(self) -> list[Any]:
        """The covariates that define groups: categorical ones, and numeric ones with two values."""
        covariates = enumerate(self._schema.covariates)
        return [covariate.name for index, covariate in covariates if self._is_categorical(index)]

    @property
    def compares_groups(self) -> bool:
        """Whether `curve` accepts `whole=True`."""
        return self._model.supports_marginal_means

    @cached_property
    def shares(self) -> Frame:
        """One row per "outcome" and "term", with its "share" of the variance that terms explain."""
        pairs = list(product(self._outcome_names, self._groups))
        return self._build_frame(
            {
                "outcome": [outcome for outcome, _ in pairs],
                "term": [term for _, term in pairs],
                "share": self._variance_fractions.ravel(),
            }
        )

    def curve(self, outcome: Any, term: Any, *, whole: bool = False) -> Frame:
        """Return the change in an outcome's mean that one term causes, along its covariates.

        Parameters
        ----------
        outcome
            Its name. The effect is in its units: in levels if it is ordinal, and on the probability
            of each "category" if it is categorical.
        term
            A key of `terms`, or its covariate, or a list of its covariates.
        whole
            Whether to return the outcome's mean itself, with these covariates set and the others
            unchanged. A term of several covariates is otherwise only their centered interaction,
            which does not compare groups.

        Returns
        -------
        The covariates on a grid, the "effect", and the "lower" and "upper" bounds of its band.

        Examples
        --------
        >>> list(model.effects().curve("scan_1", "group"))
        ['group', 'effect', 'lower', 'upper']
        """
        column = self._schema.get_modeled_outcome(outcome)
        axes = self._build_axes(self._find_group(term))
        self._convergence.check_outcome(outcome)
        if not whole:
            index = self._outcome_names.index(outcome)
            draws = column.scale * anova.compute_effect(
                self._mean_function, index, self._rows, axes
            )
        elif self.compares_groups:
            mean_fn = build_outcome_mean(self._schema, self._mean_function, outcome)
            means = [mean_fn(rows) for rows in anova.expand_grid(self._rows, axes)]
            draws = np.stack(means, axis=1)
        else:
            raise ValueError("whole=True needs the copula model. Fit with the default settings.")
        categories = (column.levels or []) if column.kind == "categorical" else []
        summary_count = len(categories) or 1  # a head may have more levels than this column
        band = self._mean_function.compute_band(draws[..., :summary_count], self.level)

        grid = np.concatenate(anova.expand_grid(np.zeros_like(self._rows[:1]), axes))
        columns: dict[Any, Any] = {}
        for covariate_index in axes:
            covariate = self._schema.covariates[covariate_index]
            name = f"{covariate.name}_" if covariate.name in _RESERVED_NAMES else covariate.name
            columns[name] = covariate.decode_values(
                np.tile(grid[:, covariate_index], summary_count)
            )
        if categories:
            columns["category"] = [category for category in categories for _ in grid]
        columns["effect"] = band.estimate.T.ravel()
        columns["lower"] = band.lower.T.ravel()
        columns["upper"] = band.upper.T.ravel()
        return self._build_frame(columns)

    def covariates(self, term: Any) -> list[Any]:
        """Return the covariates that a term reads.

        Parameters
        ----------
        term
            As for `curve`.

        Returns
        -------
        Their names.

        Examples
        --------
        >>> model.effects().covariates("year, by group")
        ['year', 'group']
        """
        return self._list_covariates(self._find_group(term))

    @property
    def _outcome_names(self) -> list[Any]:
        return [outcome.name for outcome in self._schema.modelled]

    @cached_property
    def _variance_fractions(self) -> np.ndarray:
        """The variance fractions, shaped (outcomes, terms)."""
        fractions = anova.compute_variance_fractions(self._mean_function, self._rows)
        return np.column_stack([fractions[group] for group in self._groups.values()])

    def _list_covariates(self, group: anova.TermGroup) -> list[Any]:
        return [self._schema.covariates[index].name for index in group.columns]

    def _is_categorical(self, covariate_index: int) -> bool:
        """Return whether a covariate has levels, or is not time and has two distinct values."""
        value_count = np.isfinite(np.unique(self._rows[:, covariate_index])).sum()
        is_binary = covariate_index > 0 and value_count == 2
        return is_binary or self._schema.covariates[covariate_index].role != "number"

    def _format_group_name(self, group: anova.TermGroup) -> str:
        """Return a name such as "age, by sex", with the numeric covariates first."""
        indices = sorted(group.columns, key=self._is_categorical)
        names = [str(self._schema.covariates[index].name) for index in indices]
        if group.is_subject_specific:
            prefix = "the series' own" if self._schema.subject is None else "each subject's own"
            return f"{prefix} course in {' and '.join(names)}" if names else f"{prefix} level"
        return ", by ".join(filter(None, [names[0], " and ".join(names[1:])]))

    def _find_group(self, term: Any) -> anova.TermGroup:
        """Return the population group whose name, covariates or formula is `term`."""
        query = set(term) if isinstance(term, list | tuple) else {term}
        for name, covariates in self.terms.items():
            group = self._groups[name]
            if query in ({name}, set(covariates), {self._formulas[group]}):
                return group
        raise ValueError(
            f"No term with a curve is {term!r}. Choose from {format_list(list(self.terms), 30)}."
        )

    def _build_axes(self, group: anova.TermGroup) -> anova.Axes:
        """Return all levels, the range of the first numeric covariate, and quantiles of others."""
        axes = {}
        needs_fine_axis = True
        for index in group.columns:
            covariate = self._schema.covariates[index]
            values = self._rows[:, index]
            values = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
            max_points = _CURVE_POINTS if needs_fine_axis else len(_SLICE_QUANTILES)
            if covariate.role != "number":
                axes[index] = np.arange(len(covariate.levels or (0, 1)))
            elif len(np.unique(values)) <= max_points:
                axes[index] = np.unique(values)
            elif needs_fine_axis:
                axes[index] = np.linspace(values.min(), values.max(), _CURVE_POINTS)
            else:
                axes[index] = np.unique(np.quantile(values, _SLICE_QUANTILES, method="nearest"))
            needs_fine_axis &= self._is_categorical(index)
        return axes

    def _build_frame(self, columns: dict[Any, Sequence[Any] | np.ndarray]) -> Frame:
        series = {name: self._template.build_series(values) for name, values in columns.items()}
        return self._template.build_table(series).frame

    def _format_cells(self) -> list[list[str]]:
        """Return a header, and a row for each term with its fractions of the first outcomes."""
        cells = [["term", *map(str, self._outcome_names[:_MAX_DISPLAYED_OUTCOMES])]]
        by_term = self._variance_fractions[:_MAX_DISPLAYED_OUTCOMES].T
        for term, fractions in zip(self._groups, by_term, strict=True):
            cells.append([term, *(f"{fraction:.1%}" for fraction in fractions)])
        return cells
