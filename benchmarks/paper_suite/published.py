"""The means over 5 runs in the paper's Tables 2 and 3, as (L-VAE, HL-VAE) for each row."""

_CATEGORICAL_VARIANTS = "D2", "D3", "D4", "D5"
_REAL_VARIANTS = "D1", "D2", "D3", "D4"
_MISSING_PERCENTS = "10%", "20%", "30%", "40%", "50%"


def _build_rows(
    settings: tuple[str, ...], l_vae_scores: list[float], hl_vae_scores: list[float]
) -> dict[str, tuple]:
    score_pairs = zip(l_vae_scores, hl_vae_scores, strict=True)
    return dict(zip(settings, score_pairs, strict=True))


TABLE_2 = {
    ("categorical_error", "future"): _build_rows(
        _CATEGORICAL_VARIANTS, [0.109, 0.097, 0.121, 0.109], [0.084, 0.076, 0.097, 0.088]
    ),
    ("categorical_error", "impute"): _build_rows(
        _CATEGORICAL_VARIANTS, [0.092, 0.084, 0.101, 0.093], [0.059, 0.052, 0.066, 0.061]
    ),
    ("rmse", "future"): _build_rows(
        _REAL_VARIANTS, [0.045, 0.046, 0.050, 0.032], [0.049, 0.049, 0.055, 0.038]
    ),
    ("rmse", "impute"): _build_rows(
        _REAL_VARIANTS, [0.033, 0.032, 0.035, 0.023], [0.021, 0.021, 0.022, 0.014]
    ),
}
TABLE_3 = {
    ("real_nll", "future"): _build_rows(
        _MISSING_PERCENTS, [3.01, 2.90, 3.42, 4.80, 6.26], [3.25, 3.13, 2.99, 3.15, 3.18]
    ),
    ("real_nll", "impute"): _build_rows(
        _MISSING_PERCENTS, [3.44, 3.22, 3.59, 4.91, 6.24], [3.21, 3.06, 3.40, 3.10, 3.29]
    ),
    ("nrmse", "future"): _build_rows(
        _MISSING_PERCENTS, [0.099, 0.097, 0.100, 0.102, 0.105], [0.086, 0.086, 0.091, 0.088, 0.094]
    ),
    ("nrmse", "impute"): _build_rows(
        _MISSING_PERCENTS, [0.093, 0.091, 0.094, 0.095, 0.099], [0.079, 0.080, 0.087, 0.085, 0.091]
    ),
}
