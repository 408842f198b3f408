"""Predict an outcome that jumps, and plot one subject's jump beside the prediction."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import hlvae_jax as hl
from hlvae_jax import datasets
from hlvae_jax.files import write_atomically

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("results/icdkgp"), help="the output directory")
output_directory = parser.parse_args().out

study = datasets.correlated_study(smooth=False)
truth = pd.DataFrame(study.columns)
held_out_mask = np.random.default_rng(0).random(len(truth)) < 0.3
frame = truth.assign(y=truth["y"].mask(held_out_mask))

model = hl.ICDKGP("id", "visit", study.covariates, outcome="y").fit(frame)
prediction = model.predict(frame)
point = prediction.point["y"]
lower, upper = (bound["y"] for bound in prediction.interval(0.95))
squared_error = ((point - truth["y"])[held_out_mask] ** 2).mean()
print(f"R² {1 - squared_error / truth['y'][held_out_mask].var():.3f}")
print(f"95% intervals cover {truth['y'].between(lower, upper)[held_out_mask].mean():.1%}")
print("Rows in each cluster:", model.clusters(frame)["cluster"].value_counts().tolist())

# Plot the subject with the largest change into a held-out visit.
abs_change = truth.groupby("id")["y"].diff().abs()
subject_mask = truth["id"] == truth["id"][abs_change[held_out_mask].idxmax()]
visit = truth["visit"]
missing_mask = subject_mask & held_out_mask
figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
axes.plot(visit[subject_mask], truth["y"][subject_mask], color="0.7", label="truth")
axes.plot(visit[subject_mask], frame["y"][subject_mask], "ko", label="observed")
axes.vlines(
    visit[missing_mask],
    lower[missing_mask],
    upper[missing_mask],
    linewidth=6,
    alpha=0.3,
    label="95% interval",
)
axes.plot(visit[missing_mask], point[missing_mask], "D", label="predicted")
axes.set(xlabel="visit", ylabel="y", xticks=range(0, 20, 2))
axes.legend()
with write_atomically(output_directory / "jump.png") as temporary_path:
    figure.savefig(temporary_path, dpi=150)
print(f"Wrote {output_directory / 'jump.png'}")
