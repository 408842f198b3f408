"""The posterior predictive distribution and the mean function of a fitted copula model."""
