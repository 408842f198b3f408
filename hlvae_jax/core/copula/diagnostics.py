"""Convergence diagnostics of the sampler's chains: R-hat and effective sample size.

They follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). They use NumPy, because they run
in every fit, where compiling them would take longer than running them.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float
from scipy import special

_MAX_R_HAT = 1.1
# In a large study, chains can differ detectably by amounts that no conclusion depends on.
_NEGLIGIBLE_ERROR, _MAX_R_HAT_IF_NEGLIGIBLE = 0.01, 1.5
_MIN_DRAWS = 4  # so that each half of a chain has a variance
_CHUNK_SIZE = 2**18  # draws × quantities that are processed at once, which bounds the memory
_CONSTANT_RTOL = 4 * float(np.finfo(np.float32).eps)  # the rounding error of a stored trace

# The traced quantities of each latent. Unlike the loadings, which can rotate, they are identified.
QUANTITIES = {
    "mean": "the probability of exceeding the column's median, or of a level, in a sample of rows",
    "trend": "the slope of that probability in standardized time",
    "effect": "its slope in time × the covariate with the fewest values",
    "log_std": "the log of the residual standard deviation over the column's interdecile range",
    "autocorrelation": "the latent's correlation between two consecutive visits",
    "correlation": "its correlation with the sum of the other latents, within a row",
}

type _Chains = Float[np.ndarray, "quantities chains draws"]


class Status(IntEnum):
    """Why the sampler stopped. The values are part of the saved format."""

    CONVERGED = 0
    NOT_CONVERGED = 1  # at the default step limit
    TRUNCATED = 2  # not converged, at a step limit that the user lowered for a quick trial
    INTERRUPTED = 3


class Summary(NamedTuple):
    """Posterior moments and convergence diagnostics. Each field has one value for each quantity.

    Attributes
    ----------
    mean, std
        The mean and standard deviation over all chains and draws.
    r_hat
        The rank-normalized split R-hat: the larger of those of the draws and of their distances
        from the median. It is NaN for a constant quantity, and infinite if a draw is not finite.
    effective_sample_size
        The bulk effective sample size. It is NaN for a constant or non-finite quantity.
    monte_carlo_error
        The standard error of `mean`: `std` / √`effective_sample_size`.
    """

    mean: Float[np.ndarray, "..."]
    std: Float[np.ndarray, "..."]
    r_hat: Float[np.ndarray, "..."]
    effective_sample_size: Float[np.ndarray, "..."]
    monte_carlo_error: Float[np.ndarray, "..."]


def summarize_traces(traces: Float[ArrayLike, "chains draws ..."]) -> Summary:
    """Return the moments, R-hat and effective sample size of each quantity in `traces`.

    Parameters
    ----------
    traces : (chains, draws, ...)
        Independent chains of at least 4 draws each. The state of a copula model has such an array
        for each of its quantities, in the dict `state.buffers["joint"]["traces"]`.

    Returns
    -------
    A `Summary` whose fields have the shape `traces.shape[2:]`: "mean", "std", "r_hat",
    "effective_sample_size" and "monte_carlo_error".

    Examples
    --------
    >>> traces = np.random.default_rng(0).normal(size=(4, 1000, 2))
    >>> core.summarize_traces(traces).r_hat.round(1).tolist()
    [1.0, 1.0]
    """
    traces = np.asarray(traces)
    if traces.ndim < 2 or not len(traces) or traces.shape[1] < _MIN_DRAWS:
        raise ValueError(
            f"traces must have the shape (chains, draws, ...) with at least {_MIN_DRAWS} draws, "
            f"but has the shape {traces.shape}."
        )
    chain_count, draw_count, *shape = traces.shape
    quantities = traces.reshape(chain_count, draw_count, -1).transpose(2, 0, 1)
    chunks = np.array_split(quantities, traces.size // _CHUNK_SIZE + 1)
    summaries = [_summarize_chunk(np.ascontiguousarray(chunk, float)) for chunk in chunks]
    return Summary(*(field.reshape(shape) for field in np.concatenate(summaries, axis=1)))


def find_unconverged(summary: Summary) -> Bool[np.ndarray, "..."]:
    """Return whether each quantity fails the convergence criterion. A constant one never does."""
    is_negligible = summary.monte_carlo_error <= _NEGLIGIBLE_ERROR
    return summary.r_hat > np.where(is_negligible, _MAX_R_HAT_IF_NEGLIGIBLE, _MAX_R_HAT)


def _summarize_chunk(chains: _Chains) -> Summary:
    is_finite = np.isfinite(chains).all((1, 2))
    chains = np.where(is_finite[:, None, None], chains, np.nan)
    mean, std = chains.mean((1, 2)), chains.std((1, 2), ddof=1)
    half_count = chains.shape[2] // 2
    halves = np.concatenate([chains[..., :half_count], chains[..., half_count : 2 * half_count]], 1)
    is_variable = np.ptp(halves, axis=(1, 2)) > _CONSTANT_RTOL * abs(mean)

    r_hat = np.where(is_finite, np.nan, np.inf)
    effective_sample_size = np.full_like(mean, np.nan)
    if is_variable.any():
        halves = halves[is_variable]
        scores = _normalize_ranks(halves)
        distances = abs(halves - np.median(halves, axis=(1, 2), keepdims=True))
        tail_r_hat = _compute_r_hat(_normalize_ranks(distances))
        r_hat[is_variable] = np.fmax(_compute_r_hat(scores), tail_r_hat)
        effective_sample_size[is_variable] = _compute_effective_sample_size(scores)
    return Summary(mean, std, r_hat, effective_sample_size, std / np.sqrt(effective_sample_size))


def _normalize_ranks(chains: _Chains) -> _Chains:
    """Return the normal score of each draw's rank among all chains. Ties share their mean rank."""
    # `scipy.stats.rankdata` is slow to import.
    draws = chains.reshape(len(chains), -1)
    count = draws.shape[1]
    order = np.argsort(draws)
    is_tied = np.diff(np.take_along_axis(draws, order, axis=1)) == 0
    first_indices, last_indices = np.tile(np.arange(count), (2, len(draws), 1))
    first_indices[:, 1:][is_tied] = 0
    last_indices[:, :-1][is_tied] = count
    first_indices = np.maximum.accumulate(first_indices, axis=1)
    last_indices = np.minimum.accumulate(last_indices[:, ::-1], axis=1)[:, ::-1]

    possible_ranks = 1 + np.arange(2 * count - 1) / 2
    possible_scores = special.ndtri((possible_ranks - 3 / 8) / (count + 1 / 4))
    scores = np.empty_like(draws)
    np.put_along_axis(scores, order, possible_scores[first_indices + last_indices], axis=1)
    return scores.reshape(chains.shape)


def _compute_variances(chains: _Chains) -> tuple[np.ndarray, np.ndarray]:
    """Return the within-chain variance, and the estimate of the posterior variance (Eq. 3)."""
    draw_count = chains.shape[2]
    within_variance = chains.var(2, ddof=1).mean(1)
    between_variance = chains.mean(2).var(1, ddof=1)
    return within_variance, within_variance * (1 - 1 / draw_count) + between_variance


def _compute_r_hat(chains: _Chains) -> Float[np.ndarray, " quantities"]:
    within_variance, total_variance = _compute_variances(chains)
    # Chains that are stuck at different values have no within-chain variance.
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(total_variance / within_variance)


def _compute_effective_sample_size(chains: _Chains) -> Float[np.ndarray, " quantities"]:
    """Return the draw count over the autocorrelation time, by Geyer's initial monotone sequence."""
    quantity_count, chain_count, draw_count = chains.shape
    spectrum = np.fft.rfft(chains - chains.mean(2, keepdims=True), 2 * draw_count)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    autocovariance = np.fft.irfft(power)[:, : draw_count - draw_count % 2] / draw_count
    within_variance, total_variance = _compute_variances(chains)
    autocorrelation = 1 - (within_variance[:, None] - autocovariance) / total_variance[:, None]
    autocorrelation[:, 0] = 1

    pairs = autocorrelation.reshape(quantity_count, -1, 2)
    pair_sums = np.minimum.accumulate(pairs.sum(2), axis=1).clip(0)
    # The even lag of the first excluded pair lowers the variance for antithetic chains.
    is_first_excluded = np.diff(pair_sums == 0, prepend=False)
    remainder = (pairs[..., 0].clip(0) * is_first_excluded).sum(1)
    autocorrelation_time = 2 * pair_sums.sum(1) - 1 + remainder
    total_count = chain_count * draw_count
    return total_count / np.maximum(autocorrelation_time, 1 / np.log10(total_count))
