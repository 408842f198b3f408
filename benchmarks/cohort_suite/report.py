"""The tables that summarize the benchmark's records."""

import pandas as pd

from cohort_suite.studies import LATER_COHORTS

_METRICS = "relative", "crps", "brier", "coverage", "outside", "seconds"
# The metric and the baseline method that each ratio compares HL-VAE with.
_RATIOS = {
    "crps / mixed": ("crps", "mixed"),
    "crps / quantile forest": ("crps", "quantile_forest"),
    "brier / boosting": ("brier", "boosting"),
    "time / blend": ("seconds", "blend"),
}


def format_report(records: pd.DataFrame) -> str:
    """Format each method's mean scores over seeds, and HL-VAE's ratios to the baselines."""
    metrics = [metric for metric in _METRICS if metric in records]
    means = records.pivot_table(metrics, ["task", "cohort"], "method", sort=False)
    tables = {metric: means[metric] for metric in metrics}

    if {"hlvae", "blend"} <= set(records["method"]):
        ratios = _compute_ratios(means)
        is_later = ratios.index.get_level_values("cohort").isin(LATER_COHORTS)
        tables["HL-VAE"] = ratios
        subsets = {"development": ratios[~is_later], "later": ratios[is_later], "all": ratios}
        for title, subset in subsets.items():
            tables[f"mean over {title} cohorts"] = subset.groupby("task").mean()

    undeclared_records = records[records["method"] == "undeclared"]
    if len(undeclared_records):
        column_records = undeclared_records.explode("by column").astype({"by column": float})
        coverages = column_records.groupby(["task", "cohort"])["by column"]
        tables["coverage of single columns, undeclared"] = coverages.agg(["min", "max"])

    return "\n\n".join(
        f"{title}\n{table.sort_index(level=0, sort_remaining=False).round(3).to_string()}"
        for title, table in tables.items()
        if len(table)
    )


def _compute_ratios(means: pd.DataFrame) -> pd.DataFrame:
    """Return HL-VAE's scores in `means` relative to the baselines' and to the undeclared fit's."""
    errors = means["relative"]
    baseline_errors = errors.drop(columns=["hlvae", "undeclared"], errors="ignore")
    ratios = (errors["hlvae"] / baseline_errors.min(axis=1)).to_frame("error / best")
    for title, (metric, baseline) in _RATIOS.items():
        if (metric, baseline) in means:
            ratios[title] = means[metric]["hlvae"] / means[metric][baseline]
    if "undeclared" in errors:
        for metric in ("relative", "crps"):
            scores = means[metric]
            ratios[f"{metric}, undeclared / declared"] = scores["undeclared"] / scores["hlvae"]
    return ratios
