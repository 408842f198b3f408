"""The paper's baseline models. Each replaces one part of an HL-VAE with the paper's inference."""

from dataclasses import replace
from typing import Any

from hlvae_jax.core.gp.kernels import Kernel
from hlvae_jax.core.gp.prior import Prior
from hlvae_jax.core.likelihoods import Discrete, Gaussian, Likelihood, Rounded
from hlvae_jax.core.vae import networks
from hlvae_jax.core.vae.model import Model
from hlvae_jax.core.vae.paper.factorized import Factorized, Minibatch
from hlvae_jax.core.vae.paper.independent import Independent


def l_vae(model: Model, **gaussian: Any) -> Model:
    """Build L-VAE, in which every column is Gaussian and predicted levels are rounded.

    Parameters
    ----------
    model
        An HL-VAE with the paper's inference and networks.
    **gaussian
        Keyword arguments of the `Gaussian` heads.

    Returns
    -------
    A model whose networks have the widths of Tables 4 to 6, and output the means directly.

    Examples
    --------
    >>> core.baselines.l_vae(model).likelihood.heads[0].columns
    (0, 1)
    """
    _require_paper_inference(model)
    likelihood = _build_gaussian_likelihood(model.likelihood, gaussian)
    encoder = model.encoder
    decoder = model.decoder
    if isinstance(encoder, networks.ConvEncoder) and isinstance(decoder, networks.ConvDecoder):
        # With a high initial latent variance, all 30 ReLUs of the narrow layers become inactive.
        encoder = encoder.clone(
            input_columns=likelihood.input_columns, hidden=(300, 30), start_variance=0.02
        )
        decoder = decoder.clone(output_columns=likelihood.output_columns, hidden=(30, 300))
    elif isinstance(encoder, networks.MLPEncoder):
        encoder = encoder.clone(hidden=(30,))
        decoder = networks.MLPDecoder(likelihood.n_outputs, hidden=(30,), depth=None)
    else:
        raise ValueError(
            "L-VAE needs the paper's networks. Start from a model with ConvEncoder and "
            "ConvDecoder, or with MLPEncoder."
        )
    return replace(model, likelihood=likelihood, encoder=encoder, decoder=decoder)


def hi_vae(model: Model, n_components: int = 1) -> Model:
    """Build HI-VAE, in which rows are independent under the prior.

    Parameters
    ----------
    model
        An HL-VAE with the paper's inference.
    n_components
        The number of components of the Gaussian mixture that replaces the prior. The paper uses 5.

    Returns
    -------
    The model with `Independent` inference.

    Examples
    --------
    >>> core.baselines.hi_vae(model, 5).inference
    Independent(n_components=5)
    """
    _require_paper_inference(model)
    return replace(model, prior=Prior(), inference=Independent(n_components))


def gp_vae(model: Model, over_time: Kernel) -> Model:
    """Build GP-VAE, which has an independent Gaussian process per subject and no population terms.

    Parameters
    ----------
    model
        An HL-VAE with the paper's inference.
    over_time
        The kernel of each subject's process.

    Returns
    -------
    The model with that prior, and with `Minibatch` inference.

    Examples
    --------
    >>> core.baselines.gp_vae(model, smooth).prior.population.terms
    ()
    """
    _require_paper_inference(model)
    # Without population terms, Eq. 6 equals the exact KL and the inducing points have no effect.
    return replace(model, prior=Prior(subject=over_time), inference=Minibatch(n_inducing=1))


def _build_gaussian_likelihood(likelihood: Likelihood, options: dict[str, Any]) -> Likelihood:
    """Return `likelihood` with `Rounded` heads for discrete columns, and `Gaussian` for others."""
    numeric_columns: list[int] = []
    level_counts: dict[int, int] = {}  # by column
    for head in likelihood.heads:
        if isinstance(head, Discrete):
            level_counts |= dict(zip(head.columns, head.column_constants["levels"], strict=True))
        else:
            numeric_columns += head.columns
    rounded = Rounded(list(level_counts), levels=list(level_counts.values()), **options)
    return Likelihood([Gaussian(sorted(numeric_columns), **options), rounded])


def _require_paper_inference(model: Model) -> None:
    if not isinstance(model.inference, Factorized):
        raise ValueError(
            f"The baselines use the paper's inference, not {type(model.inference).__name__}. "
            "Start from a model with core.Minibatch()."
        )
