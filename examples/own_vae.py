"""Use the Gaussian-process prior's `kl_bound` and `exact_kl` alone, in a VAE of your own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hlvae_jax import core
from hlvae_jax.core import kernels, sparse_gp

# 30 subjects with 8 visits. For `kl_bound`, each subject is one block.
rng = np.random.default_rng(0)
time = rng.uniform(0, 6, (30, 8, 1))
subject = np.repeat(np.arange(30)[:, None], 8, axis=1)
signal = np.sin(time) + rng.normal(0, 0.5, (30, 1, 1))
values = signal * [1, -2, 0.5] + rng.normal(0, 0.2, (30, 8, 3))

prior = core.Prior(kernels.SquaredExponential(0), kernels.Constant(), noise=0.05)
points = sparse_gp.place_inducing_points(prior.population, time.reshape(-1, 1), 10)
inducing_points = points[None]  # shaped (latents, points, covariates)
params = {
    "encoder": rng.normal(0, 0.1, (3, 1)),
    "decoder": rng.normal(0, 0.1, (1, 3)),
    "log_variance": np.zeros(1),
    "prior": prior.init(n_latent=1),
}


def encode_values(params):
    mean = values @ params["encoder"]
    variance = jnp.broadcast_to(jnp.exp(params["log_variance"]), mean.shape)
    return mean, variance


def compute_loss(params, posterior, key):
    """Return the negative ELBO, with the KL bound and the optimal q(u) as auxiliary outputs."""
    mean, variance = encode_values(params)
    latents = mean + jnp.sqrt(variance) * jax.random.normal(key, mean.shape)
    reconstruction_loss = ((latents @ params["decoder"] - values) ** 2).sum() / (2 * 0.2**2)
    kl_bound, optimal_posterior = core.kl_bound(
        prior, params["prior"], inducing_points, posterior, time, subject, mean, variance
    )
    return reconstruction_loss + kl_bound, (kl_bound, optimal_posterior)


@jax.jit
def step(params, opt_state, posterior, key):
    grad_fn = jax.grad(compute_loss, has_aux=True)
    grads, (kl_bound, optimal_posterior) = grad_fn(params, posterior, key)
    updates, opt_state = optimizer.update(grads, opt_state)
    posterior = sparse_gp.natural_gradient_step(posterior, optimal_posterior, 0.5)
    return optax.apply_updates(params, updates), opt_state, posterior, kl_bound


optimizer = optax.adam(0.03)
opt_state = optimizer.init(params)
posterior = sparse_gp.standard_posterior(1, 10)
for key in jax.random.split(jax.random.key(0), 600):
    previous_params = params
    params, opt_state, posterior, kl_bound = step(params, opt_state, posterior, key)

# The last bound was evaluated before the last update. `exact_kl` takes one row for each visit.
mean, variance = encode_values(previous_params)
flat_inputs = [array.reshape(240, *array.shape[2:]) for array in (time, subject, mean, variance)]
exact_kl = jax.jit(core.exact_kl, static_argnums=0)(prior, previous_params["prior"], *flat_inputs)
print(f"The KL is {exact_kl:.1f}, and Eq. 6 bounds it by {kl_bound:.1f}.")
