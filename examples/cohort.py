"""Impute the missing values of a simulated cohort with 80 mixed columns, and forecast from it."""

import argparse

import numpy as np
import pandas as pd

import hlvae_jax as hl
from hlvae_jax import datasets

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=100, help="the maximum number of epochs")
parser.add_argument("--subjects", type=int, default=545)
args = parser.parse_args()

cohort = datasets.clinical_cohort(args.subjects)
frame = pd.DataFrame(cohort.columns)
truth = pd.DataFrame(cohort.truth)
print(f"{frame['id'].nunique()} subjects, {len(frame)} visits, {len(cohort.outcomes)} outcomes")

model = hl.HLVAE("id", "year", cohort.covariates, cohort.outcomes, max_epochs=args.epochs)
model.fit(frame)
prediction = model.predict(frame)
lower, upper = prediction.interval(0.9)

# The baseline is the last observation carried forward (LOCF), or else the next one, or the mode.
locf = frame.groupby("id").ffill()
locf = locf.groupby(frame["id"]).bfill().fillna(frame.mode().iloc[0])
imputations = {"copula": prediction.point, "LOCF": locf}

# The simulation provides the true values of the missing cells, so both methods can be scored.
records = []
for name, outcome in model.schema.items():
    missing_mask = frame[name].isna()
    true_values = truth.loc[missing_mask, name]
    record = {"kind": outcome.kind}
    for method, imputed_frame in imputations.items():
        imputed_values = imputed_frame.loc[missing_mask, name]
        if outcome.levels:
            record[method] = (imputed_values != true_values).mean()
        else:
            mse = ((imputed_values - true_values) ** 2).mean()
            record[method] = np.sqrt(mse / true_values.var())
    if outcome.kind != "categorical":
        bounds = lower.loc[missing_mask, name], upper.loc[missing_mask, name]
        record["in 90% interval"] = true_values.between(*bounds).mean()
    records.append(record)
scores = pd.DataFrame(records).groupby("kind", sort=False).mean()
print("\nError in the missing cells (RMSE / standard deviation, or the misclassification rate)")
print(scores.to_string(float_format="%.3f", na_rep=""))

display_columns = ["id", "year", "scan_1", "lab_1", "errors_1", "grade_1", "finding_1"]
observed_visits = frame[frame["id"] == 1]
imputed_visits = model.impute(observed_visits)
future_visits = model.forecast(observed_visits, times=[6, 7]).point
print("\nOne subject as observed, imputed and forecast")
for visits in (observed_visits, imputed_visits, future_visits):
    print(visits[display_columns].round(2).to_string(index=False), end="\n\n")
