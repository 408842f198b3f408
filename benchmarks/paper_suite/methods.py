"""The methods that the paper compares, as variants of its HL-VAE."""

import math
from typing import Any

from hlvae_jax import core
from hlvae_jax.core import baselines, kernels

TITLES = {
    "l-vae": "L-VAE",
    "hi-vae": "HI-VAE",
    "hi-vae-mixture": "HI-VAE, mixture",
    "gp-vae": "GP-VAE",
    "hl-vae": "HL-VAE",
    "default": "our default",
}
TIME_INDEPENDENT_METHODS = "hi-vae", "hi-vae-mixture"  # these cannot forecast


def build_model(
    method: str, hlvae: core.Model, time_kernel: kernels.Kernel, **gaussian_options: Any
) -> core.Model:
    """Derive the model of `method`, which uses the paper's inference, from `hlvae`.

    `time_kernel` is the prior of GP-VAE, and `gaussian_options` configure the likelihood of L-VAE.
    """
    match method:
        case "l-vae":
            return baselines.l_vae(hlvae, **gaussian_options)
        case "hi-vae":
            return baselines.hi_vae(hlvae)
        case "hi-vae-mixture":
            return baselines.hi_vae(hlvae, n_components=5)
        case "gp-vae":
            return baselines.gp_vae(hlvae, time_kernel)
        case "hl-vae":
            return hlvae
    raise KeyError(method)


def build_records(method: str, task: str, scores: dict[str, float]) -> list[dict]:
    """Return one record for each score that is defined and comparable between methods."""
    records = []
    for metric, value in scores.items():
        # L-VAE's likelihood is a density on all reals, so only its real NLL is comparable.
        if method == "l-vae" and metric.endswith("_nll") and metric != "real_nll":
            continue
        if math.isnan(value):  # the NRMSE of constant columns
            continue
        records.append({"task": task, "metric": metric, "value": value})
    return records
