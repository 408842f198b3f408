"""Loading of a saved `HLVAE` or `ICDKGP`."""

import os

from hlvae_jax.core.training import archive
from hlvae_jax.table.encoding.custom import Custom, check_fingerprint, list_component_names
from hlvae_jax.table.estimators import storage
from hlvae_jax.table.estimators.hlvae import HLVAE
from hlvae_jax.table.estimators.icdkgp import ICDKGP

_ESTIMATOR_CLASSES: dict[str, type[HLVAE | ICDKGP]] = {"HLVAE": HLVAE, "ICDKGP": ICDKGP}


def load(path: str | os.PathLike[str], custom: Custom | None = None) -> HLVAE | ICDKGP:
    """Read a model that `save` wrote. No code in the file is run.

    Parameters
    ----------
    path
        A file of any released format version.
    custom
        The custom components with which the model was fitted, if any. Their names and their
        behaviour are checked against the file.

    Returns
    -------
    The fitted `HLVAE` or `ICDKGP`.

    Examples
    --------
    >>> model.save("cohort.hlvae")
    >>> list(hl.load("cohort.hlvae").schema)
    ['scan_1', 'lab_1', 'grade_1']
    """
    manifest, arrays = archive.read_archive(path, storage.FORMAT)
    saved_custom = manifest.get("settings", {}).get("custom") or {"parts": []}
    component_names = saved_custom["parts"]
    if component_names != list_component_names(custom or Custom()):
        raise ValueError(
            f"{path} was fitted with these custom components: "
            f"{', '.join(component_names) or 'none'}. "
            "A file holds no code, so pass exactly those: hl.load(path, custom=hl.Custom(...))."
        )
    unsaved_arguments = {"custom": custom} if component_names else {}
    try:
        estimator_class = _ESTIMATOR_CLASSES[manifest["estimator"]]
        storage.migrate_archive(manifest, arrays)
        estimator = estimator_class._from_archive(manifest, arrays, **unsaved_arguments)
    except (KeyError, TypeError, ValueError) as error:
        raise archive.build_damaged_file_error(path, error) from error
    if isinstance(estimator, HLVAE) and component_names:
        _, model, state = estimator._unwrap_ensemble()
        check_fingerprint(saved_custom["behaviour"], model, state)
    return estimator
