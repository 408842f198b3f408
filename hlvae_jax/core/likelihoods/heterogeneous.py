"""The likelihood of a row (Eq. 7 and 8), evaluated in one call per head for all its columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NotRequired, TypedDict

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.backend.devices import use_full_precision
from hlvae_jax.core.backend.fusion import prevent_fusion
from hlvae_jax.core.backend.random import NoiseSource
from hlvae_jax.core.likelihoods.base import Head, HeadOutputs, OutcomeArray

_MAX_INIT_ROWS = 20_000  # These estimate a column's mean within 1% of its standard deviation.
_MIN_VECTORIZED_COLUMNS = 16  # Fewer columns do not fill a vector register.


class HeadParams(TypedDict):
    """One head's linear map from the homogeneous layer (Eq. 8), and its free parameters."""

    weight: NotRequired[Float[Array, "columns depth outputs"]]
    bias: Float[Array, "outputs columns"]
    free: PyTree


@dataclass(frozen=True)
class Likelihood:
    """The likelihood of a row (Eq. 7): log p(y | z) = Σ_d log p(y_d | h_d(z)), over observed cells.

    Parameters
    ----------
    heads
        The heads. Each of the columns 0 to D − 1 must belong to exactly one.

    Examples
    --------
    >>> core.Likelihood([likelihoods.Gaussian([0, 2]), likelihoods.Categorical([1], 3)]).n_outputs
    4
    """

    heads: Sequence[Head]

    def __post_init__(self) -> None:
        object.__setattr__(self, "heads", tuple(head for head in self.heads if head.columns))
        columns = [column for head in self.heads for column in head.columns]
        if not columns or min(columns) < 0:
            raise ValueError("A Likelihood needs at least one column, numbered from 0.")
        for column, head_count in enumerate(np.bincount(columns)):
            if head_count != 1:
                raise ValueError(
                    f"Column {column} belongs to {head_count} heads. "
                    "Assign each column to exactly one head."
                )

    @property
    def n_columns(self) -> int:
        """D, the number of outcome columns."""
        return sum(len(head.columns) for head in self.heads)

    @cached_property
    def feature_counts(self) -> tuple[int, ...]:
        """For each head, the number of encoder input features of one cell."""

        def count_features(head: Head) -> int:
            row_shape = 1, len(head.columns)
            _, free_params = head.init(np.ma.masked_all(row_shape))
            return len(jax.eval_shape(head.encode, free_params, np.zeros(row_shape)))

        return tuple(map(count_features, self.heads))

    @cached_property
    def input_columns(self) -> tuple[int, ...]:
        """The index of the outcome column of each feature that `encode` returns."""
        return self._repeat_columns(self.feature_counts)

    @cached_property
    def output_columns(self) -> tuple[int, ...]:
        """The index of the outcome column of each of a row's flat decoder outputs."""
        return self._repeat_columns([head.n_outputs for head in self.heads])

    def _repeat_columns(self, repeat_counts: Sequence[int]) -> tuple[int, ...]:
        columns: list[int] = []
        for head, repeat_count in zip(self.heads, repeat_counts, strict=True):
            columns += list(head.columns) * repeat_count
        return tuple(columns)

    @property
    def n_outputs(self) -> int:
        """The number of decoder outputs for one row."""
        return len(self.output_columns)

    def supports(
        self, values: Float[np.ndarray, "rows columns"]
    ) -> Bool[np.ndarray, "rows columns"]:
        """Return a mask of the `values` that are finite and in the support of their head."""
        self._check_column_count(values)
        is_supported = np.isfinite(values)
        for head in self.heads:
            is_supported[:, head.columns] &= head.supports(values[:, head.columns])
        return is_supported

    def check_values(self, values: Float[np.ndarray, "rows columns"]) -> None:
        """Raise `ValueError` unless each of `values` is missing (NaN) or in its head's support."""
        is_invalid = ~self.supports(values) & ~np.isnan(values)
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            head = next(head for head in self.heads if column in head.columns)
            raise ValueError(
                f"Column {column} holds {values[row, column]} in row {row}, but "
                f"{type(head).__name__} takes {head.support}. Mark a missing value with NaN, "
                "or give the column another head."
            )

    def init(
        self, key: PRNGKeyArray, values: Float[np.ndarray, "rows columns"], depth: int | None
    ) -> PyTree:
        """Return each head's initial `HeadParams`, given the training `values`.

        `depth` is the number of units per column in the homogeneous layer. With `depth=None` there
        is no such layer and no weight: the decoder returns the heads' outputs directly.
        """
        self.check_values(values)
        subsample = _subsample_columns(values)
        weights = None if depth is None else self._init_weights(key, depth)
        params = []
        for head_index, head in enumerate(self.heads):
            bias, free_params = head.init(subsample[:, head.columns])
            head_params = {"bias": bias, "free": free_params}
            if weights is not None:
                head_params["weight"] = weights[head_index]
            params.append(head_params)
        return params

    @jit_with_fast_compile(static_argnums=(0, 2))
    def _init_weights(self, key: PRNGKeyArray, depth: int) -> list[Array]:
        """Return each head's initial weights, which are equal for all its columns.

        A channel of a convolutional decoder then has the same meaning at every pixel.
        """
        offsets = np.cumsum([head.n_outputs for head in self.heads])
        weights = jax.random.normal(key, (depth, offsets[-1])) / np.sqrt(depth)
        weights_by_head = jnp.split(weights, offsets[:-1], axis=1)
        return [
            jnp.tile(weight, (len(head.columns), 1, 1))
            for head, weight in zip(self.heads, weights_by_head, strict=True)
        ]

    def encode(
        self, params: list[HeadParams], values: OutcomeArray, observed: Bool[Array, "*rows columns"]
    ) -> Float[Array, "*rows inputs"]:
        """Return the encoder's input ỹ: all heads' features, with 0 where not `observed`."""
        encodings = self.encode_by_head(params, values, observed)
        return jnp.concatenate([feature for encoding in encodings for feature in encoding], axis=-1)

    def encode_by_head(
        self, params: list[HeadParams], values: OutcomeArray, observed: Array
    ) -> list[Array]:
        """Return the features of `encode` for each head, shaped (features, *rows, columns)."""
        head_inputs = self._split_and_fill(values, observed)
        return [
            jnp.where(is_observed, head.encode(head_params["free"], head_values), 0)
            for (head, head_values, is_observed), head_params in zip(
                head_inputs, params, strict=True
            )
        ]

    def unflatten_outputs(
        self, flat_outputs: Float[Array, "*rows all_outputs"]
    ) -> list[HeadOutputs]:
        """Split `flat_outputs`, ordered by head, then output, then column, into each head's."""
        chex.assert_axis_dimension(flat_outputs, -1, self.n_outputs)
        offsets = np.cumsum([head.n_outputs * len(head.columns) for head in self.heads])
        segments = jnp.split(flat_outputs, offsets[:-1], axis=-1)
        row_shape = flat_outputs.shape[:-1]
        return [
            jnp.moveaxis(segment.reshape(*row_shape, head.n_outputs, -1), -2, 0)
            for head, segment in zip(self.heads, segments, strict=True)
        ]

    @use_full_precision
    def compute_outputs(
        self, params: list[HeadParams], layer: Float[Array, "rows ..."]
    ) -> list[HeadOutputs]:
        """Return each head's outputs h_wd(a_nd), given the decoder's last `layer`.

        `layer` is the homogeneous layer A of Eq. 8, shaped (rows, columns, depth), or, if the heads
        have no weights, the flat outputs without their biases.
        """
        if "weight" not in params[0]:
            return [
                head_outputs + head_params["bias"][:, None]
                for head_outputs, head_params in zip(
                    self.unflatten_outputs(layer), params, strict=True
                )
            ]
        expected_shape = None, self.n_columns, params[0]["weight"].shape[1]
        chex.assert_shape(
            layer, expected_shape, custom_message="A decoder must return (rows, columns, depth)."
        )
        # With the rows last, a gather of columns copies contiguous memory, and products vectorize.
        transposed_layer = layer.transpose(1, 2, 0)
        outputs = []
        for head, head_params in zip(self.heads, params, strict=True):
            head_layer = _take_indices(transposed_layer, head.columns, axis=0)
            # The axes are c: columns, u: depth, r: rows and w: outputs.
            products = jnp.einsum("cur,cuw->cwr", head_layer, head_params["weight"])
            outputs.append(products.transpose(1, 2, 0) + head_params["bias"][:, None])
        return outputs

    def log_prob(
        self,
        params: list[HeadParams],
        outputs: list[HeadOutputs],
        values: OutcomeArray,
        observed: Array,
    ) -> OutcomeArray:
        """Return the log-likelihood of each cell, and exactly 0 where not `observed` (Eq. 10)."""
        return self.join_columns(self.compute_log_probs_by_head(params, outputs, values, observed))

    def compute_log_probs_by_head(
        self,
        params: list[HeadParams],
        outputs: list[HeadOutputs],
        values: OutcomeArray,
        observed: Array,
    ) -> list[Array]:
        """Return `log_prob` for each head, without the cost of restoring the order of columns."""
        log_probs = []
        for (head, head_values, is_observed), head_params, head_outputs in zip(
            self._split_and_fill(values, observed), params, outputs, strict=True
        ):
            log_prob = _map_columns(
                head, head.log_prob, head_params["free"], head_outputs, head_values
            )
            log_probs.append(jnp.where(is_observed, log_prob, 0))
        return log_probs

    def compute_expectations(
        self, params: list[HeadParams], outputs: list[HeadOutputs]
    ) -> list[Array]:
        """Return each head's means or level probabilities, to be averaged over latent draws."""
        return [
            _map_columns(head, head.expectation, head_params["free"], head_outputs)
            for head, head_params, head_outputs in zip(self.heads, params, outputs, strict=True)
        ]

    def point(self, expectations: list[Array]) -> OutcomeArray:
        """Return each cell's point prediction: its mean, its mode or its median level."""
        predictions = [
            head.point(expectation)
            for head, expectation in zip(self.heads, expectations, strict=True)
        ]
        return self.join_columns(predictions)

    def sample(
        self, key: PRNGKeyArray, params: list[HeadParams], outputs: list[HeadOutputs]
    ) -> OutcomeArray:
        """Return one draw of every cell."""
        return self.sample_from_noise(NoiseSource(key), params, outputs)

    def sample_from_noise(
        self, noise: NoiseSource, params: list[HeadParams], outputs: list[HeadOutputs]
    ) -> OutcomeArray:
        """Return one draw of every cell, as `sample` does, with random numbers from `noise`."""
        draws = [
            head.sample_from_noise(noise, head_params["free"], head_outputs)
            for head, head_params, head_outputs in zip(self.heads, params, outputs, strict=True)
        ]
        return self.join_columns(draws)

    def split_columns(self, array: Array) -> list[Array]:
        """Return each head's columns of `array`, whose last axis is the outcome columns."""
        self._check_column_count(array)
        return [_take_indices(array, head.columns, axis=-1) for head in self.heads]

    def join_columns(self, arrays_by_head: list[Array]) -> Array:
        """Concatenate `arrays_by_head` on the last axis, in the original order of the columns."""
        order = np.argsort([column for head in self.heads for column in head.columns])
        return _take_indices(jnp.concatenate(arrays_by_head, axis=-1), order.tolist(), axis=-1)

    def _split_and_fill(
        self, values: Array, observed: Array
    ) -> Iterator[tuple[Head, Array, Array]]:
        """Yield each head, its `values` with missing values replaced, and its observed mask."""
        for head, head_values, is_observed in zip(
            self.heads, self.split_columns(values), self.split_columns(observed), strict=True
        ):
            # Masking only the result would remove a NaN from the value but not from the gradient.
            yield head, head.fill_missing(head_values, is_observed), is_observed

    def _check_column_count(self, values: Array | np.ndarray) -> None:
        chex.assert_axis_dimension(
            values, -1, self.n_columns, custom_message="The data need one column per head column."
        )


def _subsample_columns(values: np.ndarray) -> np.ma.MaskedArray:
    """Return at most `_MAX_INIT_ROWS` values of each column, with missing values masked.

    Each column is subsampled separately, so that a mostly missing one retains all its observed
    values. The result is therefore valid only for per-column statistics.
    """
    if len(values) > _MAX_INIT_ROWS:
        rng = np.random.default_rng(0)
        subsamples = []
        for column in values.T:
            subsample = rng.permutation(column[~np.isnan(column)])[:_MAX_INIT_ROWS]
            padding = 0, _MAX_INIT_ROWS - len(subsample)
            subsamples.append(np.pad(subsample, padding, constant_values=np.nan))
        values = np.column_stack(subsamples)
    return np.ma.masked_invalid(values.astype(float))


def _map_columns(
    head: Head, head_fn: Callable[..., Array], params: PyTree, *arrays: Array
) -> Array:
    """Return `head_fn(params, *arrays)`, where `head_fn` is a method of `head`.

    A short last axis does not vectorize, so `vmap` maps a few columns and leaves the rows last.
    """
    if not head.can_vmap_columns or len(head.columns) >= _MIN_VECTORIZED_COLUMNS:
        return prevent_fusion(head_fn(params, *prevent_fusion(arrays)))
    if head.column_constants:
        params = params | head.column_constants
    column_params = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0)[..., None], params)
    column_arrays = prevent_fusion([jnp.moveaxis(array, -1, 0) for array in arrays])
    column_results = prevent_fusion(jax.vmap(head_fn)(column_params, *column_arrays))
    return jnp.moveaxis(column_results, 0, -1)


def _take_indices(array: Array, indices: Sequence[int], axis: int) -> Array:
    """Select `indices` along `axis`, with a slice in place of a gather if they are consecutive."""
    start = indices[0]
    stop = indices[-1] + 1
    if tuple(indices) == tuple(range(start, stop)):
        return jax.lax.slice_in_dim(array, start, stop, axis=axis)
    return jnp.take(array, np.asarray(indices), axis, unique_indices=True, mode="clip")
