"""Reference implementations of the optimized code, in dense, unpadded float64 NumPy.

A kernel here is a list of terms (amplitude, [(kind, column, lengthscale), ...]).
"""

import numpy as np
from scipy import special, stats

SIMILARITY_FNS = {
    "SquaredExponential": lambda a, b, scale: np.exp(-((a - b) ** 2) / (2 * scale**2)),
    "Exponential": lambda a, b, scale: compute_matern(abs(a - b) / scale, 0.5),
    "Matern32": lambda a, b, scale: compute_matern(abs(a - b) / scale, 1.5),
    "Matern52": lambda a, b, scale: compute_matern(abs(a - b) / scale, 2.5),
    "Linear": lambda a, b, scale: a * b,
    "Categorical": lambda a, b, scale: float(a == b),
    "Binary": lambda a, b, scale: float(a == 1 and b == 1),
}


def compute_matern(distance, order):
    """Return the Matérn correlation of any `order`, from the modified Bessel function."""
    r = np.sqrt(2 * order) * distance
    return 2 ** (1 - order) / special.gamma(order) * r**order * special.kv(order, r) if r else 1.0


def compute_kernel_matrix(terms, left, right):
    matrix = np.zeros((len(left), len(right)))
    for i, j in np.ndindex(matrix.shape):
        for value, factors in terms:
            for kind, column, scale in factors:
                a, b = left[i, column], right[j, column]
                value *= 0 if np.isnan(a) or np.isnan(b) else SIMILARITY_FNS[kind](a, b, scale)
            matrix[i, j] += value
    return matrix


def compute_subject_covariance(latent, covariates, subject):
    is_same_subject = subject[:, None] == subject
    return compute_kernel_matrix(latent["subject"], covariates, covariates) * is_same_subject


def compute_signal_covariance(latent, covariates, subject):
    population_covariance = compute_kernel_matrix(latent["population"], covariates, covariates)
    return population_covariance + compute_subject_covariance(latent, covariates, subject)


def compute_gaussian_kl(mean, covariance, prior_covariance):
    precision = np.linalg.inv(prior_covariance)
    log_ratio = np.linalg.slogdet(prior_covariance)[1] - np.linalg.slogdet(covariance)[1]
    return (np.trace(precision @ covariance) + mean @ precision @ mean - len(mean) + log_ratio) / 2


def compute_exact_kl(latent, covariates, subject, mean, variance):
    signal = compute_signal_covariance(latent, covariates, subject)
    covariance = signal + latent["noise"] * np.eye(len(mean))
    return compute_gaussian_kl(mean, np.diag(variance), covariance)


def unwhiten_posterior(latent, points, precision, shift):
    """Return K_ss, and the mean and covariance of q(u)."""
    kss = compute_kernel_matrix(latent["population"], points, points)
    kss += 1e-10 * (kss.diagonal().mean() + 1e-6) * np.eye(len(kss))
    root, covariance = np.linalg.cholesky(kss), np.linalg.inv(precision)
    return kss, root @ covariance @ shift, root @ covariance @ root.T


def compute_kl_bound(latent, points, precision, shift, covariates, subject, mean, variance):
    """Return the KL bound of Eq. 6 of the HL-VAE paper, summed over all subjects."""
    kss, m, h = unwhiten_posterior(latent, points, precision, shift)
    total = compute_gaussian_kl(m, h, kss) - len(mean) / 2
    for label in np.unique(subject):
        rows = subject == label
        x = covariates[rows]
        b = compute_kernel_matrix(latent["subject"], x, x) + latent["noise"] * np.eye(len(x))
        kxs = compute_kernel_matrix(latent["population"], x, points)
        a, inverse = np.linalg.solve(kss, kxs.T).T, np.linalg.inv(b)
        residual = a @ m - mean[rows]
        total += (
            residual @ inverse @ residual
            + inverse.diagonal() @ variance[rows]
            + np.linalg.slogdet(b)[1]
            + np.trace(inverse @ (compute_kernel_matrix(latent["population"], x, x) - a @ kxs.T))
            + np.trace(h @ a.T @ inverse @ a)
            - np.log(variance[rows]).sum()
        ) / 2
    return total


def compute_exact_predictive(latent, covariates, subject, observed_mask, mean, variance):
    """Return the predictive mean and variance of section 4.1 of the HL-VAE paper."""
    signal = compute_signal_covariance(latent, covariates, subject)
    cross = signal[:, observed_mask]
    noisy_covariance = cross[observed_mask] + latent["noise"] * np.eye(observed_mask.sum())
    gain = cross @ np.linalg.inv(noisy_covariance)
    covariance = signal - gain @ cross.T + gain @ np.diag(variance[observed_mask]) @ gain.T
    return gain @ mean[observed_mask], covariance.diagonal() + latent["noise"]


def compute_sparse_predictive(
    latent, points, precision, shift, covariates, subject, observed_mask, mean, variance
):
    kss, m, h = unwhiten_posterior(latent, points, precision, shift)
    a = np.linalg.solve(kss, compute_kernel_matrix(latent["population"], points, covariates)).T
    kxx = compute_kernel_matrix(latent["population"], covariates, covariates)
    covariance = kxx + a @ (h - kss) @ a.T
    subject_latent = {**latent, "population": []}
    subject_mean, subject_variance = compute_exact_predictive(
        subject_latent, covariates, subject, observed_mask, mean - a @ m, variance
    )
    cross = compute_subject_covariance(latent, covariates, subject)[:, observed_mask]
    contrast = np.eye(len(mean))
    noisy_covariance = cross[observed_mask] + latent["noise"] * np.eye(observed_mask.sum())
    contrast[:, observed_mask] -= cross @ np.linalg.inv(noisy_covariance)
    population_variance = (contrast @ covariance @ contrast.T).diagonal()
    return a @ m + subject_mean, subject_variance + population_variance


def compute_structured_posterior(
    covariance, site_mean, precision, population_mean, population_covariance
):
    """Return the mean, covariance and KL of q(z | f) ∝ N(z; f, K) × sites, over f ~ N(m, C)."""
    prior_precision = np.linalg.inv(covariance)
    conditional_covariance = np.linalg.inv(prior_precision + np.diag(precision))
    mean_jacobian = conditional_covariance @ prior_precision  # ∂E[z | f] / ∂f
    mean = mean_jacobian @ population_mean + conditional_covariance @ (precision * site_mean)
    residual_jacobian = mean_jacobian - np.eye(len(mean))
    kl = compute_gaussian_kl(mean - population_mean, conditional_covariance, covariance)
    kl_hessian = residual_jacobian.T @ prior_precision @ residual_jacobian
    kl += np.trace(kl_hessian @ population_covariance) / 2
    mean_covariance = mean_jacobian @ population_covariance @ mean_jacobian.T
    return mean, conditional_covariance + mean_covariance, kl


def apply_softplus(x):
    return np.logaddexp(0, x)


def compute_location_and_scale(params, mean, raw_variance, min_variance=3e-4):
    location = params["centre"] + params["unit"] * mean
    scale = params["unit"] * np.sqrt(apply_softplus(raw_variance) + min_variance)
    return location, scale


def build_gaussian(params, mean, raw_variance):
    return stats.norm(*compute_location_and_scale(params, mean, raw_variance))


def build_student_t(params, mean, raw_variance):
    location, scale = compute_location_and_scale(params, mean, raw_variance)
    return stats.t(2 + np.exp(params["log_freedom"]), location, scale)


def build_log_normal(params, mean, raw_variance):
    location, scale = compute_location_and_scale(params, mean, raw_variance)
    return stats.lognorm(scale, scale=np.exp(location))


def compute_mean_and_shape(params, outputs):
    linear_predictor = params["centre"] + params["unit"] * outputs[0]
    mean = np.exp(params["log_knee"]) * apply_softplus(linear_predictor - params["log_knee"])
    shape = np.exp(-outputs[1]) / params["unit"] ** 2
    return mean, shape


def build_gamma(params, outputs):
    mean, shape = compute_mean_and_shape(params, outputs)
    return stats.gamma(shape, scale=mean / shape)


def build_negative_binomial(params, outputs):
    mean, shape = compute_mean_and_shape(params, outputs)
    return stats.nbinom(shape, shape / (shape + mean))


def build_beta(params, output):
    mean = stats.norm.cdf(output)
    concentration = np.exp(params["log_concentration"])
    return stats.beta(mean * concentration, (1 - mean) * concentration)


def build_discrete(probabilities):
    return stats.rv_discrete(values=(np.arange(len(probabilities)), probabilities))


def build_categorical(outputs):
    return build_discrete(special.softmax(np.r_[0, outputs]))


def build_ordinal(output, steps):
    thresholds = np.cumsum(apply_softplus(steps))
    cumulative_probabilities = special.expit(thresholds - apply_softplus(output))
    return build_discrete(np.diff(np.r_[0, cumulative_probabilities, 1]))


def convolve_and_pool(image, kernel):
    """Apply a 3 × 3 convolution and 2 × 2 max pooling to a (height, width, channels) `image`."""
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    output = np.zeros((*image.shape[:2], kernel.shape[-1]))
    for i, j in np.ndindex(image.shape[:2]):
        output[i, j] = np.tensordot(padded[i : i + 3, j : j + 3], kernel, 3)
    return output.reshape(len(output) // 2, 2, -1, 2, output.shape[-1]).max((1, 3))


def convolve_transposed(image, kernel):
    output = np.zeros((2 * image.shape[0] + 2, 2 * image.shape[1] + 2, kernel.shape[-1]))
    for i, j in np.ndindex(image.shape[:2]):
        output[2 * i : 2 * i + 4, 2 * j : 2 * j + 4] += image[i, j] @ kernel
    return output[1:-1, 1:-1]


def compute_mixture_kl(centers, noise, mean, variance):
    """Return KL(q(z) q(s) ‖ p(z | s) p(s)) for one row, at the optimal q(s)."""
    kl_terms = np.log(noise / variance) + (variance + (mean - centers) ** 2) / noise - 1
    component_kls = kl_terms.sum(1) / 2
    weights = np.exp(component_kls.min() - component_kls)
    probabilities = weights / weights.sum()
    return probabilities @ (component_kls + np.log(len(centers) * probabilities + 1e-300))


def compute_deep_kernel(params, left, right):
    """Return ICDKGP's Gram matrix of latent points. Each term reads ten dimensions."""
    gram = np.zeros((len(left), len(right)))
    for i, j in np.ndindex(gram.shape):
        for term_index, term in enumerate(params):
            difference = (left[i] - right[j])[10 * term_index : 10 * term_index + 10]
            difference = difference / np.exp(term["factors"][0]["log_lengthscale"])
            gram[i, j] += np.exp(term["log_amplitude"] - difference @ difference / 2)
    return gram


def compute_latent_points(params, x, subject):
    for layer in params["encoder"][:-1]:
        x = x @ layer["kernel"] + layer["bias"]
        x = np.where(x > 0, x, np.expm1(x))
    output_layer = params["encoder"][-1]
    encoded = x @ output_layer["kernel"] + output_layer["bias"]
    return np.hstack([encoded, params["subjects"][subject]]) if "subjects" in params else encoded


def compute_log_evidence(residual, covariance):
    quadratic = residual @ np.linalg.solve(covariance, residual)
    return -(quadratic + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def compute_titsias_bound(params, points, centers, y, noise):
    cross = compute_deep_kernel(params, points, centers)
    low_rank = cross @ np.linalg.solve(compute_deep_kernel(params, centers, centers), cross.T)
    trace = np.trace(compute_deep_kernel(params, points, points) - low_rank)
    return compute_log_evidence(y, low_rank + noise * np.eye(len(y))) - trace / (2 * noise)


def condition_gp(covariance, noise, residual, observed_mask):
    """Return the mean and covariance of a zero-mean GP, given noisy values at `observed_mask`."""
    noisy = covariance[observed_mask][:, observed_mask] + noise * np.eye(observed_mask.sum())
    gain = np.linalg.solve(noisy, covariance[observed_mask]).T
    return gain @ residual[observed_mask], covariance - gain @ covariance[observed_mask]


def apply_gated_network(member, x):
    """Return the output of one `member` of an ICDKGP ensemble."""
    weights = member["weights"]
    first_gate, second_gate = np.exp(member["log_gates"]["layers"])
    width = len(weights["second"])
    x = x * np.exp(member["log_gates"]["inputs"])
    first_layer = x @ weights["first"] + weights["first_bias"]
    activations = first_gate * first_layer / (1 + np.exp(-first_layer))
    second_layer = activations @ weights["second"] / width**0.5 + weights["second_bias"]
    features = second_gate * second_layer / (1 + np.exp(-second_layer)) / width**0.5
    return np.c_[features, x / 8, np.full(len(x), 1 / 8)] @ weights["last"]


def compute_subject_process_covariance(params, time, jump_count):
    """Return one subject's covariance: random intercept and slope, serial term and jump term."""
    terms = params["terms"]
    elapsed_time = time - params["origin"]
    variances = [np.exp(term["log_amplitude"]) for term in terms]
    covariance = variances[0] + variances[1] * np.outer(elapsed_time, elapsed_time)
    for variance, term, x in zip(variances[2:], terms[2:], (time, jump_count), strict=False):
        lengthscale = np.exp(term["factors"][0]["log_lengthscale"])
        covariance = covariance + variance * np.exp(-abs(x[:, None] - x) / lengthscale)
    return covariance


def compute_copula_posterior(
    params, time, subject, knots, knot_values, mean, log_scale, values, min_noise
):
    """Return the copula model's log likelihood of `values` and the posterior moments of z.

    The mean and the covariance are over all cells, in row-major order. Every process has a random
    intercept, a slope, an exponential term and noise. The first factors' loadings change with time.
    """
    kernel_params = params["kernels"]
    loadings = params["loadings"]
    log_amplitudes = [term["log_amplitude"] for term in kernel_params["subject"]]
    variances = np.exp([*log_amplitudes, kernel_params["log_noise"]])
    factor_count = variances.shape[1] - len(loadings)
    total_variances = variances.sum(0) + np.pad((loadings**2).sum(1), (0, factor_count))
    scaled_loadings = loadings / np.sqrt(total_variances[: len(loadings), None])
    constant_loadings, time_loadings = np.split(scaled_loadings, [factor_count], axis=1)
    padding = len(loadings), factor_count - time_loadings.shape[1]
    time_loadings = np.pad(time_loadings, ((0, 0), padding))
    mixing = np.c_[np.eye(len(loadings)), constant_loadings] + time[:, None, None] * time_loadings

    # Sum the covariances of the independent processes.
    variance_fractions = variances / total_variances
    log_lengthscales = kernel_params["subject"][2]["factors"][0]["log_lengthscale"]
    covariance = 0
    for process_index, (intercept, slope, serial, noise) in enumerate(variance_fractions.T):
        lengthscale = np.exp(log_lengthscales[process_index])
        t = time - kernel_params["origin"][process_index]
        serial_correlation = np.exp(-abs(t - t[:, None]) / lengthscale)
        kernel = intercept + slope * np.outer(t, t) + serial * serial_correlation
        kernel = kernel * (subject == subject[:, None]) + (noise + min_noise) * np.eye(len(t))
        weights = mixing[..., process_index].ravel()
        covariance += np.kron(kernel, np.ones(2 * [len(loadings)])) * np.outer(weights, weights)
    scale = np.exp(log_scale).ravel()
    covariance *= np.outer(scale, scale)

    # Map the values to z by each column's piecewise linear transform.
    z, log_slope = np.zeros((2, *values.shape))
    for column, column_values in enumerate(values.T):
        unique_knots = np.unique(knots[column]).astype(float)
        knot_count = len(unique_knots)
        segment_indices = (unique_knots.searchsorted(column_values) - 1).clip(0, knot_count - 2)
        segment_slopes = np.diff(knot_values[column, :knot_count]) / np.diff(unique_knots)
        slope = segment_slopes[segment_indices]
        offsets = column_values - unique_knots[segment_indices]
        z[:, column] = knot_values[column, segment_indices] + slope * offsets
        log_slope[:, column] = np.log(slope)

    # Condition on the observed cells.
    observed_mask = ~np.isnan(values).ravel()
    residual = (z - mean).ravel()
    inverse = np.linalg.inv(covariance[observed_mask][:, observed_mask])
    log_determinant = np.linalg.slogdet(inverse / (2 * np.pi))[1]
    quadratic = residual[observed_mask] @ inverse @ residual[observed_mask]
    log_density = (log_determinant - quadratic) / 2
    gain = covariance[:, observed_mask] @ inverse
    return (
        log_density + log_slope.ravel()[observed_mask].sum(),
        mean.ravel() + gain @ residual[observed_mask],
        covariance - gain @ covariance[observed_mask],
    )


def compute_reference_based_imputation(values, design, reference_design, strategy):
    """Return the expected (subjects, visits) values under a multivariate normal fitted by EM.

    Each visit has separate coefficients on `design`. `reference_design` is the design matrix with
    every subject assigned to the reference arm.
    """

    def compute_e_step(means, covariance):
        imputed_values = values.copy()
        conditional_covariance = np.zeros_like(covariance)
        for row, mean in zip(imputed_values, means, strict=True):
            missing = np.isnan(row)
            observed_rows = covariance[~missing]
            gain = np.linalg.solve(observed_rows[:, ~missing], observed_rows[:, missing]).T
            row[missing] = mean[missing] + gain @ (row - mean)[~missing]
            schur_complement = (covariance[missing] - gain @ observed_rows)[:, missing]
            conditional_covariance[np.ix_(missing, missing)] += schur_complement
        return imputed_values, conditional_covariance

    imputed_values = np.where(np.isnan(values), np.nanmean(values, 0), values)
    conditional_covariance = 0
    for _ in range(40):
        coefficients = np.linalg.lstsq(design, imputed_values)[0]
        fitted_means = design @ coefficients
        residuals = imputed_values - fitted_means
        covariance = (residuals.T @ residuals + conditional_covariance) / len(values)
        imputed_values, conditional_covariance = compute_e_step(fitted_means, covariance)
    reference_means = reference_design @ coefficients
    for mean, reference_mean, row in zip(fitted_means, reference_means, values, strict=True):
        last_visit = np.flatnonzero(~np.isnan(row))[-1]
        if strategy == "copy_reference" and last_visit < len(row) - 1:
            mean[:] = reference_mean
        elif strategy != "missing_at_random":
            offset = 0
            if strategy == "copy_increments":
                offset = mean[last_visit] - reference_mean[last_visit]
            mean[last_visit + 1 :] = reference_mean[last_visit + 1 :] + offset
    return compute_e_step(fitted_means, covariance)[0]
