"""The interface that every head implements, against SciPy's distributions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from hlvae_jax import core
from hlvae_jax.core import likelihoods as heads
from hlvae_jax.core.backend.random import StratifiedNoiseSource
from hlvae_jax.core.likelihoods.base import import_tfp_distributions
from tests import oracles, studies

pytestmark = pytest.mark.usefixtures("float64")

COLUMNS = (0, 1, 2)
LEVELS = (2, 5, 3)
TRIAL_COUNTS = (5, 30, 12)
# Each function maps one cell's outputs, its column's free parameters and the column's index to a
# SciPy distribution.
REFERENCE_FNS = {
    heads.Gaussian(COLUMNS): lambda outputs, params, index: oracles.build_gaussian(
        params, outputs[0], params["spread"]
    ),
    heads.Gaussian(COLUMNS, "network"): lambda outputs, params, index: oracles.build_gaussian(
        params, *outputs
    ),
    heads.Gaussian(COLUMNS, unit_interval=True): lambda outputs, params, index: (
        oracles.build_gaussian(params, special.expit(outputs[0]), params["spread"])
    ),
    heads.StudentT(COLUMNS, "network"): lambda outputs, params, index: oracles.build_student_t(
        params, *outputs
    ),
    heads.LogNormal(COLUMNS): lambda outputs, params, index: oracles.build_log_normal(
        params, outputs[0], params["spread"]
    ),
    heads.LogNormal(COLUMNS, "network"): lambda outputs, params, index: oracles.build_log_normal(
        params, *outputs
    ),
    heads.Gamma(COLUMNS): lambda outputs, params, index: oracles.build_gamma(params, outputs),
    heads.Beta(COLUMNS): lambda outputs, params, index: oracles.build_beta(params, outputs[0]),
    heads.NegativeBinomial(COLUMNS): lambda outputs, params, index: oracles.build_negative_binomial(
        params, outputs
    ),
    heads.BetaBinomial(COLUMNS, TRIAL_COUNTS): lambda outputs, params, index: stats.betabinom(
        TRIAL_COUNTS[index], *np.exp(outputs[1]) * special.expit([outputs[0], -outputs[0]])
    ),
    heads.Poisson(COLUMNS): lambda outputs, params, index: stats.poisson(
        oracles.apply_softplus(outputs[0])
    ),
    heads.Categorical(COLUMNS, LEVELS): lambda outputs, params, index: oracles.build_categorical(
        outputs[: LEVELS[index] - 1]
    ),
    heads.Categorical(COLUMNS, 20): lambda outputs, params, index: oracles.build_categorical(
        outputs
    ),
    heads.Ordinal(COLUMNS, LEVELS): lambda outputs, params, index: oracles.build_ordinal(
        outputs[0], params["steps"][: LEVELS[index] - 1]
    ),
    heads.Ordinal(COLUMNS, 2): lambda outputs, params, index: oracles.build_ordinal(
        outputs[0], params["steps"]
    ),
}


def init_perturbed(head):
    candidates = np.tile([[0.0], [0.3], [0.4], [0.6], [1], [1], [2], [5]], len(COLUMNS))
    initial = head.init(np.ma.masked_array(candidates, ~head.supports(candidates)))
    outputs, params = studies.perturb_params(np.random.default_rng(0), initial)
    _, initial_params = initial
    if "unit" in params:
        params["unit"] = initial_params["unit"]
    return outputs, params


def select_column_params(params, index):
    return jax.tree.map(lambda leaf: leaf[..., index], params)


@pytest.fixture(params=REFERENCE_FNS, ids=repr)
def case(request):
    """Return a head, its perturbed initial parameters and outputs, and one reference per column."""
    head = request.param
    outputs, params = init_perturbed(head)
    references = [
        REFERENCE_FNS[head](outputs[:, index], select_column_params(params, index), index)
        for index in COLUMNS
    ]
    return head, params, outputs, references


def repeat_outputs(outputs, row_count):
    return jnp.repeat(outputs[:, None], row_count, axis=1)


def compute_log_prob(head, params, outputs, values):
    return np.asarray(jax.jit(head.log_prob)(params, repeat_outputs(outputs, len(values)), values))


def test_density_matches_scipy(case):
    head, params, outputs, references = case
    values = np.column_stack(
        [reference.ppf(np.linspace(0.001, 0.999, 50)) for reference in references]
    )
    expected = [
        (reference.logpmf if hasattr(reference, "pmf") else reference.logpdf)(column)
        for reference, column in zip(references, values.T, strict=True)
    ]
    actual = compute_log_prob(head, params, outputs, values).T
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_likelihood_matches_head_density_and_finite_differences(case):
    head, params, outputs, references = case
    values = np.column_stack([reference.ppf(np.linspace(0.01, 0.8, 9)) for reference in references])

    @jax.jit
    @jax.value_and_grad
    def compute_value_and_gradient(outputs):
        arguments = [{"free": params}], [repeat_outputs(outputs, len(values))]
        return core.Likelihood([head]).log_prob(*arguments, values, np.isfinite(values)).sum()

    step = 1e-6 * np.random.default_rng(0).normal(size=outputs.shape)
    value, gradient = compute_value_and_gradient(outputs)
    high, _ = compute_value_and_gradient(outputs + step)
    low, _ = compute_value_and_gradient(outputs - step)
    expected = compute_log_prob(head, params, outputs, values).sum()
    np.testing.assert_allclose(value, expected, rtol=1e-10)
    np.testing.assert_allclose((gradient * step).sum(), (high - low) / 2, rtol=1e-5)


def test_density_sums_or_integrates_to_one(case):
    head, params, outputs, references = case
    if hasattr(references[0], "pmf"):
        values = np.tile(np.arange(400.0)[:, None], len(COLUMNS))
        probabilities = np.exp(compute_log_prob(head, params, outputs, values))
        total = (probabilities * head.supports(values)).sum(0)
    else:
        grid = special.expit(np.linspace(-18, 18, 4001))
        values = np.column_stack([reference.ppf(grid) for reference in references])
        densities = np.exp(compute_log_prob(head, params, outputs, values))
        total = np.trapezoid(densities, values, axis=0)
    np.testing.assert_allclose(total, 1, atol=1e-4)


def test_point_is_the_mean_mode_or_median(case):
    head, params, outputs, references = case
    if isinstance(head, heads.Categorical):
        expected = [reference.pk.argmax() for reference in references]
    elif isinstance(head, heads.Ordinal):
        expected = [reference.median() for reference in references]
    else:
        expected = [reference.mean() for reference in references]
    point = head.point(head.expectation(params, repeat_outputs(outputs, 1)))
    np.testing.assert_allclose(point[0], expected, rtol=1e-7)


def test_samples_follow_the_distribution(case):
    head, params, outputs, references = case
    draws = np.asarray(
        jax.jit(head.sample)(jax.random.key(0), params, repeat_outputs(outputs, 20_000))
    )
    assert head.supports(draws).all()
    for reference, column in zip(references, draws.T, strict=True):
        quantiles = reference.ppf([0.05, 0.3, 0.5, 0.7, 0.95])
        actual = (column[:, None] <= quantiles).mean(0)
        np.testing.assert_allclose(actual, reference.cdf(quantiles), atol=0.015)


def test_stratified_draws_match_reference_quantiles(case):
    head, params, outputs, references = case

    def draw_partition(partition_index):
        return head.sample_from_noise(
            StratifiedNoiseSource(partition_index, 4), params, repeat_outputs(outputs, 256)
        )

    draws = np.concatenate(jax.jit(jax.vmap(draw_partition))(jnp.arange(4)))
    for reference, column in zip(references, draws.T, strict=True):
        quantiles = reference.ppf([0.05, 0.95])
        actual = (column[:, None] <= quantiles).mean(0)
        np.testing.assert_allclose(actual, reference.cdf(quantiles), atol=0.016)


@pytest.mark.parametrize("extreme_output", [-40.0, 40.0])
def test_float32_value_and_gradient_are_finite_at_extreme_outputs(case, extreme_output):
    head, params, outputs, references = case
    quantiles = [reference.ppf([0.001, 0.999]) for reference in references]
    values = np.column_stack(quantiles).astype(np.float32)
    point = jax.tree.map(jnp.float32, (params, repeat_outputs(outputs * 0 + extreme_output, 2)))
    value_and_grad_fn = jax.value_and_grad(
        lambda arguments: head.log_prob(*arguments, values).sum()
    )
    result = jax.jit(value_and_grad_fn)(point)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize(
    "head",
    [
        heads.Hurdle(heads.Gamma(COLUMNS)),
        heads.Hurdle(heads.LogNormal(COLUMNS)),
        heads.Hurdle(heads.NegativeBinomial(COLUMNS), shift=1),
        heads.Hurdle(heads.Beta(COLUMNS), (0, 1)),
    ],
    ids=repr,
)
def test_a_hurdle_is_the_mixture_of_its_atoms_and_its_base(head):
    outputs, params = init_perturbed(head)
    base_outputs, gate_outputs = np.split(outputs, [head.base.n_outputs])
    draws = np.asarray(
        jax.jit(head.sample)(jax.random.key(0), params, repeat_outputs(outputs, 20_000))
    )
    densities = np.exp(compute_log_prob(head, params, outputs, draws))
    means = head.expectation(params, repeat_outputs(outputs, 1))[0]
    assert head.supports(draws).all()
    for index, column in enumerate(draws.T):
        base = REFERENCE_FNS[head.base](
            base_outputs[:, index], select_column_params(params, index), index
        )
        base_probability, *atom_probabilities = oracles.build_categorical(gate_outputs[:, index]).pk
        density_fn = base.pmf if head.shift else base.pdf
        expected = base_probability * density_fn(column - head.shift)
        for atom, probability in zip(head.atoms, atom_probabilities, strict=True):
            expected[column == atom] = probability
            assert (column == atom).mean() == pytest.approx(probability, abs=0.015)
        np.testing.assert_allclose(densities[:, index], expected, rtol=1e-8)
        atom_term = np.dot(head.atoms, atom_probabilities)
        mean = base_probability * (base.mean() + head.shift) + atom_term
        assert means[index] == pytest.approx(mean)
        assert column.mean() == pytest.approx(mean, rel=0.05)


@pytest.mark.parametrize("dispersion", [-3.0, 0.0])
def test_negative_binomial_is_accurate_up_to_5e9_in_float32(dispersion):
    counts = np.float32([[0], [1], [70], [1e5], [3e7], [5e9]])
    head = heads.NegativeBinomial([0])
    params = jax.tree.map(np.float32, head.init(np.ma.masked_array(counts, False, float))[1])
    outputs = np.float32([np.linspace(-1, 1.5, 6)[:, None], np.full((6, 1), dispersion)])
    reference = oracles.build_negative_binomial(
        jax.tree.map(np.float64, params), outputs.astype(float)
    )
    actual = head.log_prob(params, outputs, counts)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, reference.logpmf(counts.astype(float)), rtol=1e-4)


def test_ordinal_probabilities_are_accurate_in_both_tails():
    head = heads.Ordinal([0], 4)
    params = {"steps": np.float32([[25], [1], [25]])}
    outputs = np.float32([[[26]]])
    expected = np.exp(head.log_probabilities(params, outputs))
    assert expected.min() < 1e-9
    np.testing.assert_allclose(head.expectation(params, outputs), expected, rtol=1e-4)


def test_encodings_are_one_hot_and_thermometer():
    values = jnp.array([[0.0], [2.0]])
    assert heads.Categorical([0], 3).encode({}, values)[..., 0].T.tolist() == [[1, 0, 0], [0, 0, 1]]
    assert heads.Ordinal([0], 3).encode({}, values)[..., 0].T.tolist() == [[1, 0, 0], [1, 1, 1]]


def test_ordinal_and_poisson_match_tfp_at_moderate_values():
    outputs = jnp.linspace(-2, 6, 4)[None, :, None]
    values = jnp.arange(4.0)[:, None]
    steps = jnp.array([[0.5], [1.0], [2.0]])
    location = jax.nn.softplus(outputs[0])
    tfp_ordinal = import_tfp_distributions().OrderedLogistic(
        jax.nn.softplus(steps[:, 0]).cumsum(), location
    )
    actual = heads.Ordinal([0], 4).log_prob({"steps": steps}, outputs, values)
    np.testing.assert_allclose(actual, tfp_ordinal.log_prob(values.astype(int)), rtol=1e-9)
    actual = heads.Poisson([0]).log_prob({}, outputs, values)
    np.testing.assert_allclose(
        actual, import_tfp_distributions().Poisson(location).log_prob(values), rtol=1e-9
    )


def test_poisson_is_accurate_at_large_counts_in_float32():
    rate = np.float32([[50, 1e4, 1e7, 5e9]])
    counts = np.round(rate + 2 * np.sqrt(rate))
    head = heads.Poisson(range(4))
    expected = stats.poisson(rate.astype(float)).logpmf(counts.astype(float))
    np.testing.assert_allclose(head.log_prob({}, rate[None], counts), expected, rtol=1e-4)
    draws = head.sample(jax.random.key(0), {}, repeat_outputs(rate, 4000))
    z_scores = (np.asarray(draws, float) - rate) / np.sqrt(rate)
    np.testing.assert_allclose([z_scores.mean(0) + 1, z_scores.std(0)], 1, atol=0.06)


def test_likelihood_preserves_column_order_and_accepts_user_head():
    @dataclass(frozen=True)
    class Laplace(heads.Head):
        def log_prob(self, params, outputs, values):
            return -abs(values - outputs[0]) - np.log(2)

        def expectation(self, params, outputs):
            return outputs[0]

        def sample(self, key, params, outputs):
            return outputs[0] + jax.random.laplace(key, outputs[0].shape)

    likelihood = core.Likelihood([Laplace([2, 0]), heads.Categorical([1], 3)])
    key = jax.random.key(0)
    values = np.array([[0.5, 2, -1], [np.nan, 0, 3]])
    observed_mask = ~np.isnan(values)
    decoder_outputs = np.random.default_rng(0).normal(size=(2, 3, 4))
    params = likelihood.init(key, values, depth=4)
    outputs = likelihood.compute_outputs(params, jnp.asarray(decoder_outputs))

    location = np.einsum("rcu,cu->rc", decoder_outputs[:, [2, 0]], params[0]["weight"][..., 0])
    log_probs = likelihood.log_prob(params, outputs, values, observed_mask)
    expected = np.nan_to_num(stats.laplace(location).logpdf(values[:, [2, 0]]))
    np.testing.assert_allclose(log_probs[:, [2, 0]], expected)
    point = likelihood.point(likelihood.compute_expectations(params, outputs))
    np.testing.assert_allclose(point[:, [2, 0]], location)
    assert np.isin(likelihood.sample(key, params, outputs)[:, 1], range(3)).all()
    assert likelihood.input_columns == (2, 0, 1, 1, 1)
    assert likelihood.encode(params, values, observed_mask).tolist() == [
        [-1, 0.5, 0, 0, 1],
        [3, 0, 1, 0, 0],
    ]


@pytest.mark.parametrize(("column", "value"), [(0, np.inf), (1, 0.0), (2, 1.0), (3, 1.5), (7, 2.0)])
def test_error_names_value_outside_support(column, value):
    data, _ = studies.simulate_mixed_data(np.random.default_rng(0), [3, 3])
    data.values[4, column] = value
    with pytest.raises(ValueError, match=f"Column {column} holds {value} in row 4"):
        studies.LIKELIHOOD.check_values(data.values)


@pytest.mark.parametrize(
    ("columns", "message"), [([0, 1], "1 belongs to 2"), ([3], "0 belongs to 0")]
)
def test_heads_must_cover_each_column_once(columns, message):
    with pytest.raises(ValueError, match=message):
        core.Likelihood([heads.Gaussian(columns), heads.Poisson([1, 2])])
