"""The paper's tables and figures, from the records of the runs."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from hlvae_jax.files import write_atomically
from hlvae_jax.table.schema.kinds import KINDS
from paper_suite import published
from paper_suite.methods import TITLES

_TASK_TITLES = {"future": "unseen rows", "impute": "missing values"}
_METRIC_TITLES = {"nrmse": "NRMSE, not categorical", "rmse": "RMSE", "pooled_rmse": "pooled RMSE"}
_COHORT_TITLES = {"simulated": "the simulated cohort", "csv": "your file"}
_IMAGE_DATA_TITLES = {"health": "Health MNIST", "temporal": "Temporal MNIST"}

PanelKey = tuple[str, str]  # (metric, task)
Panels = dict[PanelKey, pd.DataFrame]


class Exhibit(NamedTuple):
    """A table or a figure: one panel for each (metric, task)."""

    name: str
    panels: list[PanelKey]
    published_scores: dict[PanelKey, dict[str, tuple]] | None = None


EXHIBITS = {
    "health": [
        Exhibit(
            "Table 2",
            list(product(["categorical_error", "rmse", "pooled_rmse"], _TASK_TITLES)),
            published.TABLE_2,
        ),
        Exhibit("Figure 4", list(product(["real_nll", "categorical_nll"], _TASK_TITLES))),
    ],
    "temporal": [
        Exhibit("Figure 3", list(product(["real_nll", "rmse", "categorical_error"], ["future"])))
    ],
    "cohort": [
        Exhibit("Table 3", list(published.TABLE_3), published.TABLE_3),
        Exhibit("Figure 5", [(f"{kind}_error", "impute") for kind in KINDS]),
        Exhibit("Figure 12", [(f"{kind}_nll", "impute") for kind in KINDS]),
    ],
}


def write_report(records: pd.DataFrame, output_directory: Path) -> str:
    """Write every exhibit as a table in tables.md, and the figures as PNG files too.

    Return the text of tables.md.
    """
    sections = []
    for (experiment, data_name), group in records.groupby(["experiment", "data"], sort=False):
        run_count = group["seed"].nunique()
        run_label = "runs" if run_count > 1 else "run"
        caption = f"{group['size'].iloc[0].capitalize()}; {run_count} {run_label}"
        cohort_title = _COHORT_TITLES.get(data_name, data_name)
        data_title = _IMAGE_DATA_TITLES.get(experiment, f"the PPMI protocol on {cohort_title}")
        published_suffix = " on PPMI" if experiment == "cohort" else ""
        for exhibit in EXHIBITS[experiment]:
            panels = _summarize_panels(group, exhibit)
            if not panels:
                continue
            title = f"{exhibit.name}: {data_title}"
            table = _format_table(panels, exhibit, run_count, published_suffix)
            sections += [f"## {title}", f"{caption}. Lower is better.", table]
            if exhibit.published_scores is None:
                file_name = f"{exhibit.name.lower().replace(' ', '')}-{data_name}.png"
                with write_atomically(output_directory / file_name) as temporary_path:
                    _plot_panels(panels, f"{title}\n{caption}").savefig(temporary_path, dpi=110)
    text = "\n\n".join(sections) + "\n"
    with write_atomically(output_directory / "tables.md") as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    return text


def _summarize_panels(records: pd.DataFrame, exhibit: Exhibit) -> Panels:
    """Return the mean, standard deviation and number of the runs, by setting and method."""
    panels = {}
    for metric, task in exhibit.panels:
        matches = records[(records["metric"] == metric) & (records["task"] == task)]
        if len(matches):
            values = matches.groupby(["setting", "method"])["value"]
            panels[metric, task] = values.agg(["mean", "std", "size"])
    return panels


def _format_labels(metric: str, task: str) -> tuple[str, str]:
    default_label = metric.replace("_nll", " NLL").replace("_", " ")
    return _METRIC_TITLES.get(metric, default_label), _TASK_TITLES[task]


def _list_methods(panels: Panels) -> list[str]:
    """Return the methods that occur in `panels`, in the order of `TITLES`."""
    present_methods = {method for panel in panels.values() for _, method in panel.index}
    return [method for method in TITLES if method in present_methods]


def _format_score(mean: float, std: float, completed_count: int, run_count: int) -> str:
    text = f"{mean:.3f}"
    if completed_count > 1:
        text += f" ± {std:.3f}"
    if completed_count < run_count:
        text += f" ({completed_count} of {run_count} runs)"
    return text


def _format_published_score(score: float) -> str:
    """Format `score` with the number of decimals that the paper prints."""
    return f"{score:.3f}" if score < 1 else f"{score:.2f}"


def _format_table(panels: Panels, exhibit: Exhibit, run_count: int, published_suffix: str) -> str:
    """Return a Markdown table with a column for each method and for each published method."""
    methods = _list_methods(panels)
    published_scores = exhibit.published_scores or {}
    published_methods = ("L-VAE", "HL-VAE") if published_scores else ()
    published_titles = [f"paper's {name}{published_suffix}" for name in published_methods]
    header = ["metric", "task", "data", *map(TITLES.get, methods), *published_titles]
    rows = [header, ["---"] * len(header)]
    for key, panel in panels.items():
        cells = {
            index: _format_score(mean, std, completed_count, run_count)
            for index, mean, std, completed_count in panel.itertuples()
        }
        for setting in panel.index.unique("setting"):
            measured_cells = [cells.get((setting, method), "") for method in methods]
            scores = published_scores.get(key, {}).get(setting)
            if scores:
                published_cells = [_format_published_score(score) for score in scores]
            else:
                published_cells = [""] * len(published_titles)
            rows.append([*_format_labels(*key), setting, *measured_cells, *published_cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plot_panels(panels: Panels, title: str) -> Figure:
    figure = Figure(figsize=(max(3.2 * len(panels), 9), 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    methods = _list_methods(panels)
    lines = {}
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (key, panel) in zip(all_axes, panels.items(), strict=True):
        settings = panel.index.unique("setting")
        for method, scores in panel.groupby("method"):
            # Offset the methods horizontally, so that their error bars do not overlap.
            offset = 0.04 * (methods.index(method) - (len(methods) - 1) / 2)
            positions = settings.get_indexer(scores.index.get_level_values("setting")) + offset
            color = f"C{list(TITLES).index(method)}"
            lines[method] = axes.errorbar(
                positions, scores["mean"], scores["std"], fmt="o-", color=color
            )
        axes.set_xticks(range(len(settings)), settings)
        axes.set_title(",\n".join(_format_labels(*key)), fontsize="medium")
    handles = [lines[method] for method in methods]
    labels = [TITLES[method] for method in methods]
    figure.legend(handles, labels, loc="outside lower center", ncols=len(methods), frameon=False)
    return figure
