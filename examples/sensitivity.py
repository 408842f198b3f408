"""Take the gradient of a forecast with respect to a covariate, under `jit` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods

rng = np.random.default_rng(0)
subject, visit = np.divmod(np.arange(600), 6)
dose = rng.uniform(-2, 2, 600)
response = np.sin(dose) + rng.normal(0, 0.5, 100)[subject] + rng.normal(0, 0.1, 600)
response[visit == 5] = np.nan  # the visit to forecast
data = core.dataset(np.column_stack([visit, dose]), response[:, None], subject)

likelihood = core.Likelihood([likelihoods.Gaussian([0])])
prior = core.Prior(population=kernels.SquaredExponential(1), subject=kernels.Constant())
model = core.RECIPE.model(likelihood, prior)
state = core.fit(jax.random.key(0), model, data, epochs=300, optimizer=optax.adam(0.02)).state

batch = core.as_batch(data)  # arrays shaped (subjects, visits, ...)


def forecast_mean_response(next_dose):
    """Return the mean response at the last visit, if every subject takes `next_dose` then."""
    covariates = jnp.asarray(batch.covariates).at[:, -1, 1].set(next_dose)
    latents = core.infer_latents(model, state, batch._replace(covariates=covariates))
    return core.predict(model, state, latents)[:, -1, 0].mean()


doses = np.array([-1.5, -0.75, 0, 0.75, 1.5])
slopes = jax.jit(jax.vmap(jax.grad(forecast_mean_response)))(doses)
for next_dose, slope in zip(doses, slopes, strict=True):
    true_slope = np.cos(next_dose)
    print(f"At dose {next_dose:5.2f} the slope is {slope:5.2f}; the true one is {true_slope:5.2f}.")
