import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, ndimage

from hlvae_jax import core
from hlvae_jax.core import likelihoods, networks
from hlvae_jax.core.vae.networks import convolutional, readout
from tests import oracles

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(("name", "size"), [("convolve_and_pool", 3), ("convolve_transposed", 4)])
def test_layers_match_references(name, size):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, 4, 6, 3))
    kernel = rng.normal(size=(size, size, 3, 5))
    actual = jax.jit(getattr(convolutional, name))(images.swapaxes(0, 3), kernel).swapaxes(0, 3)
    expected = [getattr(oracles, name)(image, kernel) for image in images]
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_chunked_and_unchunked_rows_give_same_outputs():
    likelihood = core.Likelihood(
        [likelihoods.Categorical(range(0, 32, 2), 3), likelihoods.Gaussian(range(1, 32, 2))]
    )
    encoder = networks.ConvEncoder(3, likelihood.input_columns, (4, 8), hidden=(7,))
    decoder = networks.ConvDecoder((4, 8), hidden=(7,), depth=2)
    for module, width in ((encoder, len(likelihood.input_columns)), (decoder, 3)):
        inputs = np.random.default_rng(0).normal(size=(83, width))
        params = jax.jit(module.init)(jax.random.key(0), inputs[:1])
        chunked = jax.jit(module.apply)(params, inputs)
        unchunked = jax.jit(module.apply)(params, inputs[-5:])
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a[-5:], b, atol=1e-6), chunked, unchunked
        )
    assert chunked.shape == (83, 32, 2)


@given(st.integers(0, 2**16))
def test_image_motion_matches_scipy_affine_transform(seed):
    rng = np.random.default_rng(seed)
    center = np.array([2.5, 4])
    image = rng.random((6, 9))
    motion = rng.normal(0, 0.3, 6)
    affine_matrix = linalg.expm(np.r_[motion, 0, 0, 0].reshape(3, 3))[:2]
    offset = center - affine_matrix[:, :2] @ center + 4 * affine_matrix[:, 2]
    expected = ndimage.affine_transform(
        image, affine_matrix[:, :2], offset, order=1, mode="grid-constant"
    )
    actual = jax.jit(readout.warp_images, static_argnums=2)(
        image.reshape(1, 1, -1), motion[None], (6, 9)
    )
    np.testing.assert_allclose(actual.reshape(6, 9), expected, atol=0.03)


def test_image_size_not_divisible_by_4_is_rejected():
    with pytest.raises(ValueError, match="multiples of 4"):
        networks.ConvDecoder((30, 30)).init(jax.random.key(0), jnp.zeros((1, 2)))
