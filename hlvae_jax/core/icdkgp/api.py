"""The public calls of ICDKGP. This module alone selects between the two models."""

from abc import ABC
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.random import create_numpy_rng
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.icdkgp.common import initialization, objective
from hlvae_jax.core.icdkgp.common.config import Form
from hlvae_jax.core.icdkgp.common.link_functions import InverseLink
from hlvae_jax.core.icdkgp.common.model import BaseModel
from hlvae_jax.core.icdkgp.common.trainer import FitOptions
from hlvae_jax.core.icdkgp.ensemble.fit import fit_ensemble_model
from hlvae_jax.core.icdkgp.ensemble.model import EnsembleModel
from hlvae_jax.core.icdkgp.paper.fit import fit_paper_model
from hlvae_jax.core.icdkgp.paper.model import PaperModel
from hlvae_jax.core.training.loop import FitResult
from hlvae_jax.core.training.stages import CheckpointDirectory, Stages
from hlvae_jax.core.training.steps import TrainState

MIN_ROW_COUNT = 10  # a fifth of the rows must be held out


class _Variant(NamedTuple):
    model: BaseModel
    fit_fn: Callable[[np.random.Generator, Any, Dataset, FitOptions], TrainState]


def _select_variant(form: Form) -> _Variant:
    if form.is_ensemble:
        return _Variant(EnsembleModel(form), fit_ensemble_model)
    return _Variant(PaperModel(form), fit_paper_model)


class Model(ABC):  # noqa: B024  (it is abstract so that both models can register as subclasses)
    """The `core.Predictor` for the state that `fit` returns. Data are sorted by subject and time.

    `Model(form)` returns an `EnsembleModel` or a `PaperModel`, whichever `form` selects.

    Examples
    --------
    >>> core.icdkgp.Model(core.icdkgp.PAPER).likelihood.n_columns
    1
    """

    def __new__(cls, form: Form) -> Any:
        """Return the model of `form`."""
        return _select_variant(form).model


Model.register(EnsembleModel)
Model.register(PaperModel)


def init(
    rng: np.random.Generator, form: Form, data: Dataset, n_inputs: int | None = None
) -> tuple[PyTree, PyTree]:
    """Return the parameters and buffers of ICDKGP before its first stage.

    Parameters
    ----------
    rng, form
        The generator of the networks' weights, and the model's configuration.
    data, n_inputs
        As for `fit`.

    Returns
    -------
    The parameters and the buffers, on the host.

    Examples
    --------
    >>> params, buffers = core.icdkgp.init(rng, core.icdkgp.PAPER, data)
    >>> params["centres"].shape
    (10, 20)
    """
    state = initialization.init_state(rng, _select_variant(form).model, data, n_inputs)
    return state.params, state.buffers


def loss(
    params: PyTree, buffers: PyTree, key: PRNGKeyArray | None, batch: Batch, *, form: Form
) -> tuple[dict[str, Array], PyTree]:
    """Return the negative ELBO per row, −E log p(y | f) + KL(q(w) ‖ p(w)), and the penalties.

    Parameters
    ----------
    params, buffers
        From `init`. Only the groups that `buffers["learning"]` flags have a gradient.
    key
        Without one there is no dropout, and the variance of q(w) enters exactly.
    batch, form
        Rows with one outcome, and the model's configuration.

    Returns
    -------
    The named terms, and the buffers with q(w) after its natural-gradient step.

    Examples
    --------
    >>> form, one = core.icdkgp.Form(), core.dataset(age[:, None], truth[:, :1], subject)
    >>> arguments = *core.icdkgp.init(rng, form, one), None, next(iter(core.Batches(one, 60)))
    >>> sorted(jax.eval_shape(lambda: core.icdkgp.loss(*arguments, form=form))[0])
    ['clusters', 'kl', 'misfit', 'prior']
    """
    return objective.compute_loss(params, buffers, key, batch, model=_select_variant(form).model)


def fit(
    key: PRNGKeyArray,
    form: Form,
    data: Dataset,
    *,
    n_inputs: int | None = None,
    epochs: int = 100,
    learning_rate: float = 0.01,
    progress: bool | None = None,
    checkpoints: CheckpointDirectory = None,
    units: InverseLink | None = None,
) -> tuple[TrainState, dict[str, FitResult]]:
    """Train ICDKGP, stage by stage. Ctrl-C skips the later stages.

    Parameters
    ----------
    key, form
        The source of all randomness, and the model's configuration.
    data
        A dataset with one standardised outcome. The covariates are finite, and time is the first.
    n_inputs
        The number of covariates that are inputs, by default all. Any further columns hold the
        imputation variances of the first inputs.
    epochs
        The maximum number of epochs, of 20 steps, in each stage. Held-out rows select the best.
    learning_rate, progress
        The learning rate of Adam, and whether to show a progress bar.
    checkpoints
        A directory for checkpoints. The same call resumes from it, with the same result.
    units
        An increasing function from the outcome's scale in `data` to the scale on which its mean is
        to be predicted, if they differ.

    Returns
    -------
    The state for `Model(form)`, and each stage's `FitResult`.

    Examples
    --------
    >>> form = core.icdkgp.Form(linear=False, courses=False, jumps=False, stages=1, calibrate=False)
    >>> one = core.dataset(age[:, None] / 2, truth[:, :1], subject)
    >>> list(core.icdkgp.fit(key, form, one, epochs=1)[1])
    ['kernel']
    """
    _check_trainable(form)
    data = data[~np.isnan(data.values[:, 0])]
    if len(data) < MIN_ROW_COUNT or data.values.shape[1] != 1 or np.isnan(data.covariates).any():
        raise ValueError(
            f"Pass one outcome of {MIN_ROW_COUNT} values or more, and no NaN covariate."
        )
    stages = Stages(checkpoints)
    options = FitOptions(key, n_inputs, epochs, learning_rate, progress, stages, units)
    model, fit_fn = _select_variant(form)
    state = fit_fn(create_numpy_rng(key), model, data[data.argsort_rows()], options)
    return state, stages.results


def _check_trainable(form: Form) -> None:
    """Raise `ValueError` for the default form of file format 1, which can only predict."""
    if form.members == 0 and form.linear and not form.embedding:
        raise ValueError(
            "A Form with members=0, linear terms and no embedding can no longer be trained. Use "
            "the default form, Form() or form='default', which is more accurate, or form='paper' "
            "(core.icdkgp.PAPER). Saved models with members=0 still predict."
        )
