"""The residual network, which corrects the copula model's marginals where held-out data agree."""
