"""Train a classifier on the latents jointly with the bound, with dropout and BatchNorm."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods, networks

rng = np.random.default_rng(0)
key = jax.random.key(0)
subject, visit = np.divmod(np.arange(1200), 6)
sick = rng.integers(2, size=200)[subject]
values = np.outer(sick, [1.5, -1.5, 0, 0]) + visit[:, None] / 4 + rng.normal(0, 0.6, (1200, 4))
values[rng.random(values.shape) < 0.1] = np.nan
# The label is stored as a covariate that no kernel reads.
data = core.dataset(np.column_stack([visit, sick]), values, subject)


class Encoder(nnx.Module):
    """An encoder written as a Flax NNX module."""

    def __init__(self, rngs):
        self.layers = nnx.Sequential(
            nnx.Linear(4, 32, rngs=rngs),
            nnx.BatchNorm(32, momentum=0.9, rngs=rngs),
            nnx.relu,
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(32, 4, rngs=rngs),
        )

    def __call__(self, inputs):
        return jnp.split(self.layers(inputs), 2, axis=-1)


class Classifier(nn.Module):
    """A classifier written as a Flax Linen module."""

    @nn.compact
    def __call__(self, latents, mask=None, train=False):
        hidden = nn.Dense(16)(latents)
        hidden = nn.BatchNorm(use_running_average=not train, momentum=0.9)(hidden, mask=mask)
        hidden = nn.Dropout(0.2, deterministic=not train)(nn.relu(hidden))
        return nn.Dense(1)(hidden)[..., 0]


def compute_label_loss(params, key, batch, latents):
    """Return the cross-entropy and the BatchNorm updates. `key` is None during validation."""
    is_training = key is not None
    row_mask = batch.subject != core.PADDING
    logits, updates = Classifier().apply(
        params["extra"],
        latents.mean,
        row_mask[..., None],
        train=is_training,
        rngs={"dropout": key} if is_training else {},
        mutable=["batch_stats"],
    )
    labels = batch.covariates[..., 1]
    losses = optax.sigmoid_binary_cross_entropy(logits, labels)
    return {"label": losses.mean(where=row_mask)}, updates


def print_progress(epoch, state, info):
    if epoch % 20 == 0:
        print(f"epoch {epoch}:", *(f"{name} {value:.3f}" for name, value in info.terms.items()))


model = core.Model(
    core.Likelihood([likelihoods.Gaussian(range(4))]),
    core.Prior(kernels.SquaredExponential(0, 3.0), kernels.Constant()),
    Encoder(nnx.Rngs(0)),
    networks.MLPDecoder(n_columns=4),
    core.Minibatch(n_inducing=6),
)
train_mask = subject < 150
state = core.fit(
    key,
    model,
    data[train_mask],
    epochs=100,
    optimizer=optax.adam(3e-3),
    kl_weight=optax.linear_schedule(0, 1, 100),
    extra_loss=compute_label_loss,
    extra_variables=Classifier().init(key, jnp.zeros((1, 2))),
    on_epoch=print_progress,
).state

latents = core.infer_latents(model, state, data[~train_mask])
classifier_variables = model.variables(state.params, state.buffers)["extra"]
logits = Classifier().apply(classifier_variables, latents.mean)
accuracy = np.mean((logits > 0) == sick[~train_mask])
print(f"Accuracy on new subjects: {accuracy:.2f}")
