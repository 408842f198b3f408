"""The functional ANOVA of a model's mean function: term effects and variance fractions.

With m(x) the mean of the latents and S a set of covariate columns, the ANOVA component of S is

    m_S(x) = Σ_{T ⊆ S} (−1)^(|S| − |T|) E[m | x_T],

where the expectation is over the other covariates' distribution in some reference rows. Prior terms
that read the same columns form one `TermGroup`, because the data cannot distinguish them. A group
gets the component of its own columns, and those of their subsets that have no group of their own.
The constant belongs to no group. Effects and variances are measured on the outcomes' scale.
"""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection
from functools import cache, partial
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from hlvae_jax.core.gp.kernels import Kernel
from hlvae_jax.core.gp.prior import Prior

_BACKGROUND_ROWS = 32  # over which E[m | x_T] averages the columns that are not in T
_MAX_EFFECT_ROWS = 256  # a difference of two means needs fewer rows than its centering does

Columns = tuple[int, ...]
Axes = dict[int, np.ndarray]  # for some covariate columns, their values on a grid
TermIndices = tuple[tuple[int, ...], ...]  # for each group, the indices of its terms in the kernel
Covariates = Float[np.ndarray, "rows q"]
Latents = Float[np.ndarray, "rows latents"]
LatentDraws = Float[np.ndarray, "draws rows latents"]
# A column's summaries are its mean, or if its levels are unordered, the probability of each.
SummaryDraws = Float[np.ndarray, "draws summaries"]


class TermGroup(NamedTuple):
    """The population terms, or the subject terms, that read exactly these covariate columns."""

    is_subject_specific: bool
    columns: Columns


class Band(NamedTuple):
    """An estimate with its confidence band, and its two-sided p-value against 0."""

    estimate: np.ndarray
    standard_error: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    p_value: np.ndarray


class ColumnMean(ABC):
    """The mean of one outcome column for new subjects, under each draw of the parameters."""

    draw_count: int

    @abstractmethod
    def average_latent_mean(self, rows: Covariates) -> Float[np.ndarray, "draws latents"]:
        """Return the latents' mean m(x), averaged over `rows`."""

    @abstractmethod
    def compute_prior_moments(self, rows: Covariates) -> tuple[LatentDraws, LatentDraws]:
        """Return the mean and the standard deviation of the latents at `rows`."""

    @abstractmethod
    def average_summaries(self, mean: LatentDraws, std: LatentDraws) -> SummaryDraws:
        """Return the column's summaries, averaged over the rows and over normal latents."""

    def compute_marginal_mean(self, rows: Covariates) -> SummaryDraws:
        """Return the summaries of a population that has the covariates `rows`."""
        return self.average_summaries(*self.compute_prior_moments(rows))


class MeanFunction(ABC):
    """What a fitted model supplies to the decomposition."""

    prior: Prior
    max_rows: ClassVar[int]  # over which a group's variance is estimated

    @abstractmethod
    def compute_latent_mean(self, rows: Covariates) -> Latents:
        """Return the point estimate of the latents' mean m(x)."""

    @abstractmethod
    def sample_subject_terms(
        self, rng: np.random.Generator, rows: Covariates, term_indices: TermIndices
    ) -> tuple[list[Latents], Latents]:
        """Return a draw of each group of subject terms, and the `noise` for `compute_summaries`."""

    @abstractmethod
    def compute_summaries(self, signal: Latents, noise: Latents) -> list[np.ndarray]:
        """Return each column's summaries, with rows first, where the terms sum to `signal`."""

    @abstractmethod
    def select_column(self, column_index: int) -> ColumnMean:
        """Return the mean function of one outcome column."""

    @abstractmethod
    def compute_band(self, draws: np.ndarray, level: float) -> Band:
        """Summarize a quantity whose first axis is the parameter draws of a `ColumnMean`."""


def group_terms(kernel: Kernel, *, is_subject_specific: bool) -> dict[TermGroup, list[int]]:
    """Return the indices of the terms of `kernel` in each group."""
    term_indices = defaultdict(list)
    for term_index, term in enumerate(kernel.terms):
        columns = tuple(sorted({factor.column for factor in term}))
        term_indices[TermGroup(is_subject_specific, columns)].append(term_index)
    return dict(term_indices)


def expand_grid(rows: Covariates, axes: Axes) -> list[Covariates]:
    """Return a copy of `rows` for each point of the grid, with its columns set to that point."""
    copies = []
    for point in itertools.product(*axes.values()):
        rows_at_point = rows.copy()
        rows_at_point[:, list(axes)] = point
        copies.append(rows_at_point)
    return copies


def sample_stratified_rows(rows: Covariates, row_count: int) -> Covariates:
    """Return a fixed sample of `rows` in random order, with each column moved to its quantiles.

    A simple random sample's error would exceed the standard errors of a large study.
    """
    row_indices = np.resize(np.random.default_rng(0).permutation(len(rows)), row_count)
    return _take_quantiles(rows, rows[row_indices])


def compute_variance_fractions(
    mean_function: MeanFunction, rows: Covariates
) -> dict[TermGroup, Float[np.ndarray, " columns"]]:
    """Return each group's fraction of the variance that all groups explain in each outcome column.

    A group's variance is that of the change in the column's summaries when the group is removed.
    `rows` must be in random order.
    """
    rows = rows[: mean_function.max_rows]
    rng = np.random.default_rng(0)
    contributions = _compute_population_contributions(rng, mean_function, rows)
    subject_groups = group_terms(mean_function.prior.subject, is_subject_specific=True)
    term_indices = tuple(map(tuple, subject_groups.values()))
    subject_draws, noise = mean_function.sample_subject_terms(rng, rows, term_indices)
    contributions |= dict(zip(subject_groups, subject_draws, strict=True))

    signal = sum(subject_draws, mean_function.compute_latent_mean(rows))
    complete_summaries = mean_function.compute_summaries(signal, noise)
    variances = {}
    for group, contribution in contributions.items():
        reduced_summaries = mean_function.compute_summaries(signal - contribution, noise)
        pairs = zip(complete_summaries, reduced_summaries, strict=True)
        variances[group] = np.array([(full - reduced).var(0).sum() for full, reduced in pairs])
    total_variance = np.maximum(sum(variances.values()), 1e-300)
    return {group: variance / total_variance for group, variance in variances.items()}


def compute_effect(
    mean_function: MeanFunction, column_index: int, rows: Covariates, axes: Axes
) -> Float[np.ndarray, "draws points summaries"]:
    """Return the effect on one outcome of the group that reads the columns of `axes`.

    It is the outcome's mean over `rows` with the group's contribution fixed at each point of the
    grid, minus that mean without the group.
    """
    column_mean = mean_function.select_column(column_index)
    background = _decorrelate_columns(rows)

    @cache
    def tabulate_mean(columns: Columns) -> np.ndarray:
        """Return E[m | x_columns] on the grid, with length 1 along the other axes."""
        copies = expand_grid(background, {column: axes[column] for column in columns})
        means = np.stack([column_mean.average_latent_mean(copy) for copy in copies], axis=1)
        shape = [len(axis) if column in columns else 1 for column, axis in axes.items()]
        return means.reshape(column_mean.draw_count, *shape, -1)

    population_groups = group_terms(mean_function.prior.population, is_subject_specific=False)
    contribution = np.zeros_like(tabulate_mean(tuple(axes)))
    for sign, columns in _expand_group(tuple(axes), population_groups):
        contribution += sign * tabulate_mean(columns)

    # A row's own contribution is that of its nearest grid point.
    if len(rows) > _MAX_EFFECT_ROWS:
        rows = sample_stratified_rows(rows, _MAX_EFFECT_ROWS)
    nearest_indices = [abs(rows[:, [column]] - axis).argmin(1) for column, axis in axes.items()]
    observed_mask = ~np.isnan(rows[:, list(axes)]).T
    mean, std = column_mean.compute_prior_moments(rows)
    row_contributions = contribution[:, *nearest_indices]
    reduced_mean = mean - row_contributions * observed_mask.all(0)[:, None]
    shifts = contribution.reshape(len(contribution), -1, contribution.shape[-1]).swapaxes(0, 1)
    summaries_fn = partial(column_mean.average_summaries, std=std)
    grid_summaries = [summaries_fn(reduced_mean + shift[:, None]) for shift in shifts]
    return np.stack(grid_summaries, axis=1) - summaries_fn(reduced_mean)[:, None]


def _decorrelate_columns(rows: Covariates) -> Covariates:
    """Return `rows` with independent columns. A random shuffle would leave chance correlations."""
    from scipy.stats import qmc  # slow to import

    points = qmc.Sobol(rows.shape[1], rng=0).random_base2((len(rows) - 1).bit_length())
    return _take_quantiles(rows, points[: len(rows)])


def _take_quantiles(rows: Covariates, scores: np.ndarray) -> Covariates:
    """Return evenly spaced quantiles of each column of `rows`, in the rank order of `scores`."""
    ranks = scores.argsort(0, kind="stable").argsort(0)
    indices = (2 * ranks + 1) * len(rows) // (2 * len(scores))
    return np.take_along_axis(np.sort(rows, axis=0), indices, axis=0)


def _compute_population_contributions(
    rng: np.random.Generator, mean_function: MeanFunction, rows: Covariates
) -> dict[TermGroup, Latents]:
    """Return each population group's contribution to the latents' mean at `rows`."""
    # The background is a Latin hypercube, because so few random rows would be unbalanced.
    strata = (np.arange(_BACKGROUND_ROWS) + 0.5) * len(rows) / _BACKGROUND_ROWS
    background = rng.permuted(np.sort(rows, axis=0)[strata.astype(int)], axis=0)

    @cache
    def compute_conditional_mean(columns: Columns) -> Latents:
        distinct_values, inverse = np.unique(rows[:, list(columns)], axis=0, return_inverse=True)
        combined_rows = np.tile(background, (len(distinct_values), 1, 1))
        combined_rows[..., list(columns)] = distinct_values[:, None]
        latent_mean = mean_function.compute_latent_mean(np.concatenate(combined_rows))
        return latent_mean.reshape(*combined_rows.shape[:2], -1).mean(1)[inverse]

    groups = group_terms(mean_function.prior.population, is_subject_specific=False)
    contributions = {}
    for group in groups:
        expansion = _expand_group(group.columns, groups)
        signed_means = [sign * compute_conditional_mean(columns) for sign, columns in expansion]
        contributions[group] = np.sum(signed_means, axis=0)
    return contributions


def _expand_group(columns: Columns, groups: Collection[TermGroup]) -> list[tuple[int, Columns]]:
    """Return the pairs (sign, T) for which the group of `columns` is Σ sign E[m | x_T]."""
    expansion = []
    for component in _list_subsets(columns):
        has_no_group = bool(component) and TermGroup(False, component) not in groups
        if component == columns or has_no_group:
            for subset in _list_subsets(component):
                expansion.append(((-1) ** (len(component) - len(subset)), subset))
    return expansion


def _list_subsets(columns: Columns) -> list[Columns]:
    sizes = range(len(columns) + 1)
    return [subset for size in sizes for subset in itertools.combinations(columns, size)]
