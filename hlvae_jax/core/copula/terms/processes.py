"""The subject terms: a Gaussian process for each latent, and factors that all latents share.

Every process has the prior's subject terms and noise, with its own parameters. The leading axis of
`params["kernels"]` runs over the latents' specific processes, and then over the factors.

The first few factors enter a second time, multiplied by time. Without them, cross-covariances would
be symmetric in the two visits, and one column's level could not predict another's slope.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from hlvae_jax.core.copula.latent.covariance import Covariance
from hlvae_jax.core.copula.latent.terms import CovarianceTerm, DataSummary, Parameter
from hlvae_jax.core.copula.terms.sparsity import compute_sparse_log_prior
from hlvae_jax.core.gp.kernels import Linear, Walk
from hlvae_jax.core.gp.prior import Prior
from hlvae_jax.core.gp.smoothing import SubjectProcess

_MAX_ABS_TIME = 3.0  # in standard deviations; beyond it, the loadings are constant in time
_INITIAL_LOADING_STD = 0.1  # loadings of exactly 0 would be a saddle point


@dataclass(frozen=True)
class SubjectProcesses(CovarianceTerm):
    """The covariance of e_l + Σ_k A_lk f_k, scaled to a variance of about 1.

    Attributes
    ----------
    prior
        Its subject terms define each process.
    log_variance_mean, log_variance_std
        The prior of a term's log variance: a fifth, for each of about five terms. A latent's noise
        has the mean 0, as it is about as large as all its terms together.
    fraction_exponent
        The prior of a specific process is multiplied by its fractions of noise and of random
        intercept, to this power. Normal priors on log variances alone attenuate the correlation of
        distant visits, which biases imputations towards the completers, and they let a small study
        be fitted with almost no noise.
    non_walk_shift, log_variance_std_with_walk
        A sum of mean-reverting terms can imitate a random walk, and its long forecasts would be
        overconfident. So if there is a walk, all other log variances are shifted down by the first,
        and all have the second as their standard deviation.
    kernel_std
        The prior standard deviation of a log length scale, and of the origin of time.
    shared_variance
        The prior variance of all factors together. A latent's specific terms also sum to about 1.
    time_scaled_count, time_loading_scale
        The number of factors whose loadings vary with time, and the scale of the heavy-tailed
        prior of that variation.
    min_noise_variance, noise_variance_per_time
        The fraction of a process's variance that is always noise, which keeps its covariance well
        conditioned. With a walk it is at most the second times the typical time step: 2% of a step.
    """

    prior: Prior
    log_variance_mean: float = -1.5
    log_variance_std: float = 2.0
    fraction_exponent: float = 1.0
    non_walk_shift: float = -11.5
    log_variance_std_with_walk: float = 5.0
    kernel_std: float = 1.0
    shared_variance: float = 1.0
    time_scaled_count: int = 2
    time_loading_scale: float = 0.04
    min_noise_variance: float = 3e-4
    noise_variance_per_time: float = 2.5e-3

    @property
    def has_walk(self) -> bool:
        """Whether a subject term is a random walk."""
        return any(isinstance(factor, Walk) for factor in self.prior.subject.factors)

    def compute_min_noise_variance(self, typical_time_step: float) -> np.float32:
        """Return the value of `params["min_noise_variance"]`, which is not sampled."""
        variance = self.noise_variance_per_time * typical_time_step if self.has_walk else np.inf
        return np.float32(np.clip(variance, 1e-8, self.min_noise_variance))

    def init(self, summary: DataSummary) -> dict[str, PyTree[Parameter]]:
        latent_count, factor_count = len(summary.cell_counts), summary.factor_count
        kernels = self.prior.init(latent_count + factor_count)
        noise_shift = self.non_walk_shift if self.has_walk else 0.0
        std = self.log_variance_std_with_walk if self.has_walk else self.log_variance_std

        terms = []
        for term, values in zip(self.prior.subject.terms, kernels["subject"], strict=True):
            shift = 0.0 if any(isinstance(factor, Walk) for factor in term) else noise_shift
            mean = self.log_variance_mean + shift
            factors = jax.tree.map(lambda x: Parameter(x, x, self.kernel_std), values["factors"])
            log_amplitude = Parameter(np.asarray(values["log_amplitude"]) + shift, mean, std)
            terms.append({"log_amplitude": log_amplitude, "factors": factors})
        log_noise = np.asarray(kernels["log_noise"]) + noise_shift
        is_factor = np.arange(len(log_noise)) >= latent_count
        noise_mean = np.where(is_factor, self.log_variance_mean, 0) + noise_shift

        time_scaled_count = min(factor_count, self.time_scaled_count) if terms else 0
        loadings_shape = latent_count, factor_count + time_scaled_count
        loadings = np.random.default_rng(0).normal(0, _INITIAL_LOADING_STD, loadings_shape)
        loading_std = np.sqrt(self.shared_variance / max(factor_count, 1))
        return {
            "kernels": {
                "subject": terms,
                "log_noise": Parameter(log_noise, noise_mean, std),
                "origin": Parameter(np.zeros(len(log_noise)), 0, self.kernel_std),
            },
            "loadings": Parameter(loadings, 0, loading_std),
        }

    def compute_log_penalty(self, params: PyTree, summary: DataSummary) -> Array:
        time_loadings = params["loadings"][:, _count_factors(params) :]
        penalty = compute_sparse_log_prior(time_loadings, self.time_loading_scale).sum()
        terms = self.prior.subject.terms
        if () not in terms or self.has_walk:
            return penalty
        log_variances = _stack_log_variances(params["kernels"])[:, : len(time_loadings)]
        log_fractions = jax.nn.log_softmax(log_variances, axis=0)
        noise_and_intercept = log_fractions[0] + log_fractions[1 + terms.index(())]
        return penalty + self.fraction_exponent * noise_and_intercept.sum()

    def compute_covariance(
        self, params: PyTree, covariates: Float[Array, "slots q"], subject: Int[Array, " slots"]
    ) -> Covariance:
        """Evaluate the standardized kernel of every process on all pairs of slots.

        Entry (i, j) is noise [i = j] + [subject_i = subject_j] Σ_terms amplitude Π_factors
        k(x_i, x_j). A term is 0 where one of its covariates is missing.
        """
        kernels, loadings = standardize_params(params)
        slot_count = len(subject)
        latent_count = len(loadings)
        # All processes share one flat axis of pairs, which vectorizes even if there are few slots.
        left_rows = jnp.repeat(covariates, slot_count, 0)
        right_rows = jnp.tile(covariates, (slot_count, 1))
        same_subject_mask = (subject[:, None] == subject).ravel()
        diagonal_mask = jnp.eye(slot_count, dtype=bool).ravel()

        def evaluate_kernel(kernel: PyTree) -> Array:
            total = jnp.exp(kernel["log_noise"]) * diagonal_mask
            for term, term_params in zip(self.prior.subject.terms, kernel["subject"], strict=True):
                product = jnp.exp(term_params["log_amplitude"])
                pair_mask = same_subject_mask
                for factor, factor_params in zip(term, term_params["factors"], strict=True):
                    left, has_left = factor.read(left_rows)
                    right, has_right = factor.read(right_rows)
                    origin = kernel["origin"] if factor == Linear(0) else 0
                    product *= factor.similarity(factor_params, left - origin, right - origin)
                    pair_mask &= has_left & has_right
                total += product * pair_mask
            return total.reshape(slot_count, slot_count)

        specific, shared = jnp.split(jax.vmap(evaluate_kernel)(kernels), [latent_count])
        noise_variance = jnp.exp(kernels["log_noise"][:latent_count])
        multipliers, sources = list_factor_copies(params, covariates[:, 0])
        return Covariance(specific, noise_variance, shared, loadings, multipliers, sources)

    def count_processes(self, params: PyTree) -> int:
        return len(params["kernels"]["origin"])

    def sample(
        self,
        params: PyTree,
        covariates: Float[Array, "slots q"],
        subject: Int[Array, " slots"],
        white_noise: Float[Array, "processes slots 1"],
    ) -> Float[Array, "slots latents"]:
        kernels, loadings = standardize_params(params)

        def sample_process(kernel: PyTree, noise: Array) -> Array:
            shifted_covariates = shift_time_origin(kernel, covariates)
            process = SubjectProcess(self.prior, kernel, shifted_covariates, subject)
            return process.unwhiten_noise(noise)[:, 0]

        draws = jax.vmap(sample_process)(kernels, white_noise)
        specific, factors = jnp.split(draws, [len(loadings)])
        multipliers, sources = list_factor_copies(params, covariates[:, 0])
        extended_factors = multipliers * factors[np.array(sources, int)]
        return (specific + jnp.matmul(loadings, extended_factors, precision="highest")).T


def standardize_params(params: PyTree) -> tuple[PyTree, Float[Array, "latents extended"]]:
    """Return the kernel parameters and the loadings, scaled to a total variance of 1 per process.

    A process's total is its noise variance plus its terms' amplitudes, plus Σ_k A_lk² if it belongs
    to latent l. The minimum noise variance in `params` is added after the scaling.
    """
    kernels, loadings = params["kernels"], params["loadings"]
    shared_variance = jnp.pad((loadings**2).sum(1), (0, _count_factors(params)))
    kernel_variance = jnp.exp(_stack_log_variances(kernels)).sum(0)
    log_total = jnp.log(kernel_variance + shared_variance)

    terms = [
        term | {"log_amplitude": term["log_amplitude"] - log_total} for term in kernels["subject"]
    ]
    log_noise = jnp.log(jnp.exp(kernels["log_noise"] - log_total) + params["min_noise_variance"])
    scaled_kernels = {"subject": terms, "log_noise": log_noise, "origin": kernels["origin"]}
    return scaled_kernels, loadings * jnp.exp(-log_total[: len(loadings), None] / 2)


def shift_time_origin(
    kernel: PyTree, covariates: Float[Array, "slots q"]
) -> Float[Array, "slots q"]:
    """Return `covariates` with `kernel["origin"]` subtracted from time, which is column 0.

    The origin is the time at which the process's level and slope are uncorrelated.
    """
    time_mask = jnp.arange(covariates.shape[-1]) == 0
    return covariates - kernel["origin"] * time_mask


def list_factor_copies(
    params: PyTree, time: Float[Array, " slots"]
) -> tuple[Float[Array, "extended slots"], tuple[int, ...]]:
    """Return the multiplier and the factor of each column of the loadings."""
    factor_count = _count_factors(params)
    extended_count = params["loadings"].shape[1]
    is_time_scaled = np.arange(extended_count)[:, None] >= factor_count
    multipliers = jnp.where(is_time_scaled, time.clip(-_MAX_ABS_TIME, _MAX_ABS_TIME), 1)
    return multipliers, (*range(factor_count), *range(extended_count - factor_count))


def _stack_log_variances(kernels: PyTree) -> Float[Array, "1+terms processes"]:
    return jnp.stack(
        [kernels["log_noise"], *(term["log_amplitude"] for term in kernels["subject"])]
    )


def _count_factors(params: PyTree) -> int:
    return len(params["kernels"]["origin"]) - len(params["loadings"])
