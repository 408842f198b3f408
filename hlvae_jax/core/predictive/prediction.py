"""The functional form of the `Predictor` interface, for any model.

Given a `Batch`, or inside a transformation, these are pure functions. Given a `Dataset`, they run
on the host, in bounded memory, and keep its row order.

To forecast, add rows whose values are all NaN. A subject is conditioned on its other rows in the
data. Each row's summaries are deterministic, and do not depend on its index.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.data.dataset import Dataset, dataset
from hlvae_jax.core.predictive.predictor import Predictor, RowLatents, Values
from hlvae_jax.core.training.steps import TrainState

AnyModel = Any  # a `Predictor` whose class, and so whose further methods, depend on the estimator


def infer_latents(
    model: Predictor, state: TrainState, data: Dataset | Batch, *, check: bool = True
) -> PyTree:
    """Infer each row's latents from the observed cells. To forecast, add rows that are all NaN.

    Parameters
    ----------
    model, state
        Any fitted model of this package.
    data
        A `Dataset` or a `Batch`. A subject is conditioned only on its rows in `data`.
    check
        Whether to test that each value of a `Dataset` lies in its head's support.

    Returns
    -------
    Arrays with one row for each row of `data`, to pass to the other functions. For a `Model`, they
    are `Latents`.

    Examples
    --------
    >>> core.infer_latents(model, state, data).mean.shape
    (300, 2)
    """
    return model.condition(state, data, check=check).latents


def expectations(
    model: Predictor, state: TrainState, latents: RowLatents, *, n_draws: int = 64
) -> list[np.ndarray]:
    """Return the predictive means E[y | data], or for levels their probabilities.

    Parameters
    ----------
    model, state, latents
        A fitted model, and the result of `infer_latents`.
    n_draws
        The number of fixed, stratified draws of the latents to average over. It must be even.

    Returns
    -------
    For each head, means shaped (rows, columns), or probabilities shaped (levels, rows, columns).

    Examples
    --------
    >>> [means.shape for means in core.expectations(model, state, latents)]
    [(300, 1), (300, 1)]
    """
    return model.restore_posterior(state, latents).expectations(n_draws=n_draws)


def predict(
    model: Predictor, state: TrainState, latents: RowLatents, *, n_draws: int = 64
) -> Values:
    """Return each cell's predictive mean, mode or median level.

    Parameters
    ----------
    model, state, latents, n_draws
        As for `expectations`.

    Returns
    -------
    An array shaped (rows, columns).

    Examples
    --------
    >>> missing_mask = np.isnan(values)
    >>> core.predict(model, state, latents)[missing_mask].shape == (missing_mask.sum(),)
    True
    """
    return model.restore_posterior(state, latents).mean(n_draws=n_draws)


def log_predictive(
    model: Predictor, state: TrainState, latents: RowLatents, values: Values, *, n_draws: int = 256
) -> Values:
    """Return the log predictive density, log mean_s p(y | z_s), over draws z_s of the latents.

    Parameters
    ----------
    model, state, latents, n_draws
        As for `expectations`.
    values : (rows, columns)
        The values y to score.

    Returns
    -------
    An array shaped like `values`, with 0 where `values` is NaN.

    Examples
    --------
    >>> core.log_predictive(model, state, latents, truth).shape
    (300, 2)
    """
    return model.restore_posterior(state, latents).log_prob(values, n_draws=n_draws)


def quantiles(
    model: Predictor,
    state: TrainState,
    latents: RowLatents,
    probabilities: Sequence[float] | np.ndarray,
    wanted: Bool[np.ndarray, "rows columns"] | None = None,
    *,
    n_draws: int = 1024,
) -> Float[Any, "probabilities *rows columns"]:
    """Return predictive quantiles, as order statistics of fixed, stratified draws.

    The copula model needs no draws, and computes the quantiles of missing cells only.

    Parameters
    ----------
    model, state, latents
        As for `expectations`.
    probabilities
        Numbers between 0 and 1.
    wanted : (rows, columns)
        A mask of the cells to compute. The other cells are skipped, and are NaN. By default, all.
    n_draws
        The approximate number of draws.

    Returns
    -------
    An array shaped (probabilities, rows, columns).

    Examples
    --------
    >>> lower, upper = core.quantiles(model, state, latents, [0.05, 0.95])
    >>> bool((lower <= upper).all())
    True
    """
    return model.restore_posterior(state, latents).quantiles(probabilities, wanted, n_draws=n_draws)


def sample(key: PRNGKeyArray, model: Predictor, state: TrainState, data: Dataset | Batch) -> Values:
    """Draw the missing cells jointly, once.

    It raises `ConvergenceError` for a copula model whose sampler did not converge, unless `state`
    is traced. `model.condition(state, data).sample(key)` has no such check.

    Parameters
    ----------
    key, model, state, data
        A PRNG key, a fitted model, and the `Dataset` or `Batch` to complete.

    Returns
    -------
    `data.values`, with the draw in its missing cells.

    Examples
    --------
    >>> bool(np.isnan(core.sample(key, model, state, data)).any())
    False
    """
    model.check_convergence(state)
    return model.condition(state, data, check=False).sample(key)


def samples(
    model: Predictor, state: TrainState, data: Dataset | Batch, key: PRNGKeyArray
) -> Iterator[Values]:
    """Repeat `sample`, and compute only once what does not change between draws.

    Parameters
    ----------
    model, state, data, key
        As for `sample`.

    Returns
    -------
    An infinite iterator of completed values.

    Examples
    --------
    >>> from itertools import islice
    >>> np.shape(list(islice(core.samples(model, state, data, key), 3)))
    (3, 300, 2)
    """
    model.check_convergence(state)
    return model.condition(state, data, check=False).samples(key)


def generate(
    key: PRNGKeyArray,
    model: Predictor,
    state: TrainState,
    covariates: ArrayLike,
    subject: ArrayLike,
) -> Values:
    """Draw new subjects from the fitted prior: z ~ p(z | x), and then y ~ p(y | z).

    This is `sample` with no observed cell. For a pure function, pass such a `Batch` to `sample`.

    Parameters
    ----------
    key, model, state
        A PRNG key, and a fitted model.
    covariates, subject : (rows, q) and (rows,)
        The new visits. The visits of one subject are drawn jointly.

    Returns
    -------
    An array shaped (rows, columns).

    Examples
    --------
    >>> core.generate(key, model, state, covariates=[[0], [1], [0]], subject=[7, 7, 8]).shape
    (3, 2)
    """
    row_count = len(np.asarray(subject))
    missing_values = np.full((row_count, model.likelihood.n_columns), np.nan, np.float32)
    return sample(key, model, state, dataset(covariates, missing_values, subject))
