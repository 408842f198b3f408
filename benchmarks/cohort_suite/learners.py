"""The supervised baselines. Each is fitted to one outcome's examples."""

import numpy as np
from numpy import ndarray
from sklearn.ensemble import (
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.linear_model import RidgeCV

from cohort_suite.features import Examples

# From this number of training rows on, ensembles have half the size, to save time.
_LARGE_ROW_COUNT = 8000
_FOLD_COUNT = 6
_BOOSTING_SETTINGS = {
    "max_iter": 300,
    "max_leaf_nodes": 10,
    "min_samples_leaf": 30,
    "max_bins": 63,
    "max_features": 0.3,
    "l2_regularization": 5.0,
    "early_stopping": True,
}


def select_forest_settings(row_count: int) -> dict:
    """Return the settings of a forest that is trained on `row_count` rows."""
    return {
        "n_estimators": 200 if row_count < _LARGE_ROW_COUNT else 100,
        "min_samples_leaf": 6,
        "max_features": 0.3,
        "random_state": 0,
    }


def predict_ridge(examples: Examples) -> ndarray:
    """Add a ridge regression of the mixed model's residuals to its BLUP."""
    train_features, test_features = examples.standardize_features()
    residuals = examples.train_targets - examples.train_blup
    model = RidgeCV(np.logspace(1, 6, 11)).fit(train_features, residuals)
    return examples.test_blup + model.predict(test_features).reshape(examples.test_blup.shape)


def predict_forest(examples: Examples) -> ndarray:
    """Predict with randomized trees, as in missForest. Half of a numeric BLUP is an offset."""
    train_features, test_features = examples.standardize_features()
    blup_weight = 0.5 if examples.train_targets.shape[1] == 1 else 0.0
    residuals = examples.train_targets - blup_weight * examples.train_blup
    model = ExtraTreesRegressor(**select_forest_settings(len(train_features)))
    model.fit(train_features, np.squeeze(residuals))
    prediction = model.predict(test_features).reshape(examples.test_blup.shape)
    return blup_weight * examples.test_blup + prediction


def predict_boosting(examples: Examples) -> ndarray:
    """Average boosted trees over several folds, with early stopping on held-out subjects."""
    usable_columns = ~np.isnan(examples.train_features).all(0)
    features = examples.train_features[:, usable_columns]
    test_features = examples.test_features[:, usable_columns]
    column_count = examples.train_targets.shape[1]
    is_numeric = column_count == 1
    model_count = _FOLD_COUNT if len(features) < _LARGE_ROW_COUNT else _FOLD_COUNT // 2

    predictions = []
    for fold in range(model_count):
        train_mask = examples.train_subjects % _FOLD_COUNT != fold
        if is_numeric:
            model = HistGradientBoostingRegressor(
                learning_rate=0.06, random_state=fold, **_BOOSTING_SETTINGS
            )
            targets = (examples.train_targets - examples.train_blup)[:, 0]
            validation_mask = ~train_mask
        else:
            model = HistGradientBoostingClassifier(random_state=fold, **_BOOSTING_SETTINGS)
            targets = examples.train_targets.argmax(1)
            validation_mask = ~train_mask & np.isin(targets, targets[train_mask])
        model.fit(
            features[train_mask],
            targets[train_mask],
            X_val=features[validation_mask],
            y_val=targets[validation_mask],
        )
        if is_numeric:
            predictions.append(examples.test_blup + model.predict(test_features)[:, None])
        else:
            class_to_level = np.eye(column_count)[model.classes_]
            predictions.append(model.predict_proba(test_features) @ class_to_level)
    return np.mean(predictions, axis=0)


LEARNERS = {"ridge": predict_ridge, "forest": predict_forest, "boosting": predict_boosting}
