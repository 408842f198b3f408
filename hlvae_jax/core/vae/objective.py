"""The training loss of the VAE: the negative ELBO (Eq. 4 and 10), and any user-defined terms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import chex
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from hlvae_jax.core.data.batch import PADDING, Batch, check_batch
from hlvae_jax.core.vae.model import Latents, Model, Params
from hlvae_jax.core.vae.networks import flax_adapter

# Each is folded into the step's key. A small integer would repeat a key of `jax.random.split`.
_ENCODER_STREAM = 1000
_DECODER_STREAM = 1001
_EXTRA_LOSS_STREAM = 1002

KLWeight = Any  # a number, or within `fit` a schedule
ExtraLoss = Callable[[Params, PRNGKeyArray | None, Batch, Latents], Any]


def loss(
    params: Params,
    buffers: PyTree,
    key: PRNGKeyArray,
    batch: Batch,
    *,
    model: Model,
    kl_weight: KLWeight = 1.0,
    extra_loss: ExtraLoss | None = None,
    training: bool = True,
) -> tuple[dict[str, Array], PyTree]:
    """Estimate the negative ELBO per row (Eq. 4 and 10) from `batch`.

    The loss is (−E log p(Y | Z) + KL(q(Z) ‖ p(Z | X))) / N.

    Parameters
    ----------
    params, buffers
        The fields of a `TrainState`.
    key, batch
        The PRNG key of the latents' noise, and the rows from which the loss is estimated.
    model
        It must be static under `jit`, as must `extra_loss` and `training`.
    kl_weight
        β, the multiplier of the KL. The term "kl" is not scaled; the term "kl_reweighting" is
        β − 1 times it.
    extra_loss
        A function `(params, key, batch, latents)` that returns a dict of additional terms, each a
        mean per row. Its variables are `params["extra"]`. If they include statistics, it returns
        the dict and the updated collections, as Flax's `apply` does.
    training
        If False, the networks run in evaluation mode, and the key of `extra_loss` is None.

    Returns
    -------
    The terms, which sum to the loss, and the updated buffers.

    Examples
    --------
    >>> terms, _ = jax.eval_shape(lambda: core.loss(*state[:2], key, batch, model=model))
    >>> sorted(terms)
    ['kl', 'reconstruction']
    """
    check_batch(batch)
    variables = model.variables(params, buffers)
    row_mask = (batch.subject != PADDING).ravel()
    encoder_key = jax.random.fold_in(key, _ENCODER_STREAM)
    decoder_key = jax.random.fold_in(key, _DECODER_STREAM)
    extra_key = jax.random.fold_in(key, _EXTRA_LOSS_STREAM)
    new_statistics = {}
    if training:
        encoder = flax_adapter.TrainingNetwork(model.encoder, encoder_key, row_mask)
        decoder = flax_adapter.TrainingNetwork(model.decoder, decoder_key, row_mask)
        model = replace(model, encoder=encoder, decoder=decoder)
        # The networks write to these dicts when they are applied.
        new_statistics = {"encoder": encoder.updates, "decoder": decoder.updates}

    totals, buffer_updates, latents = model.inference.loss(model, variables, buffers, key, batch)
    terms = {name: total / batch.n_rows for name, total in totals.items()}
    new_buffers = buffers | buffer_updates

    if callable(kl_weight):
        if "step" not in buffers:
            raise TypeError(
                "Only `fit` counts steps for a schedule. Pass kl_weight=schedule(step)."
            )
        kl_weight = kl_weight(buffers["step"])
        new_buffers["step"] = buffers["step"] + 1
    is_unweighted = isinstance(kl_weight, float) and kl_weight == 1
    if not is_unweighted:
        terms["kl_reweighting"] = (kl_weight - 1) * terms["kl"]

    if extra_loss is not None:
        extra_terms = extra_loss(variables, extra_key if training else None, batch, latents)
        if isinstance(extra_terms, tuple):
            extra_terms, new_statistics["extra"] = extra_terms
        _check_extra_terms(extra_terms, terms)
        terms |= extra_terms

    if buffers.get("networks"):
        new_buffers["networks"] = {
            name: statistics | dict(new_statistics.get(name, {}))
            for name, statistics in buffers["networks"].items()
        }
    return terms, new_buffers


def _check_extra_terms(extra_terms: dict[str, Array], terms: dict[str, Array]) -> None:
    chex.assert_rank(list(extra_terms.values()), 0, custom_message="Each extra term is a scalar.")
    duplicate_names = extra_terms.keys() & terms.keys()
    if duplicate_names:
        raise ValueError(f"The loss has a term {duplicate_names.pop()!r} already. Rename yours.")
