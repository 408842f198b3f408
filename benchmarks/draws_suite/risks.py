"""The calibration of predicted risks of crossing a threshold, in a real cohort."""

from typing import Any

import numpy as np
import pandas as pd

import hlvae_jax as hl

_FOLD_COUNT = 3


def measure_risk_calibration(seed: int, threshold: float = 2.0, years: float = 5.0) -> list[dict]:
    """Score the risk that bilirubin in pbcseq exceeds `threshold` at a visit within `years`.

    Each fold of subjects is held out in turn, and is predicted from its first visit. Subjects who
    are above `threshold` at that visit, or who have no follow-up, are not scored. All methods are
    given the times of the visits.
    """
    from cohort_suite.studies import load_pbcseq  # needs the bench extra

    cohort = load_pbcseq()
    frame = cohort.frame
    follow_up = frame[(frame["time"] > 0) & (frame["time"] <= years)]
    first_visits = frame[frame["time"] == 0].set_index("subject")
    has_follow_up = first_visits.index.isin(follow_up["subject"])
    first_visits = first_visits[(first_visits["bilirubin"] <= threshold) & has_follow_up]
    by_subject = follow_up.groupby("subject")
    has_event = by_subject["bilirubin"].max().loc[first_visits.index] > threshold

    schedule = by_subject.agg(visit_count=("time", "size"), last_time=("time", "max"))
    positive_names = [name for name, kind in cohort.outcomes.items() if kind == "positive"]
    log_values = {name: np.log(first_visits[name]) for name in positive_names}
    predictors = first_visits.assign(**log_values).join(schedule).drop(columns="time")
    features = pd.get_dummies(predictors).astype(float)

    subject_folds = np.random.default_rng(seed).permutation(frame["subject"].max() + 1)
    subject_folds %= _FOLD_COUNT
    risks = pd.DataFrame(np.nan, first_visits.index, ["hlvae", "logistic", "boosting"])
    for fold in range(_FOLD_COUNT):
        test_mask = subject_folds[first_visits.index] == fold
        test_visits = first_visits[test_mask]
        model = hl.HLVAE("subject", "time", cohort.covariates, seed=seed, progress=False)
        model.fit(frame[subject_folds[frame["subject"]] != fold])
        future = follow_up[follow_up["subject"].isin(test_visits.index)][["subject", "time"]]
        forecast = model.forecast(test_visits.reset_index(), future=future)
        visit_risks = forecast.risk("bilirubin", above=threshold)
        risks.loc[test_mask, "hlvae"] = visit_risks.groupby("subject")["risk"].last_observed_time()
        for method, classifier in _build_baseline_classifiers().items():
            classifier.fit(features[~test_mask], has_event[~test_mask])
            risks.loc[test_mask, method] = classifier.predict_proba(features[test_mask])[:, 1]
    return [{"method": method} | _score_risks(risk, has_event) for method, risk in risks.items()]


def _build_baseline_classifiers() -> dict[str, Any]:
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return {
        "logistic": make_pipeline(
            SimpleImputer(), StandardScaler(), LogisticRegressionCV(scoring="neg_brier_score")
        ),
        "boosting": HistGradientBoostingClassifier(
            learning_rate=0.03, max_depth=2, min_samples_leaf=10
        ),
    }


def _score_risks(risk: pd.Series, has_event: pd.Series) -> dict:
    """Return the Brier score, and the mean `risk` and the event rate in each tertile of risk."""
    scores = {"Brier": ((risk - has_event) ** 2).mean()}
    tertiles = pd.qcut(risk, 3, ["low", "middle", "high"])
    for tertile, subjects in risk.groupby(tertiles).groups.items():
        scores[f"{tertile} risk"] = risk[subjects].mean()
        scores[f"{tertile} rate"] = has_event[subjects].mean()
    return scores
