"""Posterior sampling of the copula model's parameters.

`warmup` finds the mode and a metric. Independent chains of `langevin` dynamics then run until they
converge (`chains`), and `weights` removes most of the Monte Carlo error from the mean's weights.
"""
