"""Use a zero-inflated distribution of TensorFlow Probability as a head on a DataFrame."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from tensorflow_probability.substrates.jax import distributions as tfd

import hlvae_jax as hl
from hlvae_jax.core.likelihoods import TfpHead

rng = np.random.default_rng(0)
subject, week = np.divmod(np.arange(1200), 6)
subject_effect = rng.normal(size=200)[subject]
drinks = rng.poisson(np.exp(1.5 + subject_effect / 2)) * (rng.random(1200) > 0.4)
truth = pd.DataFrame({"id": subject, "week": week, "drinks": drinks})
frame = truth.assign(drinks=truth["drinks"].mask(rng.random(1200) < 0.2))


def build_zero_inflated_poisson(log_rate, logit):
    return tfd.Inflated(tfd.Poisson(log_rate=log_rate), inflated_loc_logits=logit)


custom = hl.Custom(heads={"drinks": partial(TfpHead, distribution=build_zero_inflated_poisson)})
model = hl.HLVAE("id", "week", custom=custom).fit(frame)

with tempfile.TemporaryDirectory() as directory:
    model_path = Path(directory, "drinks.hlvae")
    model.save(model_path)
    # The file contains no code, so the custom head is passed again.
    model = hl.load(model_path, custom=custom)

prediction = model.predict(frame)
missing_mask = frame["drinks"].isna()
zero_fraction = np.mean([draw["drinks"][missing_mask] == 0 for draw in prediction.sample(10)])
true_zero_fraction = np.mean(drinks[missing_mask] == 0)
print(f"Zeros: {zero_fraction:.0%} of the draws, and {true_zero_fraction:.0%} of the truth.")
print(f"Mean log probability of the truth: {prediction.log_prob(truth)['drinks'].mean():.2f}")
