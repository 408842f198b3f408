"""The default model for tables: a Gaussian copula over a multivariate mixed model.

Each column is a monotone function of Gaussian latents (`transforms`). In a row with covariates x,

    z_l = Φ(x) w_l + exp(Ψ(x) v_l) r_l,        r_l = e_l + Σ_k A_lk f_k.

`design` builds the features Φ and Ψ. `posterior` conditions the standardized latents r on the
observed cells, and `sampler` draws the parameters from their posterior. The model has no encoder.
"""
