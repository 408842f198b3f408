"""Reference-based imputation on the latent scale (Carpenter, Roger and Kenward).

With 1 the rows before a subject's event, 2 the others, and R the reference group's covariance,

    z₂ | z₁ ~ N(μ₂ + R₂₁ R₁₁⁻¹ (z₁ − μ₁), R₂₂ − R₂₁ R₁₁⁻¹ R₁₂),

where z₁ has the mean μ₁ and the covariance of the subject's own group. No covariance of the model
has this form, so a draw has two stages: z₁ from the model's posterior, and then z₂ given z₁.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from hlvae_jax.core.copula.latent import batched, design, transforms
from hlvae_jax.core.copula.latent.posterior import Sites
from hlvae_jax.core.copula.latent.terms import count_processes
from hlvae_jax.core.copula.predictive.base import CopulaBase
from hlvae_jax.core.data import windows
from hlvae_jax.core.data.batch import PADDING, Batch, Batches
from hlvae_jax.core.data.dataset import Dataset

_BATCH_CELLS = 2**13


class ReferenceTerms(NamedTuple):
    """The inputs of a reference-based strategy, for each row."""

    covariates: Float[np.ndarray, "rows q"]  # with the subject in the reference group
    post_event_mask: Bool[np.ndarray, " rows"]
    offset_covariates: Float[np.ndarray, "rows 2 q"]  # x₁ and x₂: μ gains m(x₁) − m(x₂)

    def select_rows(self, row_indices: np.ndarray) -> ReferenceTerms:
        """Return the terms of the rows at `row_indices`."""
        return ReferenceTerms(*(field[row_indices] for field in self))


class PostEventSampler:
    """The second stage, for rows that are sorted by subject and time."""

    def __init__(
        self,
        model: CopulaBase,
        buffers: PyTree,
        terms: ReferenceTerms,
        subject: Int[np.ndarray, " rows"],
        observed_mask: Bool[np.ndarray, "rows latents"],
    ) -> None:
        self._terms = model.terms
        self._transforms = transforms.MarginalTransforms(**buffers["marginal_transforms"])
        self._fixed_mask = observed_mask | ~terms.post_event_mask[:, None]
        row_count, latent_count = observed_mask.shape

        def compute_features(covariates: np.ndarray) -> tuple[np.ndarray, ...]:
            return design.compute_features(model.prior.population, buffers["design"], covariates)

        actual_features, _ = compute_features(terms.offset_covariates[:, 0])
        reference_features, _ = compute_features(terms.offset_covariates[:, 1])
        self.offset_features = actual_features - reference_features
        _, self._scale_features = compute_features(terms.covariates)

        batch_rows = max(_BATCH_CELLS // max(latent_count, 4), windows.WINDOW_SLOT_COUNT)
        reference_data = Dataset(terms.covariates, np.empty((row_count, 0)), subject)
        self._subject_batches = Batches(reference_data, batch_rows, round_shapes=True)

        self._windows = windows.build_prediction_windows(subject, self._fixed_mask.any(axis=1))
        slot_count = int(np.bincount(self._windows.window_indices).max())
        slot_count += -slot_count % 4
        self._entries = windows.pack_windows(
            self._windows.window_indices, slot_count, batch_rows // slot_count
        )
        # Each fixed latent is an exact observation at the first knot; its site carries its value.
        bounds = np.where(self._fixed_mask, np.float32(0), np.nan)[..., None].repeat(2, axis=-1)
        row_indices = self._windows.row_indices
        columns = terms.covariates[row_indices], self._windows.window_indices, bounds[row_indices]
        self._blocks = [batched.gather_block(*columns, entries) for entries in self._entries]

    def redraw_latents(
        self,
        rng: np.random.Generator,
        params: PyTree,
        mean: Float[np.ndarray, "rows latents"],
        latents: Float[np.ndarray, "rows latents"],
    ) -> Float[np.ndarray, "rows latents"]:
        """Return `latents`, with the unobserved post-event ones drawn given all the others."""
        log_scale = self._scale_features @ params["scales"].T
        first_knot_values = transforms.compute_knot_values(self._transforms, params["log_slopes"])[
            :, 0
        ]
        site_offsets = (latents - first_knot_values) * np.exp(-log_scale)
        site_offsets = np.where(self._fixed_mask, site_offsets, 0).astype(np.float32)
        prior_draw = self._sample_prior(rng, params)

        redrawn = np.empty_like(latents)
        for entries, block in zip(self._entries, self._blocks, strict=True):
            entry_indices = entries.clip(0)
            row_indices = self._windows.row_indices[entry_indices]
            population = batched.PopulationTerms(mean[row_indices], log_scale[row_indices])
            offsets: Any = site_offsets[row_indices]
            sites = Sites(offsets, 0 * offsets)
            arguments = block, population, sites, prior_draw[row_indices], np.float32(0)
            (block_draw,) = batched.sample_posterior(
                self._terms, self._transforms, params, *arguments
            )
            output_mask = (entries != PADDING) & self._windows.output_mask[entry_indices]
            redrawn[row_indices[output_mask]] = np.asarray(block_draw)[output_mask]
        return np.where(self._fixed_mask, latents, redrawn)

    def _sample_prior(self, rng: np.random.Generator, params: PyTree) -> np.ndarray:
        process_count = count_processes(self._terms, params)

        def sample_batch(row_indices: np.ndarray, batch: Batch) -> PyTree:
            block_count, slot_count = row_indices.shape
            noise = rng.standard_normal((block_count, process_count, slot_count, 1), np.float32)
            inputs = batch.covariates, batch.subject, noise
            return batched.sample_prior(self._terms, None, params, *inputs)

        return self._subject_batches.map_batches(sample_batch)
