"""A declared likelihood fixes the copula model's transform at that family's normal scores."""

import numpy as np
import pytest
from scipy import stats

import hlvae_jax as hl
from hlvae_jax import core
from hlvae_jax.core.copula.latent import transforms
from tests.frames import make_trial

FRAME = make_trial()[["id", "visit"]].loc[np.arange(480).repeat(20)].reset_index(drop=True)
FRAME["id"] += 80 * (FRAME.index % 20)
FAMILIES = {
    "student_t": (hl.Real, stats.t(4, 10, 2)),
    "gamma": (hl.Positive, stats.gamma(1.5, scale=3)),
    "lognormal": (hl.Positive, stats.lognorm(0.8)),
    "poisson": (hl.Count, stats.poisson(3)),
    "negative_binomial": (hl.Count, stats.nbinom(2, 0.3)),
    "beta": (hl.Bounded, stats.beta(2, 5)),
    "beta_binomial": (lambda **options: hl.Score(0, 12, **options), stats.betabinom(12, 2, 3)),
}


def compute_transform(values, kind):
    """Return the schema, the knots, and the knot values under arbitrary learned slopes."""
    arrays = hl.HLVAE("id", "visit", outcomes={"y": kind}).to_core(FRAME.assign(y=values))
    model = core.Joint(
        arrays.model.likelihood, arrays.model.prior, arrays.schema.box_cox_transforms
    )
    marginal_transforms = transforms.fit_transforms(model.supports, arrays.data.values)
    log_slopes = np.random.default_rng(0).normal(size=marginal_transforms.widths.shape)
    knot_values = transforms.compute_knot_values(marginal_transforms, log_slopes)
    interior = slice(1, len(np.unique(marginal_transforms.knots)) - 2)
    knots = arrays.schema["y"].from_model(marginal_transforms.knots[0, interior])
    return arrays.schema, knots, knot_values[0, interior]


@pytest.mark.parametrize("family", FAMILIES)
def test_transform_matches_declared_family(family):
    kind, distribution = FAMILIES[family]
    values = distribution.rvs(len(FRAME), random_state=0)
    schema, knots, knot_values = compute_transform(values, kind(likelihood=family))
    assert f" {family} " in repr(schema)
    fit = stats.linregress(stats.norm.ppf(distribution.cdf(knots)), knot_values)
    assert fit.rvalue > 0.9995


def test_transform_accounts_for_point_mass_at_zero():
    rng = np.random.default_rng(0)
    values = rng.gamma(2, size=len(FRAME)) * (rng.random(len(FRAME)) > 0.3)
    _, knots, knot_values = compute_transform(values, hl.Positive(likelihood="gamma"))
    expected = stats.norm.ppf(0.3 + 0.7 * stats.gamma(2).cdf(knots))
    assert stats.linregress(expected, knot_values).rvalue > 0.9995
