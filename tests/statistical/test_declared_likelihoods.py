"""A declared likelihood decides the shape of the default model's predictions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hlvae_jax as hl

PROBABILITIES = np.array([0.02, 0.5, 0.98])


@pytest.mark.parametrize("family", ["gamma", "lognormal"])
def test_predictions_have_the_quantiles_of_the_fitted_family(family):
    """The data are exponential, so the two fits' quantiles differ by a factor of 2 to 3."""
    subject, time = np.divmod(np.arange(2400), 6)
    values = np.random.default_rng(0).exponential(size=2400)
    frame = pd.DataFrame({"id": subject, "time": time, "y": values})
    model = hl.HLVAE("id", "time", outcomes={"y": hl.Positive(likelihood=family)}).fit(frame)
    draws = pd.concat(model.generate(frame, seed) for seed in range(16))["y"]
    distribution = {"gamma": stats.gamma, "lognormal": stats.lognorm}[family]
    expected = distribution(*distribution.fit(values, floc=0))
    # In normal scores, the posterior and the draws add a standard error of about 0.02.
    actual_scores = stats.norm.ppf(expected.cdf(draws.quantile(PROBABILITIES)))
    np.testing.assert_allclose(actual_scores, stats.norm.ppf(PROBABILITIES), atol=0.1)
