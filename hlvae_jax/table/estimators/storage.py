"""The version of a saved estimator's file, and the migrations from earlier versions."""

from typing import Any

from hlvae_jax.core.training.migrations import KeyRenames, migrate_state, rename_keys
from hlvae_jax.core.training.steps import TrainState

FORMAT = "hlvae_jax", 3

Json = dict[str, Any]

_OUTCOME_RENAMES = {
    "guessed": "is_kind_inferred",
    "floor": "min_prediction",
    "knee": "linear_tail_start",
    "fence": "outlier_threshold",
}
_VERSION_3_SCHEMA_RENAMES: KeyRenames = {
    "schema": {
        "fillable": "imputed_covariates",
        "inputs": "input_encoder",
        "reference": "covariate_distribution",
    },
    "schema/inputs": {
        "within": "within_subject_variances",
        "flagged": "incomplete_covariate_indices",
    },
    "schema/covariates/*": {"varies": "is_time_varying"},
    "schema/outcomes/*": _OUTCOME_RENAMES,
    "schema/fillable/*": _OUTCOME_RENAMES,
    "schema/rules/*/1": {"clock": "time_covariate", "label": "condition_column"},
}


def migrate_archive(manifest: Json, arrays: Json) -> None:
    """Convert the `manifest` and `arrays` of any released version to the latest, in place."""
    if manifest["format_version"] <= 1:
        _migrate_to_version_2(manifest)
    if manifest["format_version"] <= 2:
        _migrate_to_version_3(manifest, arrays)


def _migrate_to_version_2(manifest: Json) -> None:
    manifest["schema"] |= {"within": [], "kernels": [], "schedule": None, "terminal": None}
    manifest["schema"] |= {"rules": [], "domains": [], "fillable": []}
    if manifest["estimator"] == "HLVAE":
        manifest["model"]["joint"] = False
        return
    for form in manifest["model"], manifest["settings"]["form"]:
        if isinstance(form, dict):
            form["members"] = 0


def _migrate_to_version_3(manifest: Json, arrays: Json) -> None:
    schema = manifest["schema"]
    # These files do not say whether equal rows are replicates, or how far a real value may lie.
    # So each row counts and each outlier is an error, as in the releases that wrote them.
    is_copula = manifest["model"].get("joint", False)
    schema |= {"passthrough": [], "has_replicates": True, "is_copula": is_copula}
    for column in (*schema["outcomes"], *schema["fillable"]):
        if column.get("fence"):
            column["fence"] += [0.0, 0.0]
    if schema["reference"]:
        is_constant = [not covariate["varies"] for covariate in schema["covariates"]]
        is_constant[0] = False  # time
        schema["reference"]["intraclass_correlations"] = list(map(float, is_constant))
    manifest["schema"] = rename_keys(schema, "schema", _VERSION_3_SCHEMA_RENAMES)

    state = migrate_state(TrainState(arrays["params"], arrays["buffers"], ()))
    arrays.update(params=state.params, buffers=state.buffers)
