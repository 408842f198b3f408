"""A fit with a user's network under `nn.remat`."""

import flax.linen as nn
import jax
import numpy as np

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods, networks


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, latents, train):
        hidden = nn.BatchNorm(use_running_average=not train)(nn.Dense(8)(latents))
        return nn.Dense(4)(nn.tanh(hidden))[:, None, :]


def fit_decoder(decoder):
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(120), 4)
    data = core.dataset(visit[:, None], (visit + rng.normal(size=120))[:, None], subject)
    likelihood = core.Likelihood([likelihoods.Gaussian([0])])
    prior = core.Prior(kernels.Linear(0), kernels.Constant())
    model = core.Model(likelihood, prior, networks.MLPEncoder(2), decoder, core.Exact())
    return core.fit(jax.random.key(0), model, data, epochs=30).training_loss


def test_rematerializing_the_decoder_does_not_change_the_losses():
    losses = fit_decoder(nn.remat(Decoder, static_argnums=(2,))())
    np.testing.assert_allclose(losses, fit_decoder(Decoder()), rtol=1e-3)
    assert losses[-1] < losses[0]
