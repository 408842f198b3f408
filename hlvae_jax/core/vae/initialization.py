"""The initial training state of the VAE."""

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray, PyTree

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.training.steps import Optimizer, StaticValue, TrainState
from hlvae_jax.core.vae.model import Model
from hlvae_jax.core.vae.networks import flax_adapter

DEFAULT_OPTIMIZER = optax.adam(1e-3)


def init(
    key: PRNGKeyArray,
    model: Model,
    data: Dataset,
    optimizer: Optimizer = DEFAULT_OPTIMIZER,
    *,
    extra_variables: PyTree = None,
) -> TrainState:
    """Return the state of `model` before the first step.

    Parameters
    ----------
    key, model
        The PRNG key of the initial weights, and the model to train.
    data
        The training data. It is validated, and initializes the heads' biases and the inducing
        points.
    optimizer
        Any optax optimizer. The state stores it.
    extra_variables
        The Flax variables of an `extra_loss`: a dict of "params" and any other collections.

    Returns
    -------
    A `TrainState`.

    Examples
    --------
    >>> sorted(core.init(key, model, data).params)
    ['decoder', 'encoder', 'heads', 'inference', 'prior']
    """
    network_variables, shape_carrier, heads_key, inference_key = _init_networks(key, model)
    latent_count, depth = shape_carrier.shape
    inference_params, buffers = model.inference.init(inference_key, model, data, latent_count)
    params = {
        "heads": model.likelihood.init(heads_key, data.values, depth or None),
        "prior": model.prior.init(latent_count),
        "inference": inference_params,
    }
    if extra_variables is not None:
        if "params" not in extra_variables:
            raise ValueError('extra_variables needs the key "params", as Flax\'s `init` gives it.')
        network_variables["extra"] = extra_variables

    # The optimizer trains each network's "params". Its other collections become buffers.
    for name, variables in network_variables.items():
        params[name] = {"params": variables.get("params", {})}
        statistics = {
            collection: values for collection, values in variables.items() if collection != "params"
        }
        if statistics:
            buffers.setdefault("networks", {})[name] = statistics
    return _build_state(params, buffers, optimizer)


@jit_with_fast_compile(static_argnames="model")
def _init_networks(key: PRNGKeyArray, model: Model) -> PyTree:
    """Initialize the encoder and the decoder, and check the shapes of their outputs.

    Return their variables by name, an array of shape (latents, depth) that carries these static
    sizes out of `jit`, and the keys of the heads and of the inference. The depth is 0 for a decoder
    without a homogeneous layer.
    """
    encoder_key, decoder_key, heads_key, inference_key = jax.random.split(key, 4)
    likelihood = model.likelihood
    mask_width = likelihood.n_columns if model.inference.sees_mask else 0
    inputs = jnp.zeros((1, len(likelihood.input_columns) + mask_width))
    encoded, encoder_variables = flax_adapter.init(model.encoder, encoder_key, inputs)
    if not isinstance(encoded, tuple | list) or len(encoded) != 2:
        raise TypeError("The encoder must return a pair: the mean and the log variance.")
    chex.assert_shape(
        encoded, (1, None), custom_message="The encoder must return shapes (rows, latents)."
    )

    latent_mean, _ = encoded
    decoded, decoder_variables = flax_adapter.init(model.decoder, decoder_key, latent_mean)
    depth = decoded.shape[-1] if decoded.ndim == 3 else 0
    chex.assert_shape(
        decoded,
        (1, likelihood.n_columns, depth) if depth else (1, likelihood.n_outputs),
        custom_message="The decoder must return (rows, columns, depth), or (rows, outputs).",
    )
    variables = {"encoder": encoder_variables, "decoder": decoder_variables}
    return variables, jnp.zeros((latent_mean.shape[1], depth)), heads_key, inference_key


@jit_with_fast_compile(static_argnames="optimizer")
def _build_state(params: PyTree, buffers: PyTree, optimizer: Optimizer) -> TrainState:
    # A weakly typed leaf would make the second step recompile.
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(float)), params)
    return TrainState(params, buffers, optimizer.init(params), StaticValue(optimizer))
