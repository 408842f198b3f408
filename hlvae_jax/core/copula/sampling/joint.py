"""The joint posterior precision of all latents' weights, in each latent's whitened coordinates.

Strongly correlated latents determine each other's weights far better than the data determine them
all. So the weights' covariance needs the blocks between latents, which cost the square of the
number of weights for each row.
"""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float
from scipy import linalg

from hlvae_jax.core.backend.devices import is_cpu_platform
from hlvae_jax.core.copula.latent import information
from hlvae_jax.core.copula.latent.design import Precisions, Weights
from hlvae_jax.core.copula.sampling.position import Evaluation
from hlvae_jax.core.copula.sampling.target import Target

_MAX_CPU_ENTRIES, _MAX_ACCELERATOR_ENTRIES = 2**25, 2**29  # in the precisions of the cells
_JITTER = 1e-5  # beside a diagonal of 1; it exceeds the rounding errors of float32

JointMatrix = Float[np.ndarray, "weights weights"]


def is_joint_precision_feasible(target: Target) -> bool:
    """Return whether the weights, and a minibatch's cells, are few enough for dense precisions."""
    latent_count, feature_count = target.batches.initial_params["weights"].shape
    block_count, slot_count, _ = target.get_batch(0).features.shape
    entry_count = block_count * (latent_count * slot_count) ** 2
    max_entries = _MAX_CPU_ENTRIES if is_cpu_platform() else _MAX_ACCELERATOR_ENTRIES
    return (
        latent_count * feature_count <= target.settings.max_joint_weights
        and entry_count <= max_entries
    )


class JointPrecision:
    """The precision of u, where latent l has the weights `roots`_l u_l.

    Attributes
    ----------
    unsampled_information
        That of the minibatches after the first `conditioning_batches`, which the warm-up fills in.
    """

    def __init__(self, target: Target, roots: Precisions, prior_variances: Weights) -> None:
        self._target = target
        self.roots = roots
        self._device_roots = target.replicate_arrays(roots)
        self._prior_blocks = roots.mT / prior_variances[:, None] @ roots
        self.unsampled_information = np.zeros((prior_variances.size,) * 2)

    def average_information(
        self, batch_index: int, evaluations: Iterable[Evaluation]
    ) -> JointMatrix:
        """Return a minibatch's information, averaged over its `evaluations` at some positions."""
        target = self._target
        features = target.get_batch(batch_index).features
        block_count, slot_count, _ = features.shape
        shape = block_count, *2 * (len(self.roots), slot_count)
        total = target.replicate_arrays(np.zeros(shape, target.dtype))
        evaluation_count = 0
        for evaluation in evaluations:
            total = information.add_joint_precision(total, evaluation.sweep.precision)
            evaluation_count += 1
        inputs = total, np.float32(1 / evaluation_count), features, self._device_roots
        average = information.compute_joint_information(*inputs, target.mesh)
        return np.asarray(average).reshape(self.unsampled_information.shape)

    def compute_covariance_root(self, sampled_information: JointMatrix) -> JointMatrix:
        """Return R, where R Rᵀ is the covariance of u, given the first minibatches' information."""
        precision = linalg.block_diag(*self._prior_blocks + _JITTER * np.eye(self.roots.shape[1]))
        precision += sampled_information + self.unsampled_information
        cholesky = linalg.cholesky(precision, lower=True, overwrite_a=True)
        return linalg.lapack.dtrtri(cholesky, lower=True, overwrite_c=True)[0].T
