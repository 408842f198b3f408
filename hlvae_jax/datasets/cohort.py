"""A simulated clinical cohort with the shape of the paper's PPMI data. No real patient is in it."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from hlvae_jax.table.schema import kinds

ORDINAL_LEVEL_COUNTS = np.repeat([3, 4, 5, 7, 8, 9], [1, 2, 6, 1, 1, 1])  # the paper's Table 7
CATEGORICAL_LEVEL_COUNTS = np.repeat([2, 3, 4, 6, 7, 8], [22, 6, 2, 3, 1, 2])
_VISIT_COUNT = 6
_FACTOR_COUNT = 5
_REAL_COUNT, _POSITIVE_COUNT, _COUNT_OUTCOME_COUNT = 8, 12, 12
_PATIENT_PROBABILITY = 0.68
_MALE_PROBABILITY = 0.65


@dataclass(frozen=True, eq=False)
class Cohort:
    """Columns for `pandas.DataFrame(...)` or `polars.DataFrame(...)`, one row per visit.

    The subject is "id". `truth` is `columns` without missing values.

    Examples
    --------
    >>> datasets.clinical_cohort(20).covariates
    ['sex', 'entry_age', 'group']
    """

    columns: dict[str, list]
    truth: dict[str, list]
    covariates: list[str]
    outcomes: dict[str, kinds.Kind]


def clinical_cohort(n_subjects: int = 545, *, missing: float = 0.2, seed: int = 0) -> Cohort:
    """Simulate a cohort with up to six visits and 80 outcomes. The time is "year".

    The outcomes are 8 real, 12 positive, 12 count, 12 ordinal and 36 categorical columns. All
    depend on five latent factors, of which the first is severity and increases in patients. Each
    column also has a random intercept per subject. The dropout probability increases with severity.

    Parameters
    ----------
    n_subjects, missing, seed
        The number of subjects, the fraction of outcome cells that are missing, and the random seed.

    Returns
    -------
    A `Cohort`.

    Examples
    --------
    >>> len(datasets.clinical_cohort(20).outcomes)
    80
    """
    rng = np.random.default_rng(seed)
    is_patient = rng.random((n_subjects, 1)) < _PATIENT_PROBABILITY
    is_male = rng.random((n_subjects, 1)) < _MALE_PROBABILITY
    entry_age = rng.normal(61, 10, (n_subjects, 1))
    scheduled_year = np.arange(_VISIT_COUNT)
    jitter = rng.normal(0, 0.08, (n_subjects, _VISIT_COUNT))
    year = np.where(scheduled_year > 0, scheduled_year + jitter, 0.0)

    # Each factor is the sum of a random walk, a subject intercept and white noise.
    factors = rng.normal(0, 0.3, (n_subjects, _VISIT_COUNT, _FACTOR_COUNT)).cumsum(1)
    factor_intercepts = rng.normal(0, 0.7, (n_subjects, 1, _FACTOR_COUNT))
    factors += factor_intercepts + rng.normal(0, 0.3, factors.shape)
    progression_rate = rng.gamma(2, 0.12, (n_subjects, 1))
    factors[..., 0] += np.where(is_patient, 1 + progression_rate * year, 0) - 1
    factors[..., 1] += (entry_age + year - 63) / 15
    factors[..., 2] += np.where(is_male, 0.6, 0) - 0.4

    # A subject attends every visit up to and including the first one with a dropout event.
    dropout_mask = rng.random(year.shape) < special.expit(factors[..., 0] - 4)
    earlier_dropout_counts = dropout_mask.cumsum(1) - dropout_mask
    subject, visit = np.nonzero(earlier_dropout_counts == 0)
    outcomes = _simulate_outcomes(rng, factors[subject, visit], subject, n_subjects)

    design_columns = {
        "id": subject + 1,
        "year": year[subject, visit].round(2),
        "sex": np.where(is_male, "male", "female")[subject, 0],
        "entry_age": entry_age[subject, 0].round(1),
        "group": np.where(is_patient, "patient", "control")[subject, 0],
    }
    truth = {name: values.tolist() for name, values in design_columns.items()}
    columns = dict(truth)
    for name, (_, values) in outcomes.items():
        truth[name] = values.tolist()
        masked_values = values.astype(object)
        masked_values[rng.random(len(values)) < missing] = None
        columns[name] = masked_values.tolist()
    outcome_kinds = {name: kind for name, (kind, _) in outcomes.items()}
    return Cohort(columns, truth, ["sex", "entry_age", "group"], outcome_kinds)


def _simulate_outcomes(
    rng: np.random.Generator, factors: np.ndarray, subject: np.ndarray, subject_count: int
) -> dict[str, tuple[kinds.Kind, np.ndarray]]:
    """Return each outcome's kind and values, given the `factors` of shape (rows, factors)."""

    def sample_scores(column_count: int) -> np.ndarray:
        loadings = rng.normal(0, 0.35, (_FACTOR_COUNT, column_count))
        intercepts = rng.normal(0, 0.5, (subject_count, column_count))
        noise = rng.normal(0, 0.3, (len(subject), column_count))
        return factors @ loadings + intercepts[subject] + noise

    outcomes: dict[str, tuple[kinds.Kind, np.ndarray]] = {}
    for number, score in enumerate(sample_scores(_REAL_COUNT).T, 1):
        outcomes[f"scan_{number}"] = kinds.Real(), (10 * score).round(1)
    for number, score in enumerate(sample_scores(_POSITIVE_COUNT).T, 1):
        outcomes[f"lab_{number}"] = kinds.Positive(), np.exp(number / 3 + score / 2).round(3)
    for number, score in enumerate(sample_scores(_COUNT_OUTCOME_COUNT).T, 1):
        outcomes[f"errors_{number}"] = kinds.Count(), rng.poisson(number * np.exp(score / 2))
    for number, level_count in enumerate(ORDINAL_LEVEL_COUNTS, 1):
        thresholds = np.linspace(-1, 1.5, level_count - 1)
        grades = np.digitize(sample_scores(1)[:, 0], thresholds)
        outcomes[f"grade_{number}"] = kinds.Ordinal(range(level_count)), grades
    for number, level_count in enumerate(CATEGORICAL_LEVEL_COUNTS, 1):
        labels = np.array(["no", "yes"] if level_count == 2 else list("ABCDEFGH"))
        level_indices = sample_scores(level_count).argmax(1)
        outcomes[f"finding_{number}"] = kinds.Categorical(), labels[level_indices]
    return outcomes
