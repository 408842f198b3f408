"""The training data of the copula model: all rows, partitioned into minibatches of one shape."""

import jax
import numpy as np
from jaxtyping import Float, Int

from hlvae_jax.core.backend.devices import is_cpu_platform
from hlvae_jax.core.copula import log_density
from hlvae_jax.core.copula.latent import batched, design, transforms
from hlvae_jax.core.copula.latent.terms import DataSummary
from hlvae_jax.core.copula.log_density import Minibatch
from hlvae_jax.core.copula.model import Joint
from hlvae_jax.core.data import history, windows
from hlvae_jax.core.data.batch import PADDING, round_up_to_power_of_2
from hlvae_jax.core.data.dataset import Dataset

# Costs are in cells. The first is about 10 ms on one core.
_CPU_BATCH_COST, _ACCELERATOR_BATCH_COST = 8_000, 256_000
_MIN_BATCH_BLOCKS = 8  # so that noise does not dominate a batch's gradient
# A block's cost is cubic in factors × slots, so blocks with many slots get fewer factors.
_TARGET_FACTOR_SLOTS, _FACTOR_COUNT_RANGE = 96, (6, 12)
_CUBIC_OPERATIONS_PER_CELL = 10_000  # this many take as long as one cell


class Minibatches:
    """The sequence of the minibatches of `data`. Each is a fixed, random sample of the subjects.

    The first covariate of `data` is time. The number of blocks in a minibatch is a multiple of
    `shard_count`.

    Attributes
    ----------
    initial_params, constants
        The arguments of `log_prior` and `log_likelihood`.
    relative_cost
        The cost of a minibatch, as a fraction of the largest that suits the platform. It is below 1
        for a small table.

    Examples
    --------
    >>> len(core.Minibatches(core.Joint(model.likelihood, model.prior), data))
    1
    """

    def __init__(self, model: Joint, data: Dataset, shard_count: int = 1) -> None:
        data = data[data.argsort_rows()]
        data = data[~np.isnan(data.values).all(1)]
        subject = model.label_independent_units(data.subject)
        self.model = model
        self.covariates = data.covariates
        self.subject = subject

        # The likelihood is a product of factors. Each has a window of sign 1, and may be divided
        # by one of sign −1. The shuffle is fixed, so that the seed changes only the chains.
        rng = np.random.default_rng(0)
        self._row_indices, factor_indices, self._signs = windows.build_likelihood_factors(subject)
        factor_indices = rng.permutation(factor_indices.max() + 1)[factor_indices]
        self._window_indices = 2 * factor_indices + (self._signs < 0)
        self.slot_count = int(np.bincount(factor_indices).max())

        latent_count = len(model.latent_column_indices)
        max_factors = int(np.clip(_TARGET_FACTOR_SLOTS // self.slot_count, *_FACTOR_COUNT_RANGE))
        factor_count = min(2 * latent_count, max_factors) if latent_count > 1 else 0
        cubic_cost = (self.slot_count * factor_count) ** 3 / _CUBIC_OPERATIONS_PER_CELL
        block_cost = self.slot_count * (latent_count + factor_count) + cubic_cost
        max_cost = _CPU_BATCH_COST if is_cpu_platform() else _ACCELERATOR_BATCH_COST
        entries = _assign_batches(rng, factor_indices, self.slot_count, int(max_cost / block_cost))
        self.relative_cost = block_cost * entries.shape[1] / max_cost
        padding = (0, 0), (0, -entries.shape[1] % shard_count), (0, 0)
        self._entries = np.pad(entries, padding, constant_values=PADDING)

        marginal_transforms = transforms.fit_transforms(model.supports, data.values)
        self._bounds = transforms.compute_interval_bounds(
            model.supports, marginal_transforms, data.values, data.censored
        )
        self.has_intervals = bool((self._bounds[..., 0] < self._bounds[..., 1]).any())
        self.design_constants, self.feature_groups = design.fit_design(
            model.prior.population, data.covariates, len(np.unique(subject)), latent_count
        )
        features, scale_features = self.compute_features(data.covariates[:1])
        summary = DataSummary(
            marginal_transforms,
            _count_informative_cells(self._bounds),
            features.shape[1],
            scale_features.shape[1],
            factor_count,
        )
        typical_time_step = history.estimate_time_step(subject, data.covariates[:, 0])
        self.initial_params, self.constants = log_density.init(model, summary, typical_time_step)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, batch_index: int) -> Minibatch:
        """Return a minibatch on the host. Its features are computed now, as they can be large."""
        entries = self._entries[batch_index]
        is_row = entries != PADDING
        flat_entries = entries.clip(0).ravel()
        rows = self._row_indices[flat_entries]
        covariates = self.covariates[rows]
        local_indices = np.where(is_row, np.arange(entries.size).reshape(entries.shape), PADDING)
        block = batched.gather_block(
            covariates, self._window_indices[flat_entries], self._bounds[rows], local_indices
        )
        features, scale_features = self.compute_features(covariates)
        return Minibatch(
            block,
            features.reshape(*entries.shape, -1),
            scale_features.reshape(*entries.shape, -1),
            (is_row * self._signs[entries.clip(0)]).astype(np.float32),
        )

    def compute_features(self, covariates: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return Φ(x) and Ψ(x) for the rows `covariates`."""
        kernel = self.model.prior.population
        with jax.core.eval_context():  # a minibatch is a constant, also inside `jit`
            return design.compute_features(kernel, self.design_constants, covariates)


def _assign_batches(
    rng: np.random.Generator, factor_indices: np.ndarray, slot_count: int, max_blocks: int
) -> Int[np.ndarray, "batches blocks slots"]:
    """Return indices into `factor_indices`, padded with PADDING.

    Each factor lies within one block. The blocks are shuffled, and a batch has at most about
    `max_blocks` of them.
    """
    blocks = rng.permutation(windows.pack_windows(factor_indices, slot_count, 1)[:, 0])
    batch_count = -(-len(blocks) // max(max_blocks, _MIN_BATCH_BLOCKS))
    batch_size = -(-len(blocks) // batch_count)
    # The size is rounded up, so that similar data share compiled code.
    batch_size += -batch_size % max(round_up_to_power_of_2(batch_size) // 8, 4)
    padding = (0, batch_count * batch_size - len(blocks)), (0, 0)
    blocks = np.pad(blocks, padding, constant_values=PADDING)
    return blocks.reshape(batch_size, -1, slot_count).swapaxes(0, 1)


def _count_informative_cells(bounds: Float[np.ndarray, "rows latents 2"]) -> np.ndarray:
    """Return each latent's number of observed cells that differ from its most frequent value."""
    cell_counts = []
    for lower_bounds in bounds[..., 0].T:
        value_counts = np.unique_counts(lower_bounds[~np.isnan(lower_bounds)]).counts
        cell_counts.append(value_counts.sum() - value_counts.max(initial=0))
    return np.array(cell_counts)
