"""Pure functions over arrays and pytrees.

The examples in the docstrings of this package continue from this one.

Examples
--------
>>> import jax
>>> import jax.numpy as jnp
>>> import numpy as np
>>> from hlvae_jax import core
>>> from hlvae_jax.core import kernels, likelihoods, networks
>>> rng, key = np.random.default_rng(0), jax.random.key(0)
>>> subject, age = np.divmod(np.arange(300), 6)
>>> level = rng.normal(size=50)[subject] + age / 5
>>> truth = np.column_stack([level + rng.normal(0, 0.1, 300), rng.poisson(np.exp(level))])
>>> values = np.where(rng.random(truth.shape) < 0.2, np.nan, truth)
>>> data = core.dataset(age[:, None], values, subject)
>>> smooth = kernels.SquaredExponential(column=0, lengthscale=2.5)
>>> model = core.Model(
...     core.Likelihood([likelihoods.Gaussian([0]), likelihoods.Poisson([1])]),
...     core.Prior(population=smooth, subject=kernels.Constant() + smooth),
...     networks.MLPEncoder(n_latent=2),
...     networks.MLPDecoder(n_columns=2),
...     core.Minibatch(n_inducing=10),
... )
>>> state = core.fit(key, model, data, epochs=200).state
>>> latents = core.infer_latents(model, state, data)
>>> batch = next(iter(model.inference.batches(model, data, rows=120)))
"""

from importlib import import_module
from typing import Any

from hlvae_jax.core import icdkgp, likelihoods, training
from hlvae_jax.core.backend import linalg
from hlvae_jax.core.config import RECIPE, Recipe
from hlvae_jax.core.copula.convergence import ConvergenceError, ConvergenceWarning
from hlvae_jax.core.copula.diagnostics import summarize_traces
from hlvae_jax.core.copula.log_density import log_likelihood, log_prior
from hlvae_jax.core.copula.minibatches import Minibatches
from hlvae_jax.core.copula.model import Joint
from hlvae_jax.core.copula.residual.model import Corrected
from hlvae_jax.core.copula.sampling.fit import fit_joint
from hlvae_jax.core.data.batch import PADDING, Batch, Batches, as_batch
from hlvae_jax.core.data.dataset import Dataset, dataset
from hlvae_jax.core.gp import kernels, sparse_gp
from hlvae_jax.core.gp.posterior import Evidence, structured_draws, structured_posterior
from hlvae_jax.core.gp.prior import Prior
from hlvae_jax.core.gp.tfp import TfpFactor
from hlvae_jax.core.likelihoods import Likelihood
from hlvae_jax.core.predictive import metrics
from hlvae_jax.core.predictive.mixture_predictor import MixturePredictor
from hlvae_jax.core.predictive.prediction import (
    expectations,
    generate,
    infer_latents,
    log_predictive,
    predict,
    quantiles,
    sample,
    samples,
)
from hlvae_jax.core.predictive.predictor import Posterior, Predictor
from hlvae_jax.core.training import optimizers
from hlvae_jax.core.training.archive import load, save
from hlvae_jax.core.training.loop import DivergenceError, FitResult
from hlvae_jax.core.training.steps import StepInfo, Stepper, TrainState
from hlvae_jax.core.vae import networks
from hlvae_jax.core.vae.initialization import init
from hlvae_jax.core.vae.model import Inference, Latents, Model
from hlvae_jax.core.vae.objective import loss
from hlvae_jax.core.vae.paper import baselines
from hlvae_jax.core.vae.paper.factorized import Exact, Minibatch
from hlvae_jax.core.vae.paper.independent import Independent, mixture_kl
from hlvae_jax.core.vae.paper.kl import exact_kl, kl_bound
from hlvae_jax.core.vae.paper.predictive import exact_predictive, sparse_predictive
from hlvae_jax.core.vae.structured import Structured
from hlvae_jax.core.vae.train import fit, jitted_step, step, step_fn

__all__ = [
    "PADDING",
    "RECIPE",
    "Batch",
    "Batches",
    "ConvergenceError",
    "ConvergenceWarning",
    "Corrected",
    "Dataset",
    "DivergenceError",
    "Evidence",
    "Exact",
    "FitResult",
    "Independent",
    "Inference",
    "Joint",
    "Latents",
    "Likelihood",
    "Minibatch",
    "Minibatches",
    "MixturePredictor",
    "Model",
    "Posterior",
    "Predictor",
    "Prior",
    "Recipe",
    "Refined",
    "StepInfo",
    "Stepper",
    "Structured",
    "TfpFactor",
    "TrainState",
    "as_batch",
    "baselines",
    "dataset",
    "exact_kl",
    "exact_predictive",
    "expectations",
    "fit",
    "fit_joint",
    "generate",
    "icdkgp",
    "infer_latents",
    "init",
    "jitted_step",
    "kernels",
    "kl_bound",
    "likelihoods",
    "linalg",
    "load",
    "log_likelihood",
    "log_predictive",
    "log_prior",
    "loss",
    "metrics",
    "mixture_kl",
    "networks",
    "optimizers",
    "predict",
    "quantiles",
    "sample",
    "samples",
    "save",
    "sparse_gp",
    "sparse_predictive",
    "step",
    "step_fn",
    "structured_draws",
    "structured_posterior",
    "summarize_traces",
    "training",
]


def __getattr__(name: str) -> Any:
    # `core.load` opens the states of a `Refined` model. It is in `legacy`, which imports `core`.
    if name == "Refined":
        return import_module("hlvae_jax.legacy.refinement.refined").Refined
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
