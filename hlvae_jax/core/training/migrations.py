"""Migration of the keys of saved parameters and buffers.

Version 1 of `core.save`'s format, and versions 1 and 2 of the estimators' format, have old keys.
"""

from fnmatch import fnmatchcase

import jax
import numpy as np
from jaxtyping import PyTree

from hlvae_jax.core.training.steps import TrainState

# For the old path of a dict, as an `fnmatch` pattern, its old keys and their new names.
KeyRenames = dict[str, dict[str, str]]

_TIME_STEP = {"gap": "typical_time_step"}
_LAST_VISITS = {"stays": "last_visit_quantiles"}

_COPULA_RENAMES: KeyRenames = {
    # The wildcard matches the auxiliary model of the covariates too.
    "buffers*/joint": {"warps": "marginal_transforms", "least_noise": "min_noise_variance"},
    "buffers*/joint/warps": {"shares": "knot_masses"},
    "buffers*/joint/design": {"with_gaps": "incomplete_covariate_indices"},
    "buffers/auxiliary/digest/*": {"heights": "knot_values"},
    "buffers/correction": {"latents": "latent_weights", **_TIME_STEP, **_LAST_VISITS},
    "params/correction": {"own_kernel": "per_latent_kernel"},
}
_VAE_RENAMES: KeyRenames = {
    "buffers": _TIME_STEP,
    "buffers/hlvae": _TIME_STEP,
    "buffers/context": _TIME_STEP,
}
_ICDKGP_RENAMES: KeyRenames = {
    "params": {"courses": "subject_process"},
    "params/noise": {"log_doubt": "log_imputation_variance_factor"},
    "buffers": {"shares": "embedding_weights", "extent": "upper_envelope", **_TIME_STEP},
    "buffers/correction": _LAST_VISITS,
    "buffers/learning": {"courses": "subject_process"},
}


def migrate_state(state: TrainState) -> TrainState:
    """Return `state` with the latest keys, also in the optimizer's copies of the parameters.

    Such a copy is a tree like `state.params`, or one vector of all its leaves.
    """
    renames = _select_key_renames(state.params, state.buffers)
    if not renames:
        return state

    def is_parameter_tree(node: PyTree) -> bool:
        return isinstance(node, dict) and node.keys() == state.params.keys()

    permutation = _compute_flat_permutation(state.params, renames)

    def migrate_node(node: PyTree) -> PyTree:
        if is_parameter_tree(node):
            return rename_keys(node, "params", renames)
        return node[permutation] if np.shape(node) == permutation.shape else node

    params = rename_keys(state.params, "params", renames)
    opt_state = jax.tree.map(migrate_node, state.opt_state, is_leaf=is_parameter_tree)
    buffers = rename_keys(state.buffers, "buffers", renames)
    return state._replace(params=params, buffers=buffers, opt_state=opt_state)


def _compute_flat_permutation(params: PyTree, renames: KeyRenames) -> np.ndarray:
    """Return the old index of each entry of the flattened parameters. Leaves are sorted by key."""
    leaves, structure = jax.tree.flatten(params)
    sizes = [np.size(leaf) for leaf in leaves]
    leaf_indices = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    index_tree = jax.tree.unflatten(structure, leaf_indices)
    return np.concatenate(jax.tree.leaves(rename_keys(index_tree, "params", renames)))


def _select_key_renames(params: PyTree, buffers: PyTree) -> KeyRenames:
    """Return the renames for the model that an old state belongs to; none for a user's model."""
    if not isinstance(params, dict) or not isinstance(buffers, dict):
        return {}
    if "joint" in buffers:
        return _COPULA_RENAMES
    if {"courses", "noise"} <= params.keys():
        return _ICDKGP_RENAMES
    if {"heads", "prior"} <= params.keys() or {"hlvae", "members"} <= params.keys():
        return _VAE_RENAMES
    return {}


def rename_keys(tree: PyTree, path: str, renames: KeyRenames) -> PyTree:
    """Return `tree`, whose own path is `path`, with `renames` applied."""
    if isinstance(tree, list):
        return [rename_keys(child, f"{path}/{index}", renames) for index, child in enumerate(tree)]
    if not isinstance(tree, dict):
        return tree
    new_names: dict[str, str] = {}
    for pattern, names in renames.items():
        if fnmatchcase(path, pattern):
            new_names |= names
    return {
        new_names.get(key, key): rename_keys(child, f"{path}/{key}", renames)
        for key, child in tree.items()
    }
