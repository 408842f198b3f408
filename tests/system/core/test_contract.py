"""Every public array function composes with `jit`, `vmap` and `grad`, or is listed as host-only."""

import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hlvae_jax import core
from hlvae_jax.core import icdkgp, kernels, likelihoods, linalg, sparse_gp
from tests.paths import ROOT

pytestmark = pytest.mark.usefixtures("float64")

KEY = jax.random.key(0)
PRIOR = core.Prior(kernels.SquaredExponential(0), kernels.Constant() + kernels.Exponential(0))


@pytest.fixture(scope="module")
def study(float64):
    rng = np.random.default_rng(0)
    subject = np.repeat([0, 1, 2], [3, 1, 2])
    values = np.where(np.eye(6, 2), np.nan, rng.normal(size=(6, 2)))
    data = core.dataset(rng.uniform(0, 3, (6, 1)), values, subject)
    model = core.RECIPE.model(core.Likelihood([likelihoods.Gaussian([0, 1])]), PRIOR)
    return model, core.init(KEY, model, data, optax.sgd(0.01)), data


def build_calls(model, state, data):
    """Return, for each public function, a call whose result depends on a scalar x."""
    batch = core.as_batch(data)
    params = PRIOR.init(1)
    first_params = jax.tree.map(lambda leaf: leaf[0], params)
    ones = np.ones((3, 3, 1))
    inducing_points = np.array([[[0.4], [2.1]]])
    q = sparse_gp.standard_posterior(1, 2)
    first_q = jax.tree.map(lambda leaf: leaf[0], q)
    matrix = np.array([[2.0, 0.5], [0.5, 1.0]])
    rows = data.covariates, data.subject
    single_column_batch = core.as_batch(
        core.dataset(data.covariates, data.values[:, 1:], data.subject)
    )
    # The update of q(w) stops gradients, so x is an input that the update does not read.
    weights, buffers = icdkgp.init(np.random.default_rng(0), icdkgp.PAPER, data)

    copula = core.Joint(model.likelihood, PRIOR)
    minibatches = core.Minibatches(copula, data)

    def build_density_arguments(x):
        scaled_params = jax.tree.map(lambda leaf: x * leaf, minibatches.initial_params)
        return copula, scaled_params, minibatches.constants

    def scale_batch(x):
        return batch._replace(covariates=x * batch.covariates)

    def infer_scaled(x):
        return core.infer_latents(model, state, scale_batch(x))

    def scale_blocks(x):
        return x * batch.covariates, batch.subject

    def build_site_arguments(x):
        evidence = core.Evidence(x * np.ones(6), np.ones(6), np.zeros(6), np.ones((6, 1)))
        return PRIOR, first_params, *rows, evidence

    def average_params(x):
        optimizer = core.optimizers.with_average(optax.sgd(1.0), 0.2)
        return core.optimizers.averaged(core.TrainState([x], {}, optimizer.init([x]))).params

    draw_options = {"n_draws": 4}
    observed_mask = batch.observed.all(-1)
    unit_column = np.ones((6, 1))

    def run_jitted_step(x):
        _, info = core.jitted_step(KEY, state, batch, model=model, kl_weight=x)
        return info

    return {
        core.log_prior: lambda x: core.log_prior(*build_density_arguments(x)),
        core.log_likelihood: lambda x: core.log_likelihood(
            *build_density_arguments(x), minibatches[0], sweep_count=0
        ),
        core.infer_latents: infer_scaled,
        core.expectations: lambda x: core.expectations(
            model, state, infer_scaled(x), **draw_options
        ),
        core.predict: lambda x: core.predict(model, state, infer_scaled(x), **draw_options),
        core.log_predictive: lambda x: core.log_predictive(
            model, state, infer_scaled(x), batch.values, **draw_options
        ),
        core.quantiles: lambda x: core.quantiles(model, state, infer_scaled(x), [0.3], n_draws=8),
        core.sample: lambda x: core.sample(KEY, model, state, scale_batch(x)),
        core.samples: lambda x: next(core.samples(model, state, scale_batch(x), KEY)),
        core.loss: lambda x: core.loss(*state[:2], KEY, scale_batch(x), model=model)[0],
        core.step: lambda x: core.step(KEY, state, batch, model=model, kl_weight=x)[0].params,
        core.jitted_step: run_jitted_step,
        core.exact_kl: lambda x: core.exact_kl(
            PRIOR, params, x * rows[0], rows[1], unit_column, unit_column
        ),
        core.kl_bound: lambda x: core.kl_bound(
            PRIOR, params, inducing_points, q, *scale_blocks(x), ones, ones
        )[0],
        core.mixture_kl: lambda x: core.mixture_kl(matrix, matrix[0], x * matrix, matrix),
        core.exact_predictive: lambda x: core.exact_predictive(
            PRIOR, params, *rows, rows[1] != 1, x * unit_column, unit_column
        ),
        core.sparse_predictive: lambda x: core.sparse_predictive(
            PRIOR, params, inducing_points, q, *scale_blocks(x), observed_mask, ones, ones
        ),
        core.structured_posterior: lambda x: core.structured_posterior(*build_site_arguments(x)),
        core.structured_draws: lambda x: core.structured_draws(KEY, *build_site_arguments(x)),
        core.optimizers.averaged: average_params,
        icdkgp.loss: lambda x: icdkgp.loss(
            weights, buffers, None, single_column_batch._replace(n_rows=x), form=icdkgp.PAPER
        )[0],
        sparse_gp.moments: lambda x: sparse_gp.moments(first_q._replace(precision=x * matrix)),
        sparse_gp.natural_gradient_step: lambda x: sparse_gp.natural_gradient_step(
            q, q._replace(shift=q.shift + 1), x
        ),
        sparse_gp.project: lambda x: sparse_gp.project(
            PRIOR.population, first_params["population"], x * inducing_points[0], rows[0]
        ),
        linalg.matmul: lambda x: linalg.matmul(x * matrix, matrix),
        linalg.add_diagonal: lambda x: linalg.add_diagonal(matrix, x),
        linalg.restrict: lambda x: linalg.restrict(x * matrix, np.array([True, False])),
    } | {
        function: lambda x, function=function: function(x * matrix)
        for function in (
            linalg.inverse_cholesky,
            linalg.cholesky,
            linalg.log_determinant,
            linalg.diagonal,
            linalg.add_jitter,
        )
    }


def sum_leaves(tree):
    return sum(leaf.sum() for leaf in jax.tree.leaves(tree))


def test_gradients_under_jit_and_vmap_match_finite_differences(study):
    """Use x = 0.9: at x = 1 the covariates lie on the knots, where there is no derivative."""
    for function, call_fn in build_calls(*study).items():
        value_and_grad_fn = jax.jit(
            jax.vmap(jax.value_and_grad(lambda x, call_fn=call_fn: sum_leaves(call_fn(x))))
        )
        (low, high), gradients = value_and_grad_fn(np.array([0.9 - 1e-5, 0.9 + 1e-5]))
        assert abs(gradients[0]) > 1e-6, function
        np.testing.assert_allclose(
            gradients.mean(), (high - low) / 2e-5, 1e-3, err_msg=str(function)
        )


def test_every_other_public_function_is_named_in_the_docs(study):
    page = (ROOT / "docs/arrays.md").read_text("utf-8")
    host_section = page.partition("## What runs on the host")[2].partition("\n## ")[0]
    host_names = set(re.findall(r"\w+", host_section))
    public_members = {name: getattr(core, name) for name in core.__all__}
    public_members |= {name: getattr(icdkgp, name) for name in ("init", "loss", "fit")}
    for module in (linalg, sparse_gp, core.optimizers):
        for name, member in vars(module).items():
            if getattr(member, "__module__", "") == module.__name__ and not name.startswith("_"):
                public_members[name] = member
    tested_functions = build_calls(*study)
    undocumented_names = [
        name
        for name, member in public_members.items()
        if inspect.isroutine(inspect.unwrap(member))
        and member not in tested_functions
        and name not in host_names
    ]
    assert undocumented_names == []


def test_a_batch_under_lax_map_gives_the_results_of_its_dataset(study):
    model, state, data = study
    batch = core.as_batch(data)
    expected = core.infer_latents(model, state, data).take(data.argsort_rows())
    row_mask = batch.subject != core.PADDING
    stacked_batches = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), batch)

    def compute_summaries(latents):
        return core.predict(model, state, latents), core.quantiles(model, state, latents, [0.2])[0]

    mapped = jax.lax.map(
        lambda single_batch: compute_summaries(core.infer_latents(model, state, single_batch)),
        stacked_batches,
    )
    np.testing.assert_allclose(
        [summary[1][row_mask] for summary in mapped], compute_summaries(expected), atol=1e-8
    )
    assert np.isnan(batch.values[~row_mask]).all()  # so that padding is never scored
    with pytest.raises(TypeError, match="as_batch"):
        jax.jit(lambda: core.infer_latents(model, state, data))()
    with pytest.raises(AssertionError, match="one value for each cell"):
        core.log_predictive(model, state, expected, data.values[:2])


def test_posterior_methods_match_the_functions(study):
    model, state, data = study
    posterior = model.condition(state, data)
    latents = core.infer_latents(model, state, data)
    np.testing.assert_array_equal(posterior.mean(), core.predict(model, state, latents))
    np.testing.assert_array_equal(posterior.sample(KEY), core.sample(KEY, model, state, data))
    row_indices = np.array([4, 0])
    marginals = posterior.take(row_indices)
    np.testing.assert_allclose(marginals.mean(), posterior.mean()[row_indices], atol=1e-12)
    with pytest.raises(ValueError, match="no joint draws"):
        marginals.sample(KEY)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_library_call_on_concrete_arguments_works_inside_jit_too(self):
        model = core.RECIPE.model(core.Likelihood([likelihoods.Poisson([0])]), core.Prior())
        data = core.dataset([[0], [1]], [[3], [np.nan]])
        state = core.init(KEY, model, data)
        batch = core.as_batch(data)
        draws = self.variant(lambda scale: scale * core.sample(KEY, model, state, batch))(2.0)
        chex.assert_shape(draws, (1, 2, 1))
        assert draws[0, 0, 0] == 6
        assert draws[0, 1, 0] == 2 * jnp.round(draws[0, 1, 0] / 2)
