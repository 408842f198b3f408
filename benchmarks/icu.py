"""Imputation on set A of the PhysioNet/Computing in Cardiology Challenge 2012.

A fifth of the stays are held out, and a tenth of their observed cells are masked. Errors are in
standard deviations of the training stays. The data are by Silva, Moody, Scott, Celi and Mark.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from timing import measure_reference_matmul_seconds

import hlvae_jax as hl

KEY_COLUMNS = ["stay", "hour"]
EXCLUDED_PARAMETERS = ["RecordID", "Age", "Gender", "Height", "ICUType", "Weight", "MechVent"]
HOUR_COUNT = 48
TEST_STAY_FRACTION = 0.2
HELD_OUT_CELL_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Task:
    """Fit on `train`, and impute `test`, which is `truth` without the cells in `held_out_mask`."""

    train: pd.DataFrame
    test: pd.DataFrame
    truth: pd.DataFrame
    held_out_mask: pd.DataFrame


def read_hourly_table(path: Path) -> pd.DataFrame:
    """Read a CSV table of stay, hour and variables, or the hourly means of the files in `path`."""
    if not path.is_dir():
        return pd.read_csv(path)
    stays = {int(file.stem): pd.read_csv(file) for file in sorted(path.glob("*.txt"))}
    records = pd.concat(stays, names=["stay", None])
    records = records[~records["Parameter"].isin(EXCLUDED_PARAMETERS)].reset_index("stay")
    hour = records["Time"].str.partition(":")[0].astype(int)
    records["hour"] = hour.clip(upper=HOUR_COUNT - 1)
    hourly_means = records.pivot_table("Value", KEY_COLUMNS, "Parameter")
    return hourly_means.rename_axis(columns=None).reset_index()


def build_task(frame: pd.DataFrame, seed: int = 0) -> Task:
    rng = np.random.default_rng(seed)
    stay_ids = frame["stay"].unique()
    test_ids = rng.choice(stay_ids, round(TEST_STAY_FRACTION * len(stay_ids)), replace=False)
    test_mask = frame["stay"].isin(test_ids)
    truth = frame[test_mask]
    values = truth.drop(columns=KEY_COLUMNS)
    held_out_mask = values.notna() & (rng.random(values.shape) < HELD_OUT_CELL_FRACTION)
    test = truth.assign(**values.mask(held_out_mask))
    return Task(frame[~test_mask], test, truth, held_out_mask)


def score_imputation(task: Task, imputed_frame: pd.DataFrame) -> dict[str, float]:
    """Return the MAE and MSE of the held-out cells, in training standard deviations."""
    columns = task.held_out_mask.columns
    differences = imputed_frame.loc[task.truth.index, columns] - task.truth[columns]
    standardized = differences / task.train[columns].std()
    errors = standardized.to_numpy(dtype=float)[task.held_out_mask.to_numpy()]
    if not np.isfinite(errors).all():
        raise ValueError("some held-out cells were not imputed")
    return {"mae": float(np.abs(errors).mean()), "mse": float(np.square(errors).mean())}


def impute_by_interpolation(task: Task) -> pd.DataFrame:
    """Interpolate linearly within each stay, or use the training mean if it has no value."""
    interpolated = task.test.groupby("stay").apply(
        lambda stay: stay.set_index("hour").interpolate("index", limit_direction="both")
    )
    return interpolated.set_axis(task.test.index).fillna(task.train.mean())


def impute_by_boosting(task: Task) -> pd.DataFrame:
    """Fit gradient-boosted trees to the residuals of linear interpolation, for each variable."""
    names = list(task.held_out_mask)
    train_values = task.train[names]
    # Mask the training inputs as the test inputs are masked.
    dropout_mask = np.random.default_rng(0).random(train_values.shape) < HELD_OUT_CELL_FRACTION
    masked_train = task.train.assign(**train_values.mask(dropout_mask))
    train_features = _build_features(masked_train, names)
    test_features = _build_features(task.test, names)

    imputed_frame = task.test.copy()
    for name in names:
        observed_mask = task.train[name].notna()
        targets = task.train[name][observed_mask]
        features = train_features.drop(columns=name)[observed_mask]
        features = features.loc[:, features.nunique() > 1]
        train_baseline = train_features[f"{name} interpolated"].fillna(targets.median())
        test_baseline = test_features[f"{name} interpolated"].fillna(targets.median())
        residuals = targets - train_baseline[targets.index]
        validation_mask = task.train["stay"][targets.index] % 8 == 0
        model = _fit_trees(features, residuals, validation_mask)
        predictions = test_baseline + model.predict(test_features[list(features)])
        imputed_frame[name] = imputed_frame[name].fillna(predictions)
    return imputed_frame


def _fit_trees(features: pd.DataFrame, targets: pd.Series, validation_mask: pd.Series) -> Any:
    """Minimize the absolute error, with the tree size and count chosen on `validation_mask`."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    validation_features = features[validation_mask]
    validation_targets = targets[validation_mask]
    models = []
    errors = []
    for leaf_count in (8, 48):
        model = HistGradientBoostingRegressor(
            "absolute_error",
            learning_rate=0.05,
            max_iter=600,
            max_leaf_nodes=leaf_count,
            max_features=0.3,
            early_stopping=True,
            random_state=0,
        )
        model.fit(
            features[~validation_mask],
            targets[~validation_mask],
            X_val=validation_features,
            y_val=validation_targets,
        )
        models.append(model)
        errors.append(abs(model.predict(validation_features) - validation_targets).mean())
    return models[np.argmin(errors)]


def _build_features(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return each row's values, and each variable's neighbors and mean in the stay's other rows."""
    stay = frame["stay"]
    values = frame[names]
    observed_hours = values.notna().mul(frame["hour"], axis=0).where(values.notna())

    def find_previous(table: pd.DataFrame) -> pd.DataFrame:
        return table.groupby(stay).ffill().groupby(stay).shift()

    def find_next(table: pd.DataFrame) -> pd.DataFrame:
        return table.groupby(stay).bfill().groupby(stay).shift(-1)

    previous_values = find_previous(values)
    next_values = find_next(values)
    hours_since = find_previous(observed_hours).rsub(frame["hour"], axis=0)
    hours_until = find_next(observed_hours).sub(frame["hour"], axis=0)
    change = next_values - previous_values
    interpolated = previous_values + change * hours_since / (hours_since + hours_until)
    interpolated = interpolated.fillna(previous_values).fillna(next_values)

    other_count = values.groupby(stay).transform("count") - values.notna()
    other_sum = values.groupby(stay).transform("sum") - values.fillna(0)
    leave_one_out_mean = other_sum / other_count.where(other_count > 0)
    feature_groups = {
        "interpolated": interpolated,
        "change": change,
        "since": hours_since,
        "until": hours_until,
        "mean": leave_one_out_mean - interpolated,
    }
    columns = [table.add_suffix(f" {suffix}") for suffix, table in feature_groups.items()]
    return pd.concat([frame["hour"], values - interpolated, *columns], axis=1)


def impute_by_saits(task: Task) -> pd.DataFrame:
    """Run SAITS on an hourly grid of standardized values, clipped at 6 standard deviations."""
    from cohort_suite.saits import impute_sequences  # needs PyPOTS and PyTorch

    names = list(task.held_out_mask)
    center = task.train[names].mean()
    scale = task.train[names].std()

    def build_grid(frame: pd.DataFrame) -> tuple[np.ndarray, tuple]:
        """Return a (stays, hours, variables) array, and the index of each row in it."""
        stay_indices, stay_ids = pd.factorize(frame["stay"])
        grid_indices = stay_indices, frame["hour"]
        grid = np.full((len(stay_ids), HOUR_COUNT, len(names)), np.nan)
        grid[grid_indices] = ((frame[names] - center) / scale).clip(-6, 6)
        return grid, grid_indices

    train_grid, _ = build_grid(task.train)
    test_grid, test_indices = build_grid(task.test)
    imputed_grid = impute_sequences(test_grid, np.array(names), train_grid, epochs=40)
    return center + scale * pd.DataFrame(imputed_grid[test_indices], task.test.index, names)


def impute_by_hlvae(task: Task) -> pd.DataFrame:
    """Return the copula model's predictive median, which minimizes the expected absolute error."""
    model = hl.HLVAE("stay", "hour").fit(task.train)
    return model.predict(task.test).quantiles([0.5])[0]


METHODS = {
    "interpolation": impute_by_interpolation,
    "boosting": impute_by_boosting,
    "saits": impute_by_saits,
    "hlvae": impute_by_hlvae,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory set-a, or an hourly CSV table")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["interpolation", "boosting", "hlvae"]
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    task = build_task(read_hourly_table(args.data), args.seed)
    for name in args.methods:
        start_time = perf_counter()
        errors = score_imputation(task, METHODS[name](task))
        elapsed_seconds = perf_counter() - start_time
        time_ratio = elapsed_seconds / measure_reference_matmul_seconds()
        print(
            f"{name}: MAE {errors['mae']:.3f}, MSE {errors['mse']:.3f}, "
            f"{elapsed_seconds:.1f} s ({time_ratio:.0f} reference matmuls)"
        )


if __name__ == "__main__":
    main()
