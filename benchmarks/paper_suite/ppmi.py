"""One run of the protocol that the paper uses for PPMI (Appendix D), on any cohort."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import hlvae_jax as hl
from hlvae_jax import core
from hlvae_jax.core import kernels, metrics
from hlvae_jax.table.encoding import design
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.schema.inference.table_schema import infer_schema
from paper_suite import methods
from paper_suite.cohorts import Cohort
from paper_suite.protocols import ExperimentSize

# The number of visits of each test subject that the training set includes.
TRAINING_VISITS_PER_TEST_SUBJECT = 2
SUBJECTS_PER_BATCH = 20
LIKELIHOODS = {"real": "gaussian", "positive": "lognormal", "count": "poisson"}
_TRAIN, _VALIDATION, _TEST = range(3)

PredictFn = Callable[[pd.DataFrame], hl.Prediction]


class Splits(NamedTuple):
    """The three masked frames, and the reference values for `test`."""

    train: pd.DataFrame
    validation: pd.DataFrame
    test: pd.DataFrame
    truth: pd.DataFrame  # the rows of `test` before masking
    held_out_mask: np.ndarray  # the rows of `test` that are not in `train`


def split_cohort(
    cohort: Cohort, proportions: tuple[int, int, int], missing_percent: int, seed: int
) -> Splits:
    """Split the subjects in `proportions`, and mask `missing_percent` of the outcome cells.

    Two random visits of each test subject are also in the training set.
    """
    rng = np.random.default_rng(seed)
    subject = cohort.frame[cohort.subject].to_numpy()
    subject_count = subject.max() + 1
    boundaries = np.round(np.cumsum(proportions) * subject_count / sum(proportions))
    partition = boundaries.searchsorted(rng.permutation(subject_count), side="right")[subject]

    visit_rank = pd.Series(rng.random(len(subject))).groupby(subject).rank().to_numpy()
    training_visit_mask = visit_rank <= TRAINING_VISITS_PER_TEST_SUBJECT
    missing_mask = rng.random((len(subject), len(cohort.outcomes))) < missing_percent / 100
    masked_frame = mask_outcomes(cohort, cohort.frame, missing_mask)

    test_mask = partition == _TEST
    train_mask = (partition == _TRAIN) | (test_mask & training_visit_mask)
    return Splits(
        train=masked_frame[train_mask],
        validation=masked_frame[partition == _VALIDATION],
        test=masked_frame[test_mask],
        truth=cohort.frame[test_mask],
        held_out_mask=~training_visit_mask[test_mask],
    )


def mask_outcomes(cohort: Cohort, frame: pd.DataFrame, mask: np.ndarray) -> pd.DataFrame:
    """Return `frame` with NaN where `mask`, of shape (rows, outcomes), is true."""
    outcomes = frame[list(cohort.outcomes)]
    return frame.drop(columns=outcomes.columns).join(outcomes.mask(mask))


def run_experiment(
    cohort: Cohort,
    missing_percent: int,
    size: ExperimentSize,
    method: str,
    seed: int,
    checkpoint_directory: Path,
) -> Iterator[dict]:
    """Fit `method`, and yield its score records for imputation and for held-out visits."""
    splits = split_cohort(cohort, size.split, missing_percent, seed)
    if method == "l-vae":  # it does not support unordered categories
        outcomes = {
            name: kind for name, kind in cohort.outcomes.items() if kind.name != "categorical"
        }
        cohort = replace(cohort, outcomes=outcomes)
    if not cohort.outcomes:
        return
    if method == "default":
        predict_fn = _fit_default(cohort, splits, size, seed, checkpoint_directory)
    else:
        predict_fn = _fit_published(cohort, splits, size, method, seed, checkpoint_directory)

    names = list(cohort.outcomes)
    truth = splits.truth[names].to_numpy(float)
    held_out_mask = np.broadcast_to(splits.held_out_mask[:, None], truth.shape)
    task_inputs = {"impute": splits.test}
    if method not in methods.TIME_INDEPENDENT_METHODS:
        task_inputs["future"] = mask_outcomes(cohort, splits.test, held_out_mask)
    for task, input_frame in task_inputs.items():
        prediction = predict_fn(input_frame)
        target_mask = held_out_mask & input_frame[names].isna().to_numpy()
        if not np.isnan(truth[target_mask]).all():
            scores = _score_prediction(cohort, prediction, splits.truth, target_mask)
            yield from methods.build_records(method, task, scores)


def _score_prediction(
    cohort: Cohort, prediction: hl.Prediction, truth_frame: pd.DataFrame, target_mask: np.ndarray
) -> dict[str, float]:
    """Return the errors and NLLs by kind, and the NRMSE, of the cells in `target_mask`."""
    names = list(cohort.outcomes)
    kinds = np.array([kind.name for kind in cohort.outcomes.values()])
    level_counts = [len(getattr(kind, "levels", [0])) for kind in cohort.outcomes.values()]
    truth = truth_frame[names].to_numpy(float)
    point = prediction.point[names].to_numpy(float)
    log_density = prediction.log_prob(truth_frame)[names].to_numpy(float)
    scores = metrics.by_kind(kinds, truth, point, target_mask, levels=level_counts)

    # A value outside the support, such as the first zero of a positive column, has no likelihood
    # under any method.
    unsupported_count = (target_mask & np.isneginf(log_density)).sum()
    if unsupported_count:
        print(
            f"{unsupported_count} values outside the training support have no NLL.", file=sys.stderr
        )
    supported_mask = target_mask & np.isfinite(log_density)
    if supported_mask.any():
        supported_scores = metrics.by_kind(
            kinds, truth, point, supported_mask, log_density, levels=level_counts
        )
        scores = supported_scores | scores

    ordered_mask = target_mask & ~np.isnan(truth) & (kinds != "categorical")
    if ordered_mask.any():
        scores["nrmse"] = metrics.normalised_rmse(truth, point, ordered_mask)
    return scores


def _fit_default(
    cohort: Cohort, splits: Splits, size: ExperimentSize, seed: int, checkpoint_directory: Path
) -> PredictFn:
    """Fit the copula model with default settings. It does not use the validation subjects."""
    roles = cohort.subject, cohort.time, cohort.covariates, cohort.outcomes
    model = hl.HLVAE(*roles, formula=cohort.formula, seed=seed, max_epochs=size.epochs)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Training was interrupted")
        try:
            return model.fit(splits.train, checkpoints=checkpoint_directory).predict
        except UserWarning:
            raise KeyboardInterrupt from None


def _fit_published(
    cohort: Cohort,
    splits: Splits,
    size: ExperimentSize,
    method: str,
    seed: int,
    checkpoint_directory: Path,
) -> PredictFn:
    """Fit the paper's likelihoods and networks, and keep the epoch of lowest validation loss."""
    outcomes = {
        name: replace(kind, likelihood=LIKELIHOODS.get(kind.name))
        for name, kind in cohort.outcomes.items()
    }
    roles = cohort.subject, cohort.time, cohort.covariates, outcomes
    schema = infer_schema(wrap_frame(splits.train), *roles, cohort.formula)
    hlvae = design.build_model(schema, "minibatch", hl.Custom())
    model = methods.build_model(method, hlvae, kernels.SquaredExponential(0))
    train = read_panel(schema, wrap_frame(splits.train)).data
    validation = read_panel(schema, wrap_frame(splits.validation)).data
    # A zero or a bound that does not occur in the training set has no likelihood.
    validation.values[~model.likelihood.supports(validation.values)] = np.nan

    visits_per_subject = round(len(cohort.frame) / cohort.frame[cohort.subject].nunique())
    batch_rows = SUBJECTS_PER_BATCH * visits_per_subject
    steps_per_epoch = math.ceil(len(train) / batch_rows)
    result = core.fit(
        jax.random.key(seed),
        model,
        train,
        epochs=size.epochs,
        steps_per_epoch=steps_per_epoch,
        batch_rows=batch_rows,
        optimizer=core.optimizers.annealed(size.epochs * steps_per_epoch, 1e-2),
        validation=validation,
        checkpoint=checkpoint_directory / "model.npz",
    )
    if result.interrupted:
        raise KeyboardInterrupt
    return lambda frame: hl.Prediction(schema, model, result.state, wrap_frame(frame))
