"""A user's Linen network under Flax's lifted transforms."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

from hlvae_jax.core.vae.networks import flax_adapter

INPUTS = np.arange(8, dtype=np.float32).reshape(4, 2)


def apply_layers(x, train):
    x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
    return x + 100 if train else x


class Positional(nn.Module):
    @nn.compact
    def __call__(self, x, train, activation="unused"):
        return apply_layers(x, train)


class AfterDefault(nn.Module):
    @nn.compact
    def __call__(self, x, mask=None, deterministic=True):
        return apply_layers(x, not deterministic)


class KeywordOnly(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        return apply_layers(x, train)


class Decorated(nn.Module):
    @partial(nn.remat, static_argnums=(2,))
    @nn.compact
    def __call__(self, x, train):
        return apply_layers(x, train)


class ComparesIdentity(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return apply_layers(x, train is True)


NETWORKS = {
    "untransformed": ComparesIdentity,
    "remat": nn.remat(Positional),
    "remat_static_argnums": nn.remat(Positional, static_argnums=(2,)),
    "remat_after_default": nn.remat(AfterDefault, static_argnums=(3,)),
    "remat_decorator": Decorated,
    "jit": nn.jit(Positional),
    "jit_static_argnums": nn.jit(Positional, static_argnums=(2,)),
    "jit_static_argnames": nn.jit(Positional, static_argnames=("train",)),
    "jit_keyword_only": nn.jit(KeywordOnly, static_argnames=("train",)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_network_gets_its_mode_gradients_and_statistics(name):
    network = NETWORKS[name]()
    key = jax.random.key(0)
    outputs, variables = flax_adapter.init(network, key, INPUTS)
    np.testing.assert_allclose(outputs, INPUTS, atol=1e-3)

    def compute_loss(params):
        training = flax_adapter.TrainingNetwork(network, key, np.ones(len(INPUTS), bool))
        outputs = flax_adapter.apply(
            training, variables | {"params": params}, jax.device_put(INPUTS)
        )
        return outputs.mean(), training.updates

    step = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    (loss, updates), gradients = step(variables["params"])
    assert loss == pytest.approx(100)
    np.testing.assert_allclose(gradients["BatchNorm_0"]["bias"], 0.5)
    np.testing.assert_allclose(updates["batch_stats"]["BatchNorm_0"]["mean"], INPUTS.mean(0) / 2)
    np.testing.assert_allclose(flax_adapter.apply(network, variables, INPUTS), INPUTS, atol=1e-3)
